//! Events: points in a stream's work.

use std::time::Duration;
use std::{fmt, iter};

use crate::runtime::backend::BackendEvent;
use crate::{ArgumentKind, Device, Result, Stream};

/// A point in a stream's work, for waiting and for timing.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let start = stream.record()?;
/// let _zeros = Buffer::<f32>::zeros(&stream, &[1024])?;
/// println!("filled in {:?}", stream.record()?.elapsed_since(&start)?);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub struct Event {
    device: Device,
    event: Box<dyn BackendEvent>,
}

impl Stream {
    /// Marks the work queued so far.
    pub fn record(&self) -> Result<Event> {
        self.refuse_in_capture("record an event")?;
        let event = self.enqueue(iter::empty(), |launcher| launcher.backend.record(launcher.stream, true))?;
        Ok(Event { device: self.device().clone(), event })
    }

    /// Holds this stream's later work back until `event`, of the same device, is reached. The host does not
    /// wait. Only memory behind raw views needs this: buffers order themselves.
    pub fn wait(&self, event: &Event) -> Result<()> {
        event.check_device("event", self.device())?;
        self.refuse_in_capture("wait for an event")?;
        self.enqueue(iter::empty(), |launcher| event.event.hold_back(launcher.stream))
    }
}

impl Event {
    /// Blocks until the work before this event is done.
    pub fn synchronize(&self) -> Result<()> {
        self.event.synchronize()
    }

    /// Waits for both events, and gives the device's time from `start` to this one: zero if `start` is later.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        start.check_device("start", &self.device)?;
        start.synchronize()?;
        self.synchronize()?;
        self.event.elapsed_since(&*start.event)
    }

    fn check_device(&self, argument: &'static str, device: &Device) -> Result<()> {
        if device.is(&self.device.backend) {
            return Ok(());
        }
        Err(ArgumentKind::Device.error(
            argument,
            "is an event of another device",
            "both must be on one device",
        ))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device).finish_non_exhaustive()
    }
}
