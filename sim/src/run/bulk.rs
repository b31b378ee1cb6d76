//! `cp.async.bulk`: the tensor memory accelerator's loads and stores.

use std::ops::Range;

use super::bytes::any_unwritten;
use super::clock::Clock;
use super::cluster::{Cluster, InFlight};
use super::finding::{At, Checked};
use super::queue::Effect;
use super::shadow::{Access, Kind};
use crate::lanes::lanes;
use crate::program::{Address, BulkCopy, Extent, Queue, RANK_SHIFT, Slot, Space};
use crate::races::Mode;
use crate::tensor_map::Tiling;
use crate::{Fault, Swizzle};

/// The longest row of a box.
const MAX_ROW: usize = 256 * 8;

#[derive(Clone, Copy)]
enum Origin {
    Linear(u64),
    Box(Tiling, [i64; 5]),
}

/// Bytes of shared memory, and the global memory that they are copied from or to.
#[derive(Clone)]
pub struct Region {
    origin: Origin,
    shared: Range<usize>,
}

/// Contiguous bytes of a region.
struct Row {
    /// In shared memory, before swizzling.
    offset: usize,
    len: usize,
    /// The part that is within the tensor, and the address of that part.
    inside: Range<usize>,
    address: u64,
}

impl Region {
    fn rows(&self) -> impl Iterator<Item = Row> {
        let pitch = match self.origin {
            Origin::Linear(_) => MAX_ROW,
            Origin::Box(map, _) => (map.box_dims[0] * map.element_bytes) as usize,
        };
        self.shared.clone().step_by(pitch).enumerate().map(move |(index, offset)| {
            let len = pitch.min(self.shared.end - offset);
            let (inside, address) = match &self.origin {
                Origin::Linear(address) => (0..len, address.wrapping_add((index * pitch) as u64)),
                Origin::Box(map, corner) => clip(map, corner, index as u32).unwrap_or((0..0, 0)),
            };
            Row { offset, len, inside, address }
        })
    }

    /// Pairs the 16-byte chunks of a row with their offsets in shared memory.
    fn chunks(&self, row: &Row) -> impl Iterator<Item = (Range<usize>, usize)> {
        let swizzle = if let Origin::Box(map, _) = self.origin { map.swizzle } else { Swizzle::None };
        (0..row.len)
            .step_by(16)
            .map(move |at| (at..at + 16, swizzle.apply((row.offset + at) as u32) as usize))
    }
}

/// The bytes of a box's row that lie within the tensor, and their address.
fn clip(map: &Tiling, corner: &[i64; 5], mut row: u32) -> Option<(Range<usize>, u64)> {
    let element = i64::from(map.element_bytes);
    let (start, end) = (corner[0].max(0), (corner[0] + i64::from(map.box_dims[0])).min(map.dims[0] as i64));
    let mut address = map.address.wrapping_add((start * element) as u64);
    for (dim, corner) in corner.iter().enumerate().take(map.rank).skip(1) {
        // Most boxes are flat, and need no division.
        let side = map.box_dims[dim];
        let (outer, inner) = if row < side { (0, row) } else { (row / side, row % side) };
        let index = u64::try_from(corner + i64::from(inner)).ok().filter(|&i| i < map.dims[dim])?;
        address = address.wrapping_add(index.wrapping_mul(map.strides[dim - 1]));
        row = outer;
    }
    let byte = |index: i64| ((index - corner[0]) * element) as usize;
    (start < end).then(|| (byte(start)..byte(end), address))
}

pub struct BulkLoad {
    at: At,
    /// The rank of the block that gets the data.
    block: usize,
    region: Region,
    access: Access,
    /// What the issuer knew.
    clock: Clock,
}

impl Cluster<'_> {
    pub fn bulk_copy(&mut self, at: At, copy: &BulkCopy) -> Checked {
        for at in lanes(at.mask).map(|lane| at.lane(lane)) {
            let (origin, bytes) = self.origin(at, copy)?;
            let align = if let Origin::Box(..) = origin { 128 } else { 16 };
            let address = self.addresses(at, copy.shared)?[at.first()];
            let (block, offset) = self.locate_shared(at, copy.shared.space, address, bytes, align)?;
            let region = Region { origin, shared: offset..offset + bytes };
            self.log_region(at, &region, if copy.barrier.is_some() { Mode::READ } else { Mode::WRITE });
            let Some(barrier) = copy.barrier else {
                let access = self.issue(at, Queue::Bulk, Kind::AsyncRead);
                self.touch(at, block, region.shared.clone(), access, None)?;
                self.enqueue(at, Queue::Bulk, Effect::Store(Box::new(region)))?;
                continue;
            };
            let barrier = self.addresses(at, barrier)?[at.first()];
            let Some(mask) = copy.multicast else {
                self.start_load(at, block, (barrier, copy.paired), region)?;
                continue;
            };
            for rank in lanes(
                self.warps[at.warp].registers.control(at, mask, "the multicast mask")?[at.first()] & 0xffff,
            ) {
                // In each pair, the same one of the two blocks is signalled.
                let signalled =
                    if copy.paired { rank as u64 & !1 | barrier >> RANK_SHIFT & 1 } else { rank as u64 };
                let barrier = barrier % (1 << RANK_SHIFT) + (signalled << RANK_SHIFT);
                self.start_load(at, rank, (barrier, copy.paired), region.clone())?;
            }
        }
        Ok(())
    }

    fn log_region(&mut self, at: At, region: &Region, mode: Mode) {
        if self.grid.options.checks {
            for Row { inside, address, .. } in region.rows() {
                self.log_run(at, address, inside.len().next_multiple_of(if mode.writes { 16 } else { 1 }));
            }
            self.log_access(at, mode, 0);
        }
    }

    /// A prefetch changes nothing, but its bytes must be aligned and lie within an allocation.
    pub fn bulk_prefetch(&self, at: At, address: Address, bytes: Slot) -> Checked {
        let (addresses, sizes) =
            (self.addresses(at, address)?, self.warps[at.warp].registers.control(at, bytes, "the size")?);
        lanes(at.mask).try_for_each(|lane| {
            at.lane(lane).aligned("the global address", addresses[lane], 16)?;
            at.lane(lane).aligned("the size", sizes[lane].into(), 16)?;
            self.allocation(at.lane(lane), addresses[lane], sizes[lane] as usize).map(drop)
        })
    }

    /// The global side of a copy, and its length in shared memory.
    fn origin(&mut self, at: At, copy: &BulkCopy) -> Checked<(Origin, usize)> {
        let address = self.addresses(at, copy.global)?[at.first()];
        let operand = |cluster: &Self, slot, what| {
            Ok(cluster.warps[at.warp].registers.control(at, slot, what)?[at.first()])
        };
        let coordinates = match &copy.extent {
            Extent::Tensor { coordinates } => coordinates,
            Extent::Linear { bytes } => {
                let bytes: Checked<u32> = operand(self, *bytes, "the size");
                let bytes = bytes?;
                at.aligned("the global address", address, 16)?;
                at.aligned("the size", bytes.into(), 16)?;
                return Ok((Origin::Linear(address), bytes as usize));
            }
        };
        let invalid = |message: &str| at.fault(Fault::InvalidOperand, message);
        let (mut bytes, mut unwritten) = ([0; 128], [0; 128]);
        at.aligned("the tensor map's address", address, 64)?;
        self.read(at, Space::Generic, address, &mut bytes, &mut unwritten)?;
        self.log_access(at, Mode::READ, 0);
        let map = Tiling::decode(&bytes).ok_or_else(|| invalid("there is no tensor map at its address"))?;
        if map.rank != coordinates.len() {
            return Err(invalid(&format!("the tensor map has {} dimensions", map.rank)));
        }
        if map.swizzle != Swizzle::None && map.box_dims[0] * map.element_bytes != map.swizzle.span() {
            return Err(invalid(
                "the simulator does not know how rows narrower than their swizzle are laid out",
            ));
        }
        let mut corner = [0; 5];
        for (coordinate, &slot) in corner.iter_mut().zip(coordinates) {
            *coordinate = (operand(self, slot, "a coordinate")? as i32).into();
        }
        at.aligned(
            "the box's byte offset within its row",
            (corner[0] * i64::from(map.element_bytes)) as u64,
            16,
        )?;
        if copy.barrier.is_none() && corner.iter().any(|&coordinate| coordinate < 0) {
            return Err(invalid("a store's coordinates cannot be negative"));
        }
        let elements: usize = map.box_dims.iter().map(|&side| side as usize).product();
        Ok((Origin::Box(map, corner), elements * map.element_bytes as usize))
    }

    /// Starts a write that is over when the current phase of `barrier` is. Returns the barrier's index.
    /// If `paired`, the barrier may be in the other block of the pair.
    pub fn counted_write(
        &mut self,
        at: At,
        block: usize,
        bytes: Range<usize>,
        (barrier, paired): (u64, bool),
    ) -> Checked<(usize, Access)> {
        let index = self.mbarrier_at(at, Space::ClusterShared, barrier)?;
        if self.mbarriers[index].block ^ block > paired.into() {
            return Err(
                at.fault(Fault::InvalidOperand, "the mbarrier is not in the block that gets the data")
            );
        }
        let access = Access { kind: Kind::Write, ..self.signal_later(at, index)? };
        self.visit(at, block, access)?;
        self.touch(at, block, bytes, access, None)?;
        Ok((index, access))
    }

    fn start_load(&mut self, at: At, block: usize, barrier: (u64, bool), region: Region) -> Checked {
        let (index, access) = self.counted_write(at, block, region.shared.clone(), barrier)?;
        let load = BulkLoad { at, block, region, access, clock: self.warps[at.warp].clock.clone() };
        self.in_flight.push_back((index, InFlight::Load(Box::new(load))));
        Ok(())
    }

    pub fn complete_load(
        &mut self,
        barrier: usize,
        BulkLoad { at, block, region, access, clock }: &BulkLoad,
    ) -> Checked {
        let (block, time) = (*block, self.mbarriers[barrier].phase + 1);
        self.visit(*at, block, Access { time, ..*access })?;
        if time != access.time {
            // The phase ended without these bytes, so whoever relied on it has raced with them.
            let mut clock = clock.clone();
            clock.advance(access.agent, access.time);
            self.touch(*at, block, region.shared.clone(), Access { time, ..*access }, Some(&clock))?;
        }
        let (mut data, mut unwritten) = ([0; MAX_ROW], [0; MAX_ROW]);
        for row in region.rows() {
            if row.inside.len() < row.len {
                data[..row.len].fill(0);
                unwritten[..row.len].fill(0);
            }
            if !row.inside.is_empty() {
                let allocation = self.allocation(*at, row.address, row.inside.len())?;
                allocation.read(
                    row.address,
                    &mut data[row.inside.clone()],
                    &mut unwritten[row.inside.clone()],
                );
            }
            for (chunk, offset) in region.chunks(&row) {
                self.blocks[block].shared.write(offset, &data[chunk.clone()], &unwritten[chunk]);
            }
        }
        self.signal(*at, barrier, 0, -(region.shared.len() as i64))
    }

    pub fn complete_store(&mut self, at: At, region: &Region) -> Checked {
        let rank = self.warps[at.warp].block;
        // A release since the store was issued does not cover it.
        if self.blocks[rank].epoch > 0 {
            self.log_region(at, region, Mode::WRITE);
        }
        let shared = &self.blocks[rank].shared;
        let (mut data, mut unwritten) = ([0; MAX_ROW], [0; MAX_ROW]);
        for mut row in region.rows().filter(|row| !row.inside.is_empty()) {
            // A GPU stores whole chunks, even where the tensor's row ends within one.
            row.inside.end = row.inside.end.next_multiple_of(16);
            for (chunk, offset) in region.chunks(&row) {
                shared.read(offset, &mut data[chunk.clone()], &mut unwritten[chunk]);
            }
            if any_unwritten(&unwritten[row.inside.clone()]) {
                let message = format!(
                    "the row at shared offset {} was never written, or depends on something that was not",
                    row.offset
                );
                return Err(at.fault(Fault::Uninitialized, message));
            }
            self.allocation(at, row.address, row.inside.len())?.write(row.address, &data[row.inside]);
        }
        Ok(())
    }
}
