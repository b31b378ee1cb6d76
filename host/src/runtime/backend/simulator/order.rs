//! Streams and events on the simulator. Work runs as it is queued, and the chip reports what they leave unordered.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofuse_sim::Chip;

use crate::Result;
use crate::runtime::backend::{BackendEvent, RawStream};

/// The chip's number for a stream. CUDA's default streams wait for each other, so they count as one.
pub(super) fn number(stream: RawStream) -> usize {
    if stream.0 <= RawStream::PER_THREAD.0 { 0 } else { stream.0 }
}

/// The host waits for all that is queued on `stream`.
pub(super) fn synchronize(chip: &Chip, stream: RawStream) {
    chip.synchronize(&chip.record(number(stream)));
}

/// Keeps the next launch on `stream` from overlapping the last.
pub(super) fn end_overlap(chip: &Chip, stream: RawStream) {
    chip.wait(number(stream), &chip.record(number(stream)));
}

pub(super) struct Event {
    pub chip: Arc<Chip>,
    pub point: ferrofuse_sim::Event,
    pub time: Instant,
}

impl BackendEvent for Event {
    fn hold_back(&self, stream: RawStream) -> Result<()> {
        self.chip.wait(number(stream), &self.point);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.chip.synchronize(&self.point);
        Ok(())
    }

    /// The answer is always yes, which tells the host as much as waiting does.
    fn is_reached(&self) -> bool {
        self.chip.synchronize(&self.point);
        true
    }

    fn elapsed_since(&self, start: &dyn BackendEvent) -> Result<Duration> {
        let start: &Self = (start as &dyn Any).downcast_ref().expect("both events are of one backend");
        Ok(self.time.saturating_duration_since(start.time))
    }
}
