//! Random attention cases.

use super::{AttentionCase, Keys, Lengths, Scales};
use crate::{HALF_TYPES, Layout, Random};

impl AttentionCase {
    /// A case with any shape, layout and options, of at most `most_work` (see [`Self::work`]).
    pub fn draw(seed: u64, most_work: usize) -> Self {
        let mut random = Random::new(seed);
        // Options come first, so that the limit on work does not favour some of them.
        let options = Self::draw_options(seed, &mut random);
        let options = if seed % 3 == 2 { options.draw_features(&mut random) } else { options };
        let (mut queries, mut keys) =
            (random.pick(&[1, 4, 16, 200, 700]), random.pick(&[70, 300, 1200, 5000]));
        queries = if options.tree { queries.min(64) } else { queries };
        loop {
            let case = options.clone().draw_shape(&mut random, queries, keys);
            if case.work() <= most_work {
                return case;
            }
            (queries, keys) = (queries - queries / 16, keys - keys / 8);
        }
    }

    fn draw_options(seed: u64, random: &mut Random) -> Self {
        let page = random.pick(&[1, 3, 7, 8, 16, 16, 24, 64, 100, 128, 256]);
        let keys = random.pick(&[
            Keys::Dense,
            Keys::Dense,
            Keys::Ragged,
            Keys::Cache,
            Keys::Paged(page),
            Keys::Paged(page),
        ]);
        let any_d = 8 * random.range(1..=32);
        let sides = [0, 1, 15, 63, 64, 100, 128, 257, 1 << 20];
        Self {
            seed,
            dtype: random.pick(&HALF_TYPES),
            d: random.pick(&[64, 64, 128, 128, 256, any_d, any_d]),
            ragged: random.range(1..=8) <= if keys == Keys::Dense { 1 } else { 5 },
            keys,
            spare: (random.pick(&[0, 0, 3]), random.pick(&[0, 1, 50, 300])),
            causal: random.one_in(2),
            window: (random.maybe(3, &sides), random.maybe(4, &sides)),
            scale: random.maybe(3, &[0.02, 0.25, -0.1]),
            softcap: random.maybe(5, &[1.5, 30.0]),
            sinks: random.one_in(4),
            splits: random.maybe(2, &[1, 1, 2, 3, 4, 7, 16]),
            invariant: random.one_in(6),
            lse: !random.one_in(5),
            layout: random.pick(&[Layout::Dense, Layout::Strided]),
            ..Self::new(&[])
        }
    }

    /// Adds some of what only a few models use.
    fn draw_features(self, random: &mut Random) -> Self {
        let fp8 = random.maybe(3, &[Scales::Numbers, Scales::Single, Scales::PerHead]);
        let unit = if fp8.is_some() { 16 } else { 8 };
        let any_wide = 8 * random.range(33..=64);
        let d = random.maybe(3, &[192, 512, 576, 576, any_wide]).unwrap_or(self.d).next_multiple_of(unit);
        let any_dv = unit * random.range(1..=d.min(512) / unit);
        let dv = match d {
            576 => random.pick(&[512, 512, any_dv]),
            192 => random.pick(&[128, 128, d, any_dv]),
            _ => random.pick(&[d, d, any_dv]),
        };
        Self {
            d,
            dv: Some(dv),
            v_in_k: d == 576 || dv < d && random.one_in(3),
            fp8,
            more_indices: random.one_in(2),
            chunk: random.maybe(4, &[1, 16, 50, 128, 1000]),
            spans: random.maybe(4, &[1, 4]).unwrap_or(0),
            tree: random.one_in(4),
            alibi: random.one_in(4),
            sink_type: random.maybe(2, &HALF_TYPES),
            ..self
        }
    }

    fn draw_shape(mut self, random: &mut Random, queries: usize, keys: usize) -> Self {
        let (group, hkv) = (random.pick(&[1, 1, 1, 2, 3, 4, 7, 8, 16, 20]), random.pick(&[1, 1, 2, 3]));
        let batch = random.pick(&[1, 1, 2, 3, 5, 9]);
        let common = (random.size(queries), random.size(keys));
        let mut length = |varies: bool, common: usize, most: usize| match random.range(0..=7) {
            _ if !varies => common,
            0 => 0,
            1 | 2 => 1,
            _ => random.size(most),
        };
        let lengths = (0..batch).map(|_| {
            (length(self.ragged, common.0, queries), length(self.keys != Keys::Dense, common.1, keys))
        });
        (self.lengths, self.heads) = (Lengths(lengths.collect()), (group * hkv, hkv));
        let (sq, sk) = self.longest();
        self.bounds = random.pick(&[None, Some((sq, sk)), Some((sq, sk)), Some((sq + 100, 2 * sk + 1))]);
        self
    }
}
