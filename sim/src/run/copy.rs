//! `cp.async`: each thread's own asynchronous copy from global to shared memory.

use super::access::Bytes;
use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::load_store::Payload;
use super::queue::Effect;
use super::shadow::Kind;
use crate::Fault;
use crate::lanes::{lanes, mask_of};
use crate::program::{AsyncCopy, Queue, Space};
use crate::races::Mode;

/// Bytes on their way to shared memory.
pub struct Copied {
    payload: Payload,
    offsets: [u32; 32],
    size: usize,
}

impl Copied {
    pub fn land(&self, at: At, shared: &mut Bytes) {
        for lane in lanes(at.mask) {
            let part = lane * self.size..(lane + 1) * self.size;
            shared.write(
                self.offsets[lane] as usize,
                &self.payload.data[part.clone()],
                &self.payload.unwritten[part],
            );
        }
    }
}

impl Cluster<'_> {
    pub fn async_copy(&mut self, at: At, copy: &AsyncCopy) -> Checked {
        let (registers, size) = (&self.warps[at.warp].registers, copy.size);
        let lengths = *registers.control(at, copy.source_bytes, "the source size")?;
        let reading = at.mask & !registers.test(at, copy.ignore_source)? & mask_of(|lane| lengths[lane] > 0);
        let (to, from) =
            (self.addresses(at, copy.to)?, self.addresses(At { mask: reading, ..at }, copy.from)?);
        let mut copied = Box::new(Copied { payload: Payload::new(), offsets: [0; 32], size });

        let whole = reading & mask_of(|lane| lengths[lane] as usize == size);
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
        self.for_shared(at, &to, size, (access, None), |_, offset, part| {
            copied.offsets[part.start / size] = offset as u32
        })?;
        self.enqueue(at, Queue::Copy, Effect::Copy(copied))
    }
}
