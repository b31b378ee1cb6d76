//! `cp.async`: each thread's own asynchronous copy from global to shared memory.

use super::bytes::{Bytes, Payload};
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::queue::Effect;
use super::shadow::Kind;
use crate::Fault;
use crate::lanes::{Lanes, lanes, mask_of, vectorized};
use crate::program::{AsyncCopy, Queue, Space};
use crate::races::Mode;

/// Bytes on their way to shared memory.
pub struct Copied {
    payload: Payload,
    offsets: Lanes,
    size: usize,
}

impl Copied {
    pub fn land(&self, at: At, shared: &mut Bytes) {
        shared.scatter(at.mask, &self.offsets, self.size, &self.payload);
    }
}

impl Cluster<'_> {
    pub fn async_copy(&mut self, at: At, copy: &AsyncCopy) -> Checked {
        let (registers, size) = (&self.warps[at.warp].registers, copy.size);
        let lengths = *registers.control(at, copy.source_bytes, "the source size")?;
        let (some, all) = vectorized(
            #[inline(always)]
            || (mask_of(|lane| lengths[lane] > 0), mask_of(|lane| lengths[lane] == size as u32)),
        );
        let reading = at.mask & !registers.test(at, copy.ignore_source)? & some;
        let to = self.addresses(at, copy.to)?;
        let blank = || Box::new(Copied { payload: Payload::ZERO, offsets: [0; 32], size });
        let (mut copied, whole) = (self.landed_copies.pop().unwrap_or_else(blank), reading & all);
        if whole != at.mask {
            copied.payload = Payload::ZERO;
        }
        let from = self.addresses(At { mask: reading, ..at }, copy.from)?;
        self.gather(At { mask: whole, ..at }, Space::Global, &from, size, &mut copied.payload)?;
        for lane in lanes(reading & !whole) {
            let (at, length, Payload { data, unwritten }) =
                (at.lane(lane), lengths[lane] as usize, &mut copied.payload);
            if length > size {
                return Err(
                    at.fault(Fault::InvalidOperand, format!("the source size {length} is above {size}"))
                );
            }
            at.aligned("the address", from[lane], size)?;
            let part = lane * size..lane * size + length;
            self.read(at, Space::Global, from[lane], &mut data[part.clone()], &mut unwritten[part])?;
        }

        self.log_access(at, Mode::READ, size);

        let access = self.issue(at, Queue::Copy, Kind::Write);
        self.count_passes(at, Space::Shared, &to, size);
        (copied.offsets, copied.size) = (self.touch_lanes(at, &to, size, access, None)?, size);
        self.enqueue(at, Queue::Copy, Effect::Copy(copied))
    }
}
