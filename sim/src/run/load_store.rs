//! Loads, stores and atomics.

use std::array::from_fn;
use std::ops::Range;

use super::access::Place;
use super::bytes::{Payload, any_unwritten, column, word};
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::registers::Taint;
use super::shadow::Kind;
use crate::Fault;
use crate::lanes::{Lanes, Mask, lanes, mask_of, vectorized};
use crate::program::{Address, Atomic, Pair, Pc, SINK, Space, Transfer, window};
use crate::races::Mode;

/// Calls `transfer` for each run of neighbouring lanes with neighbouring addresses, with the run's part of the
/// payload. A run that fails is tried again lane by lane, to find the lane at fault.
fn for_runs(
    at: At,
    addresses: &[u64; 32],
    size: usize,
    mut transfer: impl FnMut(At, u64, Range<usize>) -> Checked,
) -> Checked {
    if at.mask == 0 {
        return Ok(());
    }
    let (misaligned, follows) = vectorized(
        #[inline(always)]
        || {
            let follows =
                |lane: usize| addresses[lane] == addresses[(lane + 31) % 32].wrapping_add(size as u64);
            (mask_of(|lane| addresses[lane] & (size as u64 - 1) != 0), mask_of(follows))
        },
    );
    lanes(at.mask & misaligned)
        .try_for_each(|lane| at.lane(lane).aligned("the address", addresses[lane], size))?;
    let mut rest = at.mask;
    while rest != 0 {
        let start = rest.trailing_zeros() as usize;
        let followers =
            if is_local(addresses[start]) { 0 } else { ((rest & follows) >> start >> 1).trailing_ones() };
        let end = start + 1 + followers as usize;
        if let Err(finding) = transfer(at.lane(start), addresses[start], start * size..end * size) {
            (start..end).try_for_each(|lane| {
                transfer(at.lane(lane), addresses[lane], lane * size..(lane + 1) * size)
            })?;
            return Err(finding);
        }
        rest &= Mask::MAX.unbounded_shl(end as u32);
    }
    Ok(())
}

/// Local memory differs between lanes at the same address.
fn is_local(address: u64) -> bool {
    address / window::SIZE == window::LOCAL / window::SIZE
}

impl Cluster<'_> {
    /// Reads `size` bytes for each lane.
    pub fn gather(
        &mut self,
        at: At,
        space: Space,
        addresses: &[u64; 32],
        size: usize,
        into: &mut Payload,
    ) -> Checked {
        self.count_passes(at, space, addresses, size);
        if space == Space::Shared {
            let offsets = self.touch_lanes(at, addresses, size, self.access(at, Kind::Read), None)?;
            self.blocks[self.warps[at.warp].block].shared.gather(at.mask, &offsets, size, into);
            return Ok(());
        }
        for_runs(at, addresses, size, |at, address, part| {
            self.read(at, space, address, &mut into.data[part.clone()], &mut into.unwritten[part])
        })
    }

    /// Writes `size` bytes for each lane.
    pub fn scatter(
        &mut self,
        at: At,
        space: Space,
        addresses: &[u64; 32],
        size: usize,
        from: &Payload,
    ) -> Checked {
        self.count_passes(at, space, addresses, size);
        if space == Space::Shared {
            let offsets = self.touch_lanes(at, addresses, size, self.access(at, Kind::Write), None)?;
            self.blocks[self.warps[at.warp].block].shared.scatter(at.mask, &offsets, size, from);
            return Ok(());
        }
        for_runs(at, addresses, size, |at, address, part| {
            self.write(at, space, address, &from.data[part.clone()], &from.unwritten[part])
        })
    }

    /// A kernel starts with dozens of loads of whole words of its parameters, at the same address in every lane. This
    /// does one of those, or else nothing, and says which.
    fn load_parameter(
        &mut self,
        at: At,
        Transfer { address, size, signed, values, .. }: &Transfer,
    ) -> Option<()> {
        let registers = &mut self.warps[at.warp].registers;
        let [low, high] =
            address.base.map(|slot| registers.uniform(at, slot, "the address").ok().map(u64::from));
        let offset =
            (low? | high? << 32).wrapping_add(address.offset).checked_sub(window::PARAMETER)? as usize;
        let total = size * values.len();
        let bytes = self.grid.launch.parameters.get(offset..)?.get(..total)?;
        if *size < 4 || *signed || offset & (total - 1) != 0 {
            return None;
        }
        for (&[low, high], bytes) in values.iter().zip(bytes.chunks(*size)) {
            registers.write(low, at.mask, &[word(bytes, 4); 32]);
            registers.write(high, at.mask, &[if *size == 8 { word(&bytes[4..], 4) } else { 0 }; 32]);
        }
        Some(())
    }

    pub fn load(&mut self, at: At, transfer: &Transfer) -> Checked {
        if transfer.address.space == Space::Private && self.load_parameter(at, transfer).is_some() {
            return Ok(());
        }
        let (addresses, mut payload) = (self.addresses(at, transfer.address)?, Payload::ZERO);
        let (size, total, leader) = (transfer.size, transfer.size * transfer.values.len(), at.first());
        let others = vectorized(
            #[inline(always)]
            || mask_of(|lane| addresses[lane] != addresses[leader]),
        );
        let broadcast = at.mask & others == 0 && !is_local(addresses[leader]);
        let readers = if broadcast { at.lane(leader) } else { at };
        self.gather(readers, transfer.address.space, &addresses, total, &mut payload)?;
        let strong = transfer.ordering.strong;
        if strong {
            self.receive_signals(readers, &addresses);
        }
        self.log_access(at, Mode { writes: false, strong }, total);

        let column = |bytes: &[u8; 512], offset: usize| -> Lanes {
            if broadcast {
                return [word(&bytes[leader * total + offset..], size); 32];
            }
            column(bytes, total, offset, size)
        };
        let tainted = any_unwritten(&payload.unwritten[..32 * total]);
        let taint = |offset: usize| {
            if tainted {
                Taint::of_flags(&column(&payload.unwritten, offset), Some(at.pc))
            } else {
                Taint::default()
            }
        };
        let registers = &mut self.warps[at.warp].registers;
        for (index, &[low, high]) in transfer.values.iter().enumerate() {
            let (offset, mut values) = (index * size, column(&payload.data, index * size));
            if transfer.signed && size < 4 {
                let spare = 32 - 8 * size;
                values = values.map(|value| ((value << spare) as i32 >> spare) as u32);
            }
            registers.write_tainted(low, at.mask, &values, taint(offset));
            if size == 8 {
                registers.write_tainted(high, at.mask, &column(&payload.data, offset + 4), taint(offset + 4));
            } else if high != SINK {
                registers.write(
                    high,
                    at.mask,
                    &values.map(|v| if transfer.signed { (v as i32 >> 31) as u32 } else { 0 }),
                );
            }
        }
        Ok(())
    }

    /// What a store writes, and the load of an unwritten value that it depends on, if there is one.
    fn payload(&mut self, at: At, transfer: &Transfer) -> Checked<(Payload, Option<Pc>)> {
        let mut payload = Payload::ZERO;
        let (part, total) = (transfer.size.min(4), transfer.size * transfer.values.len());
        let slots = transfer.values.iter().flat_map(|pair| &pair[..transfer.size.div_ceil(4)]);
        let mut origin = None;
        for (index, &slot) in slots.enumerate() {
            let (values, taint) = self.warps[at.warp].registers.data(at, slot)?;
            for lane in lanes(at.mask) {
                let (place, bytes) =
                    (&mut payload.data[lane * total + index * part..], values[lane].to_le_bytes());
                match part {
                    4 => place[..4].copy_from_slice(&bytes),
                    2 => place[..2].copy_from_slice(&bytes[..2]),
                    _ => place[0] = bytes[0],
                }
            }
            for lane in lanes(taint.lanes()) {
                let [low, high] = [taint.low(), taint.high()].map(|mask| (mask >> lane & 1) as u8);
                payload.unwritten[lane * total + index * part..][..part]
                    .copy_from_slice(&[low, low, high, high][..part]);
                origin = origin.or(taint.origin);
            }
        }
        Ok((payload, origin))
    }

    pub fn store(&mut self, at: At, transfer: &Transfer) -> Checked {
        let (addresses, (payload, origin)) =
            (self.addresses(at, transfer.address)?, self.payload(at, transfer)?);
        let total = transfer.size * transfer.values.len();
        self.begin_write(at, transfer.ordering, &addresses);
        self.scatter(at, transfer.address.space, &addresses, total, &payload).map_err(
            |finding| match origin {
                Some(origin) if finding.fault == Fault::Uninitialized => {
                    finding.with("which was read by", origin)
                }
                _ => finding,
            },
        )?;
        self.log_write(at, transfer.ordering, total);
        Ok(())
    }

    /// `st.async`. It lands at once, but only the end of its barrier's phase orders it before anything.
    pub fn store_async(&mut self, at: At, transfer: &Transfer, barrier: Address) -> Checked {
        let (addresses, barriers) = (self.addresses(at, transfer.address)?, self.addresses(at, barrier)?);
        let ((payload, _), total) = (self.payload(at, transfer)?, transfer.size * transfer.values.len());
        for lane in lanes(at.mask) {
            let (at, part) = (at.lane(lane), lane * total..(lane + 1) * total);
            let (block, offset) =
                self.locate_shared(at, transfer.address.space, addresses[lane], total, total)?;
            let (index, _) =
                self.counted_write(at, block, offset..offset + total, (barriers[lane], false))?;
            self.blocks[block].shared.write(offset, &payload.data[part.clone()], &payload.unwritten[part]);
            self.release_to(at, index);
            self.signal(at, index, 0, -(total as i64))?;
        }
        Ok(())
    }

    pub fn atomic(&mut self, at: At, atomic: &Atomic) -> Checked {
        let (addresses, size) = (self.addresses(at, atomic.address)?, atomic.size);
        let operand = |[low, high]: Pair| -> Checked<[u64; 32]> {
            let registers = &self.warps[at.warp].registers;
            let (low, high) =
                (registers.control(at, low, "the operand")?, registers.control(at, high, "the operand")?);
            Ok(from_fn(|lane| u64::from(low[lane]) | u64::from(high[lane]) << 32))
        };
        let (first, second, mut old) = (operand(atomic.operands[0])?, operand(atomic.operands[1])?, [0; 32]);
        self.begin_write(at, atomic.ordering, &addresses);
        for lane in lanes(at.mask) {
            let (at, address) = (at.lane(lane), addresses[lane]);
            let change = |old: u64| (atomic.combine)(old, first[lane], second[lane]);
            at.aligned("the address", address, size)?;
            let found = match self.locate(at, atomic.address.space, address, size)? {
                Place::Global(allocation) => {
                    self.log_run(at, address, size);
                    allocation.update(address, size, change)
                }
                Place::Shared(block, offset) => {
                    self.touch(at, block, offset..offset + size, self.access(at, Kind::Atomic), None)?;
                    let (shared, mut bytes, mut unwritten) = (&mut self.blocks[block].shared, [0; 8], [0; 8]);
                    shared.read(offset, &mut bytes[..size], &mut unwritten[..size]);
                    let old = u64::from_le_bytes(bytes);
                    shared.write(offset, &change(old).to_le_bytes()[..size], &[0; 8][..size]);
                    (!any_unwritten(&unwritten)).then_some(old)
                }
                _ => return Err(at.fault(Fault::OutOfBounds, "an atomic needs global or shared memory")),
            };
            old[lane] = found
                .ok_or_else(|| at.fault(Fault::Uninitialized, "it updates memory that nothing wrote"))?;
        }
        // A reduction returns nothing, so its thread learns nothing.
        if atomic.ordering.strong && atomic.result[0] != SINK {
            self.receive_signals(at, &addresses);
        }
        self.log_write(at, atomic.ordering, size);
        let registers = &mut self.warps[at.warp].registers;
        registers.write(atomic.result[0], at.mask, &old.map(|value| value as u32));
        registers.write(atomic.result[1], at.mask, &old.map(|value| (value >> 32) as u32));
        Ok(())
    }
}
