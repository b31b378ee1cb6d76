//! Barriers in shared memory, with phases and transaction counts.

use std::fmt;

use super::clock::Clock;
use super::cluster::{Cluster, InFlight};
use super::finding::{At, Checked};
use super::shadow::{Access, Kind};
use super::step::Flow;
use super::warp::Wait;
use crate::Fault;
use crate::lanes::{lanes, mask_of};
use crate::program::{Address, Mbarrier as Action, Queue, Slot, Space};

/// An initialised mbarrier's 8 bytes hold this, and its index in the cluster. Overwriting them destroys it.
const MARK: [u8; 4] = *b"mbar";
/// The bound on arrival and transaction counts.
const LIMIT: i64 = 1 << 20;

#[derive(Default)]
pub struct Mbarrier {
    pub block: usize,
    pub offset: usize,
    /// Phases completed.
    pub phase: u32,
    expected: i64,
    arrivals_left: i64,
    bytes_left: i64,
    /// What the arrivals so far knew.
    gathering: Clock,
    /// What the arrivals of completed phases knew.
    released: Clock,
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, phase, expected, arrivals_left, bytes_left, .. } = self;
        write!(f, "phase {phase} of the mbarrier at shared offset {offset} ")?;
        write!(f, "({arrivals_left} of {expected} arrivals and {bytes_left} bytes to come)")
    }
}

impl Cluster<'_> {
    pub fn mbarrier(&mut self, at: At, address: Address, action: &Action) -> Checked<Flow> {
        let addresses = self.addresses(at, address)?;
        let mut rest = at.mask;
        let (mut asleep, mut awaited) = (0, 0);
        // Lanes mostly name the same barrier, and are then handled together.
        while rest != 0 {
            let target = addresses[At { mask: rest, ..at }.first()];
            let group = At { mask: rest & mask_of(|lane| addresses[lane] == target), ..at };
            rest &= !group.mask;
            match *action {
                Action::Init { count } => self.init(group, address.space, target, count)?,
                Action::Invalidate => {
                    let index = self.find_mbarrier(group, address.space, target)?;
                    let Mbarrier { block, offset, .. } = self.mbarriers[index];
                    self.blocks[block].shared.unwritten[offset..offset + 8].fill(1);
                }
                Action::Arrive { count, bytes, state } => {
                    let index = self.find_mbarrier(group, address.space, target)?;
                    self.warps[at.warp].registers.write(
                        state[0],
                        group.mask,
                        &[self.mbarriers[index].phase; 32],
                    );
                    self.warps[at.warp].registers.write(state[1], group.mask, &[0; 32]);
                    self.arrive(group, index, count, bytes)?;
                }
                Action::Test { parity, result } => {
                    let index = self.find_mbarrier(group, address.space, target)?;
                    if self.test(group, index, parity, result)? {
                        (asleep, awaited) = (asleep | group.mask, index);
                    }
                }
                Action::ArriveAfterCopies { counted } => {
                    let index = self.find_mbarrier(group, address.space, target)?;
                    self.mbarriers[index].arrivals_left +=
                        if counted { 0 } else { group.mask.count_ones().into() };
                    let copies = self.warps[at.warp].queue(Queue::Copy).issued;
                    self.in_flight.push_back((index, InFlight::Arrival { at: group, copies }));
                }
            }
        }
        if asleep != at.mask {
            return Ok(Flow::Next);
        }
        self.warps[at.warp].park(at, Wait::Mbarrier(awaited));
        Ok(Flow::Placed)
    }

    fn init(&mut self, at: At, space: Space, address: u64, count: Slot) -> Checked {
        let expected = self.warps[at.warp].registers.uniform(at, count, "the count")?.into();
        if !(1..LIMIT).contains(&expected) {
            return Err(
                at.fault(Fault::InvalidOperand, format!("an mbarrier cannot expect {expected} arrivals"))
            );
        }
        let (block, offset) = self.locate_shared(at, space, address, 8, 8)?;
        self.touch(at, block, offset..offset + 8, self.access(at, Kind::Write), None)?;
        let bytes = [MARK, (self.mbarriers.len() as u32).to_le_bytes()];
        self.blocks[block].shared.write(offset, bytes.as_flattened(), &[0; 8]);
        self.mbarriers.push(Mbarrier {
            block,
            offset,
            expected,
            arrivals_left: expected,
            ..Mbarrier::default()
        });
        Ok(())
    }

    /// The index of the mbarrier at an address, which the warp uses now.
    fn find_mbarrier(&mut self, at: At, space: Space, address: u64) -> Checked<usize> {
        let index = self.mbarrier_at(at, space, address)?;
        self.touch_mbarrier(at, index, self.access(at, Kind::Atomic))?;
        Ok(index)
    }

    pub fn touch_mbarrier(&mut self, at: At, index: usize, access: Access) -> Checked {
        let Mbarrier { block, offset, .. } = self.mbarriers[index];
        self.touch(at, block, offset..offset + 8, access, None)
    }

    pub fn mbarrier_at(&self, at: At, space: Space, address: u64) -> Checked<usize> {
        let (block, offset) = self.locate_shared(at, space, address, 8, 8)?;
        let (mut bytes, mut unwritten) = ([[0; 4]; 2], [0; 8]);
        self.blocks[block].shared.read(offset, bytes.as_flattened_mut(), &mut unwritten);
        let index = u32::from_le_bytes(bytes[1]) as usize;
        match self.mbarriers.get(index) {
            Some(found)
                if (bytes[0], unwritten, found.block, found.offset) == (MARK, [0; 8], block, offset) =>
            {
                Ok(index)
            }
            _ => Err(at.fault(
                Fault::Uninitialized,
                format!("no mbarrier is initialised at shared offset {offset}"),
            )),
        }
    }

    fn arrive(&mut self, at: At, index: usize, count: Slot, bytes: Slot) -> Checked {
        if self.mbarriers[index].block != self.warps[at.warp].block {
            self.release(at.warp);
        }
        let warp = &mut self.warps[at.warp];
        let counts = *warp.registers.control(at, count, "the count")?;
        let bytes = *warp.registers.control(at, bytes, "the byte count")?;
        if counts[at.first()] > 0 {
            self.mbarriers[index].gathering.join(&warp.clock);
        }
        warp.clock.tick(self.agents.warp(at.warp));
        lanes(at.mask)
            .try_for_each(|lane| self.signal(at.lane(lane), index, counts[lane].into(), bytes[lane].into()))
    }

    /// The completion of `st.async` releases its block's accesses to global memory.
    pub fn release_to(&mut self, at: At, index: usize) {
        self.release(at.warp);
        let rank = self.warps[at.warp].block;
        self.mbarriers[index].gathering.advance(self.agents.block(rank), self.blocks[rank].epoch);
    }

    pub fn arrive_after_copies(&mut self, index: usize, at: At, copies: u32) -> Checked {
        self.finish_work(at.warp, Queue::Copy, |_, work| work.number <= copies)?;
        self.mbarriers[index].gathering.advance(self.agents.queue(Queue::Copy, at.warp), copies);
        lanes(at.mask).try_for_each(|lane| self.signal(at.lane(lane), index, 1, 0))
    }

    /// Notes that asynchronous work will signal an mbarrier, and returns an access that is over when its phase is.
    pub fn signal_later(&mut self, at: At, index: usize) -> Checked<Access> {
        let (agent, time) = (self.agents.mbarrier(index), self.mbarriers[index].phase + 1);
        let access = Access { agent, time, ..self.access(at, Kind::Atomic) };
        self.touch_mbarrier(at, index, access)?;
        self.visit(at, self.mbarriers[index].block, access)?;
        Ok(access)
    }

    /// The arrival of asynchronous work, after which all that `clock` knows has happened.
    pub fn arrive_knowing(&mut self, at: At, index: usize, clock: &Clock) -> Checked {
        self.mbarriers[index].gathering.join(clock);
        self.signal(at, index, 1, 0)
    }

    /// Counts arrivals, and bytes that are expected (positive) or have come (negative).
    pub fn signal(&mut self, at: At, index: usize, arrivals: i64, bytes: i64) -> Checked {
        let barrier = &mut self.mbarriers[index];
        if arrivals > barrier.arrivals_left {
            return Err(at.fault(Fault::InvalidOperand, format!("an arrival too many in {barrier}")));
        }
        if (barrier.bytes_left + bytes).abs() >= LIMIT {
            return Err(at.fault(Fault::InvalidOperand, format!("{bytes} bytes more overflow {barrier}")));
        }
        barrier.arrivals_left -= arrivals;
        barrier.bytes_left += bytes;
        if (barrier.arrivals_left, barrier.bytes_left) == (0, 0) {
            (barrier.phase, barrier.arrivals_left) = (barrier.phase + 1, barrier.expected);
            barrier.released.join(&barrier.gathering);
            barrier.released.advance(self.agents.mbarrier(index), barrier.phase);
            for warp in &mut self.warps {
                if warp.failed_tests.iter().any(|&(_, tested)| tested == index) {
                    warp.retry_tests();
                }
            }
        }
        Ok(())
    }

    /// Returns whether the lanes should sleep, having failed the same test before with no change since.
    fn test(&mut self, at: At, index: usize, parity: Slot, result: Slot) -> Checked<bool> {
        let (warp, barrier) = (&mut self.warps[at.warp], &self.mbarriers[index]);
        let passed =
            warp.registers.control(at, parity, "the phase")?.map(|parity| (parity ^ barrier.phase) & 1);
        warp.registers.write(result, at.mask, &passed);
        if lanes(at.mask).any(|lane| passed[lane] == 1) {
            warp.clock.join(&barrier.released);
            return Ok(false);
        }
        let again = warp.failed_tests.contains(&(at.pc, index));
        if !again {
            warp.failed_tests.push((at.pc, index));
        }
        Ok(again)
    }
}
