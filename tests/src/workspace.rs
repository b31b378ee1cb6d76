//! Workspaces of exactly the planned size, full of garbage, between guards.

use anyhow::Result;
use ferrofuse::{Buffer, Stream, ViewMut};

use crate::tensor::GUARD_BYTES;
use crate::{Outcome, Random, every, is_poison, poison};

pub(crate) struct Workspace {
    buffer: Buffer<u8>,
    start: usize,
    end: usize,
}

impl Workspace {
    /// By `seed`, it holds NaN; or random bytes and then large numbers, at an odd address; or was never
    /// written, so that the simulator reports any read of what a kernel did not put there.
    pub fn new(stream: &Stream, bytes: usize, seed: u64) -> Result<Self> {
        let start = GUARD_BYTES + usize::from(seed % 3 == 1);
        let end = start + bytes;
        let mut buffer = Buffer::uninit(stream.device(), &[end + GUARD_BYTES])?;
        buffer.view_mut().slice(0, ..start)?.fill(stream, poison())?;
        buffer.view_mut().slice(0, end..)?.fill(stream, poison())?;
        let mut inside = buffer.view_mut().slice(0, start..end)?;
        match seed % 3 {
            1 => {
                let head = Random::new(seed).bytes(bytes.min(1 << 16));
                inside.fill(stream, 0x7E)?;
                inside.slice(0, ..head.len())?.copy_from_slice(stream, &head)?;
            }
            2 if stream.device().is_simulator() => {}
            _ => inside.fill(stream, poison())?,
        }
        Ok(Self { buffer, start, end })
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, u8>> {
        Ok(self.buffer.view_mut().slice(0, self.start..self.end)?)
    }

    pub fn check_guards(&self, stream: &Stream) -> Outcome {
        for (side, range) in [("before", 0..self.start), ("after", self.end..self.buffer.len())] {
            let guard = self.buffer.view().slice(0, range)?.to_vec(stream)?;
            let failing_are = format!("guard bytes {side} the workspace were overwritten");
            every(guard.len(), &failing_are, |index| is_poison(&guard[index]))?;
        }
        Ok(())
    }
}
