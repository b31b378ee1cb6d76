//! Finds what an address points at, and reads or writes it with every check.

use std::ops::Range;

use super::bytes::any_unwritten;
use super::clock::Clock;
use super::cluster::Cluster;
use super::finding::{At, Checked, Finding};
use super::shadow::{Access, Clash, Kind};
use crate::Fault;
use crate::global::Allocation;
use crate::lanes::{Lanes, lanes, mask_of, vectorized};
use crate::program::{Address, RANK_SHIFT, SHARED_START, Space, window};

pub enum Place<'a> {
    /// A block's rank, and an offset.
    Shared(usize, usize),
    Global(&'a Allocation),
    /// An offset in the warp's local memory.
    Local(usize),
    /// Parameters or constants.
    ReadOnly(&'a [u8]),
}

impl<'a> Cluster<'a> {
    /// Each lane's address.
    #[inline(always)]
    pub fn addresses(&self, at: At, address: Address) -> Checked<[u64; 32]> {
        let registers = &self.warps[at.warp].registers;
        let low = registers.control(at, address.base[0], "the address")?;
        let high = registers.control(at, address.base[1], "the address")?;
        let shared = matches!(address.space, Space::Shared | Space::ClusterShared);
        let width = if shared { u32::MAX.into() } else { u64::MAX };
        let mut addresses = [0; 32];
        vectorized(
            #[inline(always)]
            || {
                for (lane, whole) in addresses.iter_mut().enumerate() {
                    *whole = (u64::from(low[lane]) | u64::from(high[lane]) << 32)
                        .wrapping_add(address.offset)
                        & width;
                }
            },
        );
        Ok(addresses)
    }

    /// What the first lane of `at` finds at `address`.
    #[inline]
    pub fn locate(&self, at: At, space: Space, address: u64, len: usize) -> Checked<Place<'a>> {
        let (grid, offset) = (self.grid, address % window::SIZE);
        let within = |name: &str, size: usize| match offset as usize {
            start if start + len <= size => Ok(start..start + len),
            _ => Err(at.fault(
                Fault::OutOfBounds,
                format!("{len} bytes at offset {offset} of {size} bytes of {name}"),
            )),
        };
        let private = matches!(space, Space::Generic | Space::Private);
        match (space, address - offset) {
            (Space::Shared | Space::ClusterShared, _) | (Space::Generic, window::SHARED) => {
                self.shared_place(at, space, offset, len)
            }
            (_, window::PARAMETER) if private => {
                let parameters = grid.launch.parameters;
                Ok(Place::ReadOnly(&parameters[within("parameters", parameters.len())?]))
            }
            (_, window::CONSTANT) => {
                let constants = &grid.program.header.constants;
                Ok(Place::ReadOnly(&constants[within("constants", constants.len())?]))
            }
            (_, window::LOCAL) if private => {
                let size = grid.program.header.local_bytes as usize;
                Ok(Place::Local(at.first() * size + within("local memory", size)?.start))
            }
            (Space::Generic | Space::Global, _) => self.allocation(at, address, len).map(Place::Global),
            _ => Err(
                at.fault(Fault::OutOfBounds, format!("{address:#x} is not in the instruction's state space"))
            ),
        }
    }

    #[inline]
    pub fn allocation(&self, at: At, address: u64, len: usize) -> Checked<&'a Allocation> {
        if let Some(recent) = self.recent.get().filter(|recent| recent.holds(address, len as u64)) {
            return Ok(recent);
        }
        let found =
            self.grid.memory.find(address, len as u64).map_err(|miss| at.fault(Fault::OutOfBounds, miss))?;
        self.recent.set(Some(found));
        Ok(found)
    }

    #[inline]
    fn shared_place(&self, at: At, space: Space, address: u64, len: usize) -> Checked<Place<'a>> {
        let rank = (address >> RANK_SHIFT) as usize;
        let offset = (address % (1 << RANK_SHIFT)) as i64 - i64::from(SHARED_START);
        let size = self.blocks[0].shared.data.len();
        if rank >= self.blocks.len() || (space == Space::Shared && rank != self.warps[at.warp].block) {
            let message =
                format!("the shared address {address:#x} is in no block that the instruction can reach");
            return Err(at.fault(Fault::OutOfBounds, message));
        }
        if offset < 0 || offset as usize + len > size {
            let message = format!("{len} bytes at offset {offset} of {size} bytes of shared memory");
            return Err(at.fault(Fault::OutOfBounds, message));
        }
        Ok(Place::Shared(rank, offset as usize))
    }

    /// The rank and the offset of an address that must be in shared memory.
    #[inline]
    pub fn locate_shared(
        &self,
        at: At,
        space: Space,
        address: u64,
        len: usize,
        align: usize,
    ) -> Checked<(usize, usize)> {
        at.aligned("the shared address", address, align)?;
        match self.locate(at, space, address, len)? {
            Place::Shared(block, offset) => Ok((block, offset)),
            _ => Err(at.fault(Fault::OutOfBounds, format!("{address:#x} is not in shared memory"))),
        }
    }

    /// An access that the warp makes now.
    #[inline]
    pub fn access(&self, at: At, kind: Kind) -> Access {
        let agent = self.agents.warp(at.warp);
        Access { kind, agent, time: self.warps[at.warp].clock.get(agent), pc: at.pc, warp: at.warp as u8 }
    }

    /// Checks an access to shared memory for races. It starts after all that `clock`, or else the warp, knows.
    #[inline]
    pub fn touch(
        &mut self,
        at: At,
        block: usize,
        range: Range<usize>,
        access: Access,
        clock: Option<&Clock>,
    ) -> Checked {
        if block != self.warps[at.warp].block {
            self.visit(at, block, access)?;
        }
        if !self.grid.options.checks {
            return Ok(());
        }
        let clock = clock.unwrap_or(&self.warps[at.warp].clock);
        self.blocks[block]
            .shadow
            .record(range, access, clock)
            .map_err(|clash| self.race(at, access.kind, &clash))
    }

    /// Checks each lane's `size` bytes of its own block's shared memory, as [`Self::touch`] does, and returns their
    /// offsets. Most accesses come this way.
    pub fn touch_lanes(
        &mut self,
        at: At,
        addresses: &[u64; 32],
        size: usize,
        access: Access,
        clock: Option<&Clock>,
    ) -> Checked<Lanes> {
        let warp = &self.warps[at.warp];
        let (block, start) = (&mut self.blocks[warp.block], (warp.block as u32) << RANK_SHIFT | SHARED_START);
        let (mut offsets, end) = ([0; 32], (block.shared.data.len() & !(size - 1)) as u32);
        let stray = vectorized(
            #[inline(always)]
            || {
                for (offset, &address) in offsets.iter_mut().zip(addresses) {
                    *offset = (address as u32).wrapping_sub(start);
                }
                mask_of(|lane| (offsets[lane] & (size as u32 - 1) != 0) | (offsets[lane] >= end))
            },
        );
        if let Some(lane) = lanes(stray & at.mask).next() {
            let located = self.locate_shared(at.lane(lane), Space::Shared, addresses[lane], size, size);
            return Err(located.expect_err("the offset is misaligned or out of bounds"));
        }
        let pieces = lanes(at.mask).map(|lane| (offsets[lane] as usize, size));
        if self.grid.options.checks
            && let Err(clash) = block.shadow.record_pieces(pieces, access, clock.unwrap_or(&warp.clock))
        {
            let mask = at.mask & mask_of(|lane| clash.offset & !(size - 1) == offsets[lane] as usize);
            return Err(self.race(At { mask, ..at }, access.kind, &clash));
        }
        Ok(offsets)
    }

    /// Notes an access that a block must not exit before.
    pub fn visit(&mut self, at: At, block: usize, access: Access) -> Checked {
        if self.blocks[block].live_warps == 0 {
            let message = format!(
                "it touches the shared memory of block {:?}, which has exited",
                self.block_index(block)
            );
            return Err(at.fault(Fault::EarlyExit, message));
        }
        if self.grid.options.checks {
            let visits = &mut self.blocks[block].visits;
            visits.retain(|visit| visit.agent != access.agent);
            visits.push(access);
        }
        Ok(())
    }

    #[cold]
    pub fn race(&self, at: At, kind: Kind, &Clash { earlier, offset, unfenced }: &Clash) -> Box<Finding> {
        let (ours, theirs) = (kind.verb(), earlier.kind.verb());
        let finding = if unfenced {
            let message = format!(
                "no `fence.proxy.async` stands between a write of shared offset {offset} and this read"
            );
            at.fault(Fault::MissingFence, message)
        } else {
            at.fault(
                Fault::Race,
                format!("nothing orders this {ours} of shared offset {offset} after an earlier {theirs}"),
            )
        };
        finding
            .with(format!("the {theirs} was issued by {} in", self.describe(earlier.warp.into())), earlier.pc)
    }

    /// Reads for the first lane of `at`. The instruction ends with [`Self::log_access`].
    #[inline]
    pub fn read(
        &mut self,
        at: At,
        space: Space,
        address: u64,
        data: &mut [u8],
        unwritten: &mut [u8],
    ) -> Checked {
        match self.locate(at, space, address, data.len())? {
            Place::Shared(block, offset) => {
                self.touch(at, block, offset..offset + data.len(), self.access(at, Kind::Read), None)?;
                self.blocks[block].shared.read(offset, data, unwritten);
            }
            Place::Global(allocation) => {
                self.log_run(at, address, data.len());
                allocation.read(address, data, unwritten);
            }
            Place::Local(offset) => self.warps[at.warp].local.read(offset, data, unwritten),
            Place::ReadOnly(bytes) => {
                data.copy_from_slice(bytes);
                unwritten.fill(0);
            }
        }
        Ok(())
    }

    /// Writes for the first lane of `at`. The instruction ends with [`Self::log_access`].
    #[inline]
    pub fn write(&mut self, at: At, space: Space, address: u64, data: &[u8], unwritten: &[u8]) -> Checked {
        match self.locate(at, space, address, data.len())? {
            Place::Shared(block, offset) => {
                self.touch(at, block, offset..offset + data.len(), self.access(at, Kind::Write), None)?;
                self.blocks[block].shared.write(offset, data, unwritten);
            }
            Place::Global(_) if any_unwritten(unwritten) => {
                let message = "it stores a value that depends on memory or a register that nothing wrote";
                return Err(at.fault(Fault::Uninitialized, message));
            }
            Place::Global(allocation) => {
                self.log_run(at, address, data.len());
                allocation.write(address, data);
            }
            Place::Local(offset) => self.warps[at.warp].local.write(offset, data, unwritten),
            Place::ReadOnly(_) => {
                return Err(at.fault(Fault::OutOfBounds, "parameters and statics are read-only"));
            }
        }
        Ok(())
    }
}
