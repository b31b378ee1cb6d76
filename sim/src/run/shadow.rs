//! The latest accesses to each byte of a block's shared memory, against which a new one is checked.

use std::ops::Range;

use super::clock::{Agent, Agents, Clock};
use crate::program::Pc;

const CELL: usize = 16;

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
#[derive(Clone, Copy)]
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

/// For each 16 bytes, the accesses that no later one has superseded, each with the bytes that it still holds.
pub struct Shadow {
    cells: Vec<Vec<(u16, Access)>>,
    agents: Agents,
}

impl Shadow {
    pub fn new(bytes: usize, agents: Agents) -> Self {
        Self { cells: vec![Vec::new(); bytes.div_ceil(CELL)], agents }
    }

    pub fn clear(&mut self) {
        self.cells.iter_mut().for_each(Vec::clear);
    }

    /// Checks and records an access by someone who knows `clock`.
    pub fn record(&mut self, range: Range<usize>, access: Access, clock: &Clock) -> Result<(), Clash> {
        let mut offset = range.start;
        while offset < range.end {
            let len = (CELL - offset % CELL).min(range.end - offset);
            self.record_aligned(offset, len, access, clock)?;
            offset += len;
        }
        Ok(())
    }

    /// The same, for bytes that cross no multiple of 16.
    #[inline(always)]
    pub fn record_aligned(
        &mut self,
        offset: usize,
        len: usize,
        access: Access,
        clock: &Clock,
    ) -> Result<(), Clash> {
        let (bytes, cell) = ((((1u32 << len) - 1) << (offset % CELL)) as u16, &mut self.cells[offset / CELL]);
        let mut vacant = cell.len();
        for (place, (held, earlier)) in cell.iter_mut().enumerate() {
            let overlap = *held & bytes;
            if overlap != 0 && access.kind.conflicts_with(earlier.kind) {
                let ordered = earlier.time <= clock.get(earlier.agent);
                let twin = self.agents.fenced(earlier.agent).filter(|_| access.kind == Kind::AsyncRead);
                if !ordered || twin.is_some_and(|twin| earlier.time > clock.get(twin)) {
                    let offset = offset / CELL * CELL + overlap.trailing_zeros() as usize;
                    return Err(Clash { earlier: *earlier, offset, unfenced: ordered });
                }
            }
            if access.kind == Kind::Write || (access.kind == earlier.kind && access.agent == earlier.agent) {
                *held &= !bytes;
            }
            if *held == 0 {
                vacant = vacant.min(place);
            }
        }
        match cell.get_mut(vacant) {
            Some(place) => *place = (bytes, access),
            None => cell.push((bytes, access)),
        }
        Ok(())
    }
}
