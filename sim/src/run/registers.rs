//! A warp's registers, and what is known of each: whether it was written, and whether a `wgmma` still owns it.
//!
//! An unwritten value may be copied and computed with, as kernels do with rows that they later discard. It is
//! a fault only when it decides a branch or an address, or reaches global memory.

use std::ops::Range;

use super::finding::{At, Checked, Finding};
use crate::Fault;
use crate::lanes::{Lanes, Mask, mask_of, vectorized};
use crate::program::{Compute, Pair, Pc, Predicate, SINK, Slot, ZERO};

/// Which 16-bit halves of a slot derive from nothing that was written.
#[derive(Clone, Copy, Default)]
pub struct Taint {
    /// A bit for each lane's low half, then one for each lane's high half.
    pub halves: u64,
    /// The instruction that first read the unwritten bits.
    pub origin: Option<Pc>,
}

impl Taint {
    pub fn of_halves(low: Mask, high: Mask, origin: Option<Pc>) -> Self {
        Self { halves: u64::from(low) | u64::from(high) << 32, origin }
    }

    /// Taints the halves in which `flags` has any bit set.
    pub fn of_flags(flags: &Lanes, origin: Option<Pc>) -> Self {
        Self::of_halves(
            mask_of(|lane| flags[lane] & 0xffff != 0),
            mask_of(|lane| flags[lane] >> 16 != 0),
            origin,
        )
    }

    /// A 1 in each byte of each tainted half.
    pub fn flags(self) -> Lanes {
        let spread = |mask: Mask, lane: usize, bytes: u32| if mask & 1 << lane != 0 { bytes } else { 0 };
        std::array::from_fn(|lane| spread(self.low(), lane, 0x0101) | spread(self.high(), lane, 0x0101_0000))
    }

    pub fn low(self) -> Mask {
        self.halves as Mask
    }

    pub fn high(self) -> Mask {
        (self.halves >> 32) as Mask
    }

    /// The lanes with either half tainted.
    pub fn lanes(self) -> Mask {
        self.low() | self.high()
    }

    #[cold]
    pub fn fault(self, at: At, what: &str) -> Box<Finding> {
        let at = At { mask: at.mask & self.lanes(), ..at };
        match self.origin {
            Some(origin) => at
                .fault(
                    Fault::Uninitialized,
                    format!("{what} depends on memory or a register that nothing wrote"),
                )
                .with("which was read by", origin),
            None => at.fault(Fault::Uninitialized, format!("{what} is a register that nothing wrote")),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tag {
    pub taint: Taint,
    /// The number of the `wgmma` that wrote it, or 0.
    pub wgmma: u32,
    /// `Registers::epoch` when any other instruction computed it, or 0.
    pub epoch: u32,
}

pub struct Registers {
    /// The kernel's slots, and two more that hold results for which only some lanes are active.
    pub values: Vec<Lanes>,
    pub tags: Vec<Tag>,
    /// The warp has waited for every `wgmma` up to this number.
    pub wgmma_done: u32,
    /// One more than the number of `wgmma.fence`s so far.
    pub epoch: u32,
}

fn both_halves(mask: Mask) -> u64 {
    Taint::of_halves(mask, mask, None).halves
}

impl Registers {
    pub fn new(slots: usize) -> Self {
        Self { values: vec![[0; 32]; slots + 2], tags: vec![Tag::default(); slots], wgmma_done: 0, epoch: 1 }
    }

    /// Makes these slots unwritten.
    pub fn reset(&mut self, slots: Range<usize>) {
        self.tags[slots].fill(Tag { taint: Taint { halves: u64::MAX, origin: None }, ..Tag::default() });
        (self.wgmma_done, self.epoch) = (0, 1);
    }

    /// Fills the slot of a constant or a special register.
    pub fn preset(&mut self, slot: Slot, values: &Lanes) {
        self.store(slot, Mask::MAX, values, Tag::default());
    }

    /// Reads a slot as data, which may be tainted.
    #[inline]
    pub fn data(&self, at: At, slot: Slot) -> Checked<(&Lanes, Taint)> {
        let tag = &self.tags[slot as usize];
        if tag.wgmma > self.wgmma_done {
            let message = "it reads the result of a `wgmma` that no `wgmma.wait_group` has covered";
            return Err(at.fault(Fault::AccumulatorInFlight, message));
        }
        Ok((
            &self.values[slot as usize],
            Taint { halves: tag.taint.halves & both_halves(at.mask), ..tag.taint },
        ))
    }

    /// Reads a slot that decides what happens. `what` says what it is.
    #[inline]
    pub fn control(&self, at: At, slot: Slot, what: &str) -> Checked<&Lanes> {
        let (values, taint) = self.data(at, slot)?;
        if taint.halves == 0 { Ok(values) } else { Err(taint.fault(at, what)) }
    }

    /// Reads a slot that decides what happens, and must be the same in every lane.
    pub fn uniform(&self, at: At, slot: Slot, what: &str) -> Checked<u32> {
        let values = self.control(at, slot, what)?;
        let others = vectorized(
            #[inline(always)]
            || mask_of(|lane| values[lane] != values[at.first()]),
        );
        match at.mask & others {
            0 => Ok(values[at.first()]),
            mask => {
                Err(At { mask, ..at }.fault(Fault::InvalidOperand, format!("{what} differs within the warp")))
            }
        }
    }

    /// The lanes of `at` in which a predicate holds.
    #[inline]
    pub fn test(&self, at: At, predicate: Predicate) -> Checked<Mask> {
        let values = self.control(at, predicate.slot, "the condition")?;
        let set = vectorized(
            #[inline(always)]
            || mask_of(|lane| values[lane] & 1 == 1),
        );
        Ok(at.mask & if predicate.negated { !set } else { set })
    }

    #[inline]
    fn store(&mut self, slot: Slot, mask: Mask, values: &Lanes, mut tag: Tag) {
        let (old, old_tag) = (&mut self.values[slot as usize], &mut self.tags[slot as usize]);
        if mask == Mask::MAX {
            *old = *values;
        } else {
            vectorized(
                #[inline(always)]
                || {
                    let before = *old;
                    *old =
                        std::array::from_fn(
                            |lane| if mask & 1 << lane != 0 { values[lane] } else { before[lane] },
                        );
                },
            );
            let fresh = tag.taint.halves & both_halves(mask);
            let origin = if fresh == 0 { old_tag.taint.origin } else { tag.taint.origin };
            tag.taint = Taint { halves: fresh | old_tag.taint.halves & !both_halves(mask), origin };
        }
        *old_tag = tag;
    }

    #[inline]
    pub fn write_tainted(&mut self, slot: Slot, mask: Mask, values: &Lanes, taint: Taint) {
        if slot != SINK {
            self.store(slot, mask, values, Tag { taint, wgmma: 0, epoch: self.epoch });
        }
    }

    pub fn write(&mut self, slot: Slot, mask: Mask, values: &Lanes) {
        self.write_tainted(slot, mask, values, Taint::default());
    }

    /// `mov`.
    #[inline]
    pub fn copy(&mut self, mask: Mask, to: Pair, from: Pair) {
        // Unless the halves change places, one can follow the other.
        if mask == Mask::MAX && to[0] != from[1] {
            for (to, from) in to.into_iter().zip(from).filter(|&(to, _)| to != SINK) {
                self.values[to as usize] = self.values[from as usize];
                self.tags[to as usize] = self.tags[from as usize];
            }
            return;
        }
        let read = |file: &Self, slot: Slot| (file.values[slot as usize], file.tags[slot as usize]);
        if to[1] == SINK {
            let (values, tag) = read(self, from[0]);
            return self.store(to[0], mask, &values, tag);
        }
        for (slot, (values, tag)) in to.into_iter().zip(from.map(|slot| read(self, slot))) {
            self.store(slot, mask, &values, tag);
        }
    }

    #[inline]
    pub fn compute(&mut self, at: At, compute: &Compute) -> Checked {
        let (mut halves, mut wgmma) = (0, 0);
        for &slot in &compute.sources {
            let tag = &self.tags[slot as usize];
            (halves, wgmma) = (halves | tag.taint.halves, wgmma.max(tag.wgmma));
        }
        if halves & both_halves(at.mask) != 0 || wgmma > self.wgmma_done {
            return self.compute_tainted(at, compute);
        }
        if at.mask == Mask::MAX {
            (compute.formula)(&mut self.values, &compute.sources, compute.results);
            for slot in compute.results {
                self.tags[slot as usize] = Tag { epoch: self.epoch, ..Tag::default() };
            }
            return Ok(());
        }
        let spare = [0, 1].map(|index| self.tags.len() as Slot + index);
        (compute.formula)(&mut self.values, &compute.sources, spare);
        for (slot, spare) in compute.results.into_iter().zip(spare).filter(|&(slot, _)| slot != SINK) {
            let values = self.values[spare as usize];
            self.write(slot, at.mask, &values);
        }
        Ok(())
    }

    /// Computes with several guesses for the tainted halves, and taints the halves of the result that change.
    /// So selecting, masking or shifting the bad bits away gives a clean result, with no rule per instruction.
    #[cold]
    fn compute_tainted(&mut self, at: At, compute: &Compute) -> Checked {
        let (mut known, mut unknown) = ([[0; 32]; 6], [[0; 32]; 6]);
        let (mut any, mut origin) = (0, None);
        for (i, &slot) in compute.sources.iter().enumerate().filter(|&(_, &slot)| slot != ZERO) {
            let (values, taint) = self.data(at, slot)?;
            known[i] = *values;
            if taint.halves != 0 {
                (any, origin) = (any | taint.lanes(), origin.or(taint.origin));
                unknown[i] = taint.flags().map(|flags| flags * 0xff);
            }
        }
        let evaluate = |guess: [u32; 6]| {
            let mut file: [Lanes; 6] = std::array::from_fn(|i| {
                std::array::from_fn(|lane| known[i][lane] & !unknown[i][lane] | guess[i] & unknown[i][lane])
            });
            (compute.formula)(&mut file, &[0, 1, 2, 3, 4, 5], [0, 1]);
            [file[0], file[1]]
        };
        let out = evaluate([u32::MAX; 6]);
        let mut changed = [[0; 32]; 2];
        // Zero, and large numbers of either sign in every format, which differ between operands.
        for guess in
            [[0; 6], [0x7b55_7b55, 0x7a32_7a32, 0x790f_790f, 3, 5, 7], [0xfaaa_faaa, 0xf8cd_f8cd, 2, 1, 4, 6]]
        {
            let other = evaluate(guess);
            let pairs = other.as_flattened().iter().zip(out.as_flattened());
            changed.as_flattened_mut().iter_mut().zip(pairs).for_each(|(bits, (a, b))| *bits |= a ^ b);
        }
        let always = if compute.strict { any } else { 0 };
        for ((slot, values), changed) in compute.results.into_iter().zip(&out).zip(changed) {
            if slot != SINK {
                let taint = Taint::of_flags(&changed, origin.or(Some(at.pc)));
                self.write_tainted(
                    slot,
                    at.mask,
                    values,
                    Taint { halves: taint.halves | u64::from(always), ..taint },
                );
            }
        }
        Ok(())
    }
}
