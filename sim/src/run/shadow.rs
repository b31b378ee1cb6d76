//! The latest accesses to each byte of a block's shared memory, against which a new one is checked.

use std::ops::Range;

use super::clock::{Agent, Agents, Clock};
use crate::program::Pc;

const CELL: usize = 16;
/// The size of the hash table of steps.
const STEPS: usize = 64;
/// Keeps a small shared memory from being compacted all the time.
const SPARE_ENTRIES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Read,
    /// A read through the async proxy, by `wgmma` or a bulk store.
    AsyncRead,
    Write,
    /// An atomic, or an operation on an mbarrier.
    Atomic,
}

impl Kind {
    fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write || (self == Self::Atomic) != (other == Self::Atomic)
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Read | Self::AsyncRead => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        }
    }
}

/// An access, which is over once `agent` has reached `time`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Access {
    pub kind: Kind,
    pub agent: Agent,
    pub time: u32,
    pub pc: Pc,
    /// The warp that issued it.
    pub warp: u8,
}

/// An earlier access that a new one is not ordered after.
pub struct Clash {
    pub earlier: Access,
    pub offset: usize,
    /// Whether all that is missing is a proxy fence.
    pub unfenced: bool,
}

/// An access, and the bytes of a cell for which no later one has superseded it.
type Entry = (u16, Access);

/// What a cell remembers, as a range of [`Shadow::entries`]. No two have the same start.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct History {
    start: u32,
    len: u32,
}

const NOTHING: History = History { start: u32::MAX, len: 0 };

/// The history that an access left in a cell.
#[derive(Clone, Copy)]
struct Step {
    /// Which access.
    serial: u64,
    /// The start of the history before it, and the bytes that it touched.
    key: u64,
    after: History,
}

/// For each cell of 16 bytes, the accesses that no later one has superseded.
///
/// One instruction mostly finds the same history in many cells, and leaves the same one behind. So histories are
/// shared and never changed, and each step from one to the next is checked once.
pub struct Shadow {
    cells: Vec<History>,
    entries: Vec<Entry>,
    /// The length of `entries` at which those that no cell refers to are dropped.
    limit: usize,
    /// Whether the last entry is a whole history.
    is_last_alone: bool,
    steps: [Step; STEPS],
    /// The number of accesses so far.
    serial: u64,
    agents: Agents,
}

impl Shadow {
    pub fn new(bytes: usize, agents: Agents) -> Self {
        let cells = vec![NOTHING; bytes.div_ceil(CELL)];
        let (limit, steps) =
            (cells.len() + SPARE_ENTRIES, [Step { serial: 0, key: 0, after: NOTHING }; STEPS]);
        Self { cells, entries: Vec::new(), limit, is_last_alone: false, steps, serial: 0, agents }
    }

    pub fn clear(&mut self) {
        self.cells.fill(NOTHING);
        self.entries.clear();
    }

    /// Checks and records an access by someone who knows `clock`.
    pub fn record(&mut self, range: Range<usize>, access: Access, clock: &Clock) -> Result<(), Clash> {
        let cells = range.start / CELL..range.end.div_ceil(CELL);
        let pieces = cells.map(|cell| {
            let start = range.start.max(cell * CELL);
            (start, range.end.min((cell + 1) * CELL) - start)
        });
        self.record_pieces(pieces, access, clock)
    }

    /// The same, for offsets and lengths that cross no multiple of 16.
    #[inline(always)]
    pub fn record_pieces(
        &mut self,
        pieces: impl Iterator<Item = (usize, usize)>,
        access: Access,
        clock: &Clock,
    ) -> Result<(), Clash> {
        if self.entries.len() > self.limit {
            self.compact();
        }
        self.serial += 1;
        for (offset, len) in pieces {
            let (bytes, before) =
                ((((1u32 << len) - 1) << (offset % CELL)) as u16, self.cells[offset / CELL]);
            let key = u64::from(before.start) << 16 | u64::from(bytes);
            let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - STEPS.ilog2())) as usize;
            if (self.steps[slot].serial, self.steps[slot].key) != (self.serial, key) {
                let after = self.step(offset / CELL, bytes, &access, clock)?;
                self.steps[slot] = Step { serial: self.serial, key, after };
            }
            self.cells[offset / CELL] = self.steps[slot].after;
        }
        Ok(())
    }

    /// Checks an access against a cell's history, and returns the history that follows it.
    fn step(&mut self, cell: usize, bytes: u16, access: &Access, clock: &Clock) -> Result<History, Clash> {
        let (before, start) = (self.cells[cell], self.entries.len() as u32);
        for index in before.start..before.start + before.len {
            let (mut held, earlier) = self.entries[index as usize];
            let overlap = held & bytes;
            if overlap != 0 && access.kind.conflicts_with(earlier.kind) {
                let ordered = earlier.time <= clock.get(earlier.agent);
                let twin = self.agents.fenced(earlier.agent).filter(|_| access.kind == Kind::AsyncRead);
                if !ordered || twin.is_some_and(|twin| earlier.time > clock.get(twin)) {
                    let offset = cell * CELL + overlap.trailing_zeros() as usize;
                    return Err(Clash { earlier, offset, unfenced: ordered });
                }
            }
            if access.kind == Kind::Write || (access.kind == earlier.kind && access.agent == earlier.agent) {
                held &= !bytes;
            }
            if held != 0 {
                self.entries.push((held, earlier));
            }
        }
        // A write that supersedes everything gives all its cells one history, however theirs differed.
        let len = self.entries.len() as u32 - start + 1;
        if len == 1 && self.entries.last() == Some(&(bytes, *access)) && self.is_last_alone {
            return Ok(History { start: start - 1, len });
        }
        self.entries.push((bytes, *access));
        self.is_last_alone = len == 1;
        Ok(History { start, len })
    }

    #[cold]
    fn compact(&mut self) {
        let (mut kept, mut moved) = (Vec::with_capacity(self.entries.len()), vec![None; self.entries.len()]);
        for History { start, len } in self.cells.iter_mut().filter(|history| history.len > 0) {
            *start = *moved[*start as usize].get_or_insert_with(|| {
                kept.extend_from_slice(&self.entries[*start as usize..][..*len as usize]);
                kept.len() as u32 - *len
            });
        }
        self.limit = 2 * kept.len() + self.cells.len() + SPARE_ENTRIES;
        (self.entries, self.is_last_alone) = (kept, false);
    }
}
