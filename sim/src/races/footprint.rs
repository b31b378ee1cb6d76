//! The bytes of global memory that some work touched, and the search for those that two accesses share.

use std::ops::Range;
use std::sync::Arc;

use super::Knowledge;
use crate::global::allocation_base;
use crate::program::Pc;

/// What an access does to its bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mode {
    pub writes: bool,
    /// Whether it is atomic, volatile or has a memory order. Two such accesses never race.
    pub strong: bool,
}

impl Mode {
    pub const READ: Self = Self { writes: false, strong: false };
    pub const WRITE: Self = Self { writes: true, strong: false };

    pub fn noun(self) -> &'static str {
        match (self.writes, self.strong) {
            (false, false) => "read",
            (true, false) => "write",
            (false, true) => "atomic read",
            (true, true) => "atomic write",
        }
    }
}

/// Contiguous bytes of an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Run {
    /// From the access's base. It wraps around.
    pub offset: u64,
    pub len: u64,
    /// The lane that touches the first of them.
    pub lane: u8,
}

/// Who made an access, and what they knew. A copy or a fill has the default.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Origin {
    /// The block's number in the grid.
    pub block: u64,
    /// The warp's number in the block.
    pub warp: u8,
    pub pc: Pc,
    /// The bytes of a run that each lane touches, or 0 if one lane touches them all.
    pub lane_bytes: u8,
    /// Whether it is ordered after a `griddepcontrol.wait`.
    pub waited: bool,
    /// The block's epoch, which moves on each time that the block releases what it has done.
    pub epoch: u32,
    pub knowledge: Knowledge,
}

/// One instruction of one warp. A loop that moves it by a constant step is still one access.
#[derive(Clone)]
pub struct Access {
    pub mode: Mode,
    pub origin: Origin,
    pub runs: Arc<[Run]>,
    pub base: u64,
    /// From one repetition to the next, which is in the same allocations.
    pub step: i64,
    pub repeats: u32,
}

impl Access {
    pub fn once(mode: Mode, origin: Origin, runs: Arc<[Run]>, base: u64) -> Self {
        Self { mode, origin, runs, base, step: 0, repeats: 1 }
    }

    /// Takes in a further repetition at `base`, if that continues the earlier ones.
    pub fn repeat_at(&mut self, base: u64) -> bool {
        let distance = base.wrapping_sub(self.base) as i64;
        if distance == 0 {
            return true;
        }
        if self.repeats == 1 && allocation_base(base) == allocation_base(self.base) {
            self.step = distance;
        }
        let continues = distance == self.step * i64::from(self.repeats) && self.repeats < u32::MAX;
        self.repeats += u32::from(continues);
        continues
    }

    fn base_of(&self, repetition: u32) -> u64 {
        self.base.wrapping_add_signed(self.step * i64::from(repetition))
    }

    fn runs_from(&self, base: u64) -> impl Iterator<Item = (Range<u64>, u8)> {
        self.runs.iter().map(move |run| {
            let start = base.wrapping_add(run.offset);
            (start..start.saturating_add(run.len), run.lane)
        })
    }

    /// All its bytes, each range with its first lane.
    fn ranges(&self) -> impl Iterator<Item = (Range<u64>, u8)> {
        (0..self.repeats).flat_map(|repetition| self.runs_from(self.base_of(repetition)))
    }

    /// A range that holds all its bytes.
    fn bounds(&self) -> Range<u64> {
        let ends = [0, self.repeats - 1].into_iter().flat_map(|end| self.runs_from(self.base_of(end)));
        let ranges = ends.map(|(range, _)| range);
        ranges.reduce(|all, range| all.start.min(range.start)..all.end.max(range.end)).unwrap_or_default()
    }

    /// The first lane that touches `address`.
    pub fn lane_at(&self, address: u64) -> u64 {
        self.ranges().find(|(range, _)| range.contains(&address)).map_or(0, |(range, lane)| {
            u64::from(lane) + (address - range.start).checked_div(self.origin.lane_bytes.into()).unwrap_or(0)
        })
    }
}

/// Two accesses to the byte at `address`, of which one at least is a write, and at most one is strong.
pub struct Conflict<'a> {
    pub address: u64,
    pub accesses: [&'a Access; 2],
}

/// The accesses of one launch, copy or fill.
#[derive(Default)]
pub struct Footprint {
    accesses: Vec<Access>,
    /// The bases of the allocations that it touches, and of those that it writes.
    touched: Vec<u64>,
    written: Vec<u64>,
}

impl Footprint {
    pub fn new(accesses: Vec<Access>) -> Self {
        let allocations = |only_written: bool| {
            let mut bases = Vec::new();
            for access in accesses.iter().filter(|access| access.mode.writes || !only_written) {
                for (range, _) in access.runs_from(access.base) {
                    let base = allocation_base(range.start);
                    if let Err(place) = bases.binary_search(&base) {
                        bases.insert(place, base);
                    }
                }
            }
            bases
        };
        Self { touched: allocations(false), written: allocations(true), accesses }
    }

    /// That of a copy or a fill.
    pub fn of_range(mode: Mode, address: u64, len: u64) -> Self {
        let runs = Arc::new([Run { offset: 0, len, lane: 0 }]);
        Self::new(
            (len > 0).then(|| Access::once(mode, Origin::default(), runs, address)).into_iter().collect(),
        )
    }

    /// The accesses that are not ordered after a `griddepcontrol.wait`.
    pub fn before_wait(&self) -> Self {
        Self::new(self.accesses.iter().filter(|access| !access.origin.waited).cloned().collect())
    }

    pub fn len(&self) -> usize {
        self.accesses.len()
    }

    /// The first conflict between an access of its own and one of `other`, in that order.
    pub fn conflict_with<'a>(&'a self, other: &'a Self) -> Option<Conflict<'a>> {
        other.writes_met_by(self, |_, _| true).or_else(|| {
            let Conflict { address, accesses: [theirs, ours] } = self.writes_met_by(other, |_, _| true)?;
            Some(Conflict { address, accesses: [ours, theirs] })
        })
    }

    /// The first conflict between an access of `other`, which may be this footprint, and a write of its own,
    /// among those for which `races` holds.
    pub fn writes_met_by<'a>(
        &'a self,
        other: &'a Self,
        mut races: impl FnMut(&Access, &Access) -> bool,
    ) -> Option<Conflict<'a>> {
        if !self.written.iter().any(|base| other.touched.binary_search(base).is_ok()) {
            return None;
        }
        for strong in [false, true] {
            let writes = Writes::of(&self.accesses, Mode { writes: true, strong });
            // Nearly every launch writes each byte once, and then its writes need not be looked up.
            let skipped = (std::ptr::eq(self, other) && writes.are_disjoint()).then_some(writes.mode);
            for access in &other.accesses {
                if strong && access.mode.strong
                    || Some(access.mode) == skipped
                    || writes.within(access.bounds()).next().is_none()
                {
                    continue;
                }
                for (address, write) in access.ranges().flat_map(|(range, _)| writes.within(range)) {
                    if races(access, write) {
                        return Some(Conflict { address, accesses: [access, write] });
                    }
                }
            }
        }
        None
    }
}

/// The ranges that are written in one mode, sorted by their starts.
struct Writes<'a> {
    mode: Mode,
    ranges: Vec<(Range<u64>, &'a Access)>,
    /// For each range, the furthest end of any up to it.
    reach: Vec<u64>,
}

impl<'a> Writes<'a> {
    fn of(accesses: &'a [Access], mode: Mode) -> Self {
        let chosen = accesses.iter().filter(|access| access.mode == mode);
        let mut ranges: Vec<_> =
            chosen.flat_map(|access| access.ranges().map(move |(range, _)| (range, access))).collect();
        ranges.sort_by_key(|(range, _)| range.start);
        // A block that writes the same bytes again and again would make the search quadratic.
        let standing = |access: &Access| (access.origin.block, access.origin.epoch, access.origin.knowledge);
        ranges
            .dedup_by(|(range, access), (same, first)| range == same && standing(access) == standing(first));
        let ends = ranges.iter().scan(0, |reach, (range, _)| {
            *reach = range.end.max(*reach);
            Some(*reach)
        });
        Self { mode, reach: ends.collect(), ranges }
    }

    fn are_disjoint(&self) -> bool {
        self.reach.iter().zip(self.ranges.iter().skip(1)).all(|(&reach, (next, _))| reach <= next.start)
    }

    /// The writes that overlap `range`, each with the first byte that they share.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &'a Access)> {
        let first = self.reach.partition_point(|&reach| reach <= range.start);
        self.ranges[first..]
            .iter()
            .take_while(move |(written, _)| written.start < range.end)
            .filter(move |(written, _)| written.end > range.start)
            .map(move |(written, access)| (written.start.max(range.start), *access))
    }
}
