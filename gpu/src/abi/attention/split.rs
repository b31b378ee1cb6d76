//! How many splits each sequence of a work list is cut into.

params! {
    /// The rule for one kernel's sequences. Work is counted in keys times query tiles, for one head.
    pub struct Splitting {
        /// The items that fill the GPU once, given that each serves every head. Zero makes a sequence's splits
        /// depend on its own length alone.
        pub slots: u32,
        /// How many times over the GPU may be filled, as long as each split still has `ample_keys`.
        pub waves: u32,
        pub ample_keys: u32,
        /// The query tiles that keep the GPU busy enough. A batch of similar lengths with from this many tiles
        /// to `slots` is not split.
        pub enough_tiles: u32,
        /// The fewest keys that a split should have.
        pub least_keys: u32,
        pub least_splits: u32,
        pub most_splits: u32,
        /// The most that a sequence's splits times its queries may come to.
        pub most_partials: u32,
    }
}

/// `a / b` rounded up, by a division of 32 bits. It may be too large by a relative 2^-15.
#[inline(always)]
fn share(a: u64, b: u32) -> u32 {
    let shift = 32u32.saturating_sub(a.leading_zeros());
    let quotient = (((a >> shift) as u32 / b.max(1)) as u64 + 1) << shift;
    quotient.min(u32::MAX as u64 / 2) as u32
}

impl Splitting {
    /// Exactly `splits` splits for every sequence.
    pub const fn fixed(splits: u32) -> Self {
        Self {
            slots: 0,
            waves: 1,
            ample_keys: 1,
            enough_tiles: 0,
            least_keys: 1,
            least_splits: splits,
            most_splits: splits,
            most_partials: u32::MAX,
        }
    }

    /// The keys that a split should have, in a batch with `work` and `tiles` in all, where no tile sees more than
    /// `longest` keys.
    #[inline(always)]
    pub fn split_keys(&self, work: u64, tiles: u32, longest: u32) -> u32 {
        if self.slots == 0 {
            return self.least_keys;
        }
        if (self.enough_tiles..=self.slots).contains(&tiles)
            && longest as u64 * tiles as u64 <= work + work / 4
        {
            return longest.max(self.least_keys);
        }
        share(work, self.slots)
            .min(self.ample_keys)
            .max(share(work, self.slots * self.waves))
            .max(self.least_keys)
    }

    /// The splits of a sequence whose tiles see `keys` keys.
    #[inline(always)]
    pub fn splits(&self, keys: u32, split_keys: u32) -> u32 {
        ((keys + split_keys / 2) / split_keys.max(1)).min(self.most_splits).max(self.least_splits)
    }

    /// The rule for a sequence with `q_len` queries. More queries may mean fewer splits.
    #[inline(always)]
    pub fn for_queries(self, q_len: u32) -> Self {
        Self { most_splits: self.most_splits.min(self.most_partials / q_len.max(1)), ..self }
    }

    /// The most items that split sequences can have between them, if `slots` is set. A split sequence has
    /// at least 1.5 splits' worth of keys, so rounding adds at most a third.
    pub const fn most_split_items(&self) -> u32 {
        (self.slots * self.waves * 3).div_ceil(2)
    }
}

#[cfg(test)]
mod tests {
    use super::Splitting;

    #[test]
    fn split_items_stay_within_their_bound() {
        let mut state = 1u64;
        let mut random = |below: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % below
        };
        for _ in 0..20_000 {
            let (slots, waves) = (1 + random(300) as u32, 1 + random(4) as u32);
            let rule = Splitting {
                slots,
                waves,
                ample_keys: 1024,
                enough_tiles: 1,
                least_keys: 64,
                least_splits: 1,
                most_splits: 128,
                most_partials: u32::MAX,
            };
            let (longest, count) = (1 << random(32), 1 + random(40) as usize);
            let batch: [(u64, u64); 40] = core::array::from_fn(|_| (1 + random(5), random(longest)));
            let (work, tiles, longest) = batch[..count]
                .iter()
                .fold((0, 0, 0), |(w, t, l), &(tiles, keys)| (w + tiles * keys, t + tiles, keys.max(l)));
            let split_keys = rule.split_keys(work, tiles as u32, longest as u32);
            let splits =
                batch[..count].iter().map(|&(tiles, keys)| (tiles, rule.splits(keys as u32, split_keys)));
            let items: u64 = splits
                .filter(|&(_, splits)| splits > 1)
                .map(|(tiles, splits)| tiles * u64::from(splits))
                .sum();
            assert!(items <= u64::from(rule.most_split_items()), "{rule:?} {batch:?}");
        }
    }
}
