//! Shuffles, votes and reductions among the lanes of a warp.

use std::array::from_fn;

use super::finding::{At, Checked};
use super::registers::{Registers, Taint};
use crate::lanes::{Mask, lanes, mask_of};
use crate::program::{Exchange, Members, Poll, ShuffleMode};

impl Poll {
    /// The outcome when `yes` of `voters` threads agree. `ballot` says which, within a warp.
    pub fn outcome(self, yes: u32, voters: u32, ballot: Mask) -> u32 {
        match self {
            Self::All => (yes == voters).into(),
            Self::Any => (yes > 0).into(),
            Self::Uniform => (yes == 0 || yes == voters).into(),
            Self::Ballot => ballot,
            Self::Count => yes,
        }
    }
}

/// The lane that `lane` reads, if it is within its segment.
fn shuffle_source(mode: ShuffleMode, lane: u32, operand: u32, clamp: u32) -> Option<usize> {
    let (operand, segment) = (operand & 31, clamp >> 8 & 31);
    let (start, bound) = (lane & segment, lane & segment | clamp & 31 & !segment);
    let source = match mode {
        ShuffleMode::Up => return lane.checked_sub(operand).filter(|&l| l >= bound).map(|l| l as usize),
        ShuffleMode::Down => lane + operand,
        ShuffleMode::Butterfly => lane ^ operand,
        ShuffleMode::Index => start | operand & !segment,
    };
    (source <= bound).then_some(source as usize)
}

impl Registers {
    pub fn exchange(&mut self, at: At, exchange: &Exchange, members: Members) -> Checked {
        // Parts of a warp with different member masks may execute it together.
        let groups = match members {
            Members::Named(slot) => self.values[slot as usize].map(|mask| mask & at.mask),
            _ => [at.mask; 32],
        };
        match exchange {
            &Exchange::Shuffle { mode, value, lane, clamp, results } => {
                let (operands, clamps) =
                    (self.control(at, lane, "the lane")?, self.control(at, clamp, "the clamp")?);
                let found: [_; 32] =
                    from_fn(|lane| shuffle_source(mode, lane as u32, operands[lane], clamps[lane]));
                let sources: [_; 32] = from_fn(|lane| found[lane].unwrap_or(lane));
                let (values, taint) = self.data(at, value)?;
                let spoilt = |bad: Mask| mask_of(|lane| (bad | !groups[lane]) >> sources[lane] & 1 == 1);
                let origin = taint.origin.filter(|_| taint.halves != 0).or(Some(at.pc));
                let (values, low) = (sources.map(|source| values[source]), spoilt(taint.low()));
                let high = if taint.high() == taint.low() { low } else { spoilt(taint.high()) };
                self.write_tainted(results[0], at.mask, &values, Taint::of_halves(low, high, origin));
                self.write(results[1], at.mask, &found.map(|source| source.is_some().into()));
            }
            &Exchange::Vote { poll, predicate, result } => {
                let yes = self.test(at, predicate)?;
                let outcome =
                    |group: Mask| poll.outcome((yes & group).count_ones(), group.count_ones(), yes & group);
                self.write(result, at.mask, &groups.map(outcome));
            }
            Exchange::Reduce { combine, value, result } => {
                let (values, mut totals) = (self.control(at, *value, "the value")?, [0; 32]);
                for lane in lanes(at.mask) {
                    totals[lane] = if lane > at.first() && groups[lane] == groups[at.first()] {
                        totals[at.first()]
                    } else {
                        let values = lanes(groups[lane]).map(|member| values[member].into());
                        values.reduce(|total, value| combine(total, value, 0)).unwrap_or(0) as u32
                    };
                }
                self.write(*result, at.mask, &totals);
            }
            Exchange::Elect { results } => {
                let leaders = groups.map(Mask::trailing_zeros);
                self.write(results[0], at.mask, &leaders);
                self.write(results[1], at.mask, &from_fn(|lane| (leaders[lane] == lane as u32).into()));
            }
            Exchange::ActiveMask { result } => self.write(*result, at.mask, &groups),
        }
        Ok(())
    }
}
