//! Work that is queued on streams, and the events that order it. A stream is any number.

use std::sync::Arc;

use crate::races::{Actor, Footprint, Mode, Order, Work};
use crate::{Chip, Error, Event, Launch, Module, Outcome, lock};

impl Chip {
    /// As [`launch`](Self::launch), but queued on [`Launch::stream`].
    ///
    /// ```
    /// use ferrofuse_sim::{Chip, Launch, Module, Options};
    ///
    /// let module = Module::parse(
    ///     ".target sm_80
    ///     .entry set(.param .u64 out) {
    ///         .reg .b64 address;
    ///         ld.param.u64 address, [out];
    ///         st.global.u8 [address], 7;
    ///     }",
    /// )?;
    /// let chip = Chip::new(Options::default());
    /// let (out, mut byte) = (chip.allocate(1)?, [0]);
    /// chip.enqueue(&module, &Launch::new([1; 3], [1; 3], &out.to_le_bytes()))?;
    ///
    /// // The launch is on stream 0, so stream 1 must wait for it.
    /// assert!(chip.enqueue_read(1, out, &mut byte).is_err());
    /// chip.wait(1, &chip.record(0));
    /// chip.enqueue_read(1, out, &mut byte)?;
    /// assert_eq!(byte, [7]);
    /// # Ok::<(), ferrofuse_sim::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`launch`](Self::launch). A race with unfinished work of another stream is an [`Error::Fault`] too.
    pub fn enqueue(&self, module: &Module, launch: &Launch<'_>) -> Result<Outcome, Error> {
        self.run(module, launch, false)
    }

    /// As [`write`](Self::write), but queued on `stream`.
    ///
    /// # Errors
    /// As for [`write`](Self::write). A race with unfinished work of another stream is an [`Error::Fault`] if that
    /// is a launch, and else an [`Error::Race`].
    pub fn enqueue_write(&self, stream: usize, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let len = bytes.len() as u64;
        self.with_range(address, len, |memory| memory.write(address, bytes))?;
        self.add_transfer(stream, "a copy", Footprint::of_range(Mode::WRITE, address, len))
    }

    /// As [`read`](Self::read), but queued on `stream`.
    ///
    /// # Errors
    /// As for [`enqueue_write`](Self::enqueue_write).
    pub fn enqueue_read(&self, stream: usize, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let len = bytes.len() as u64;
        self.with_range(address, len, |memory| memory.read(address, bytes, &mut []))?;
        self.add_transfer(stream, "a copy", Footprint::of_range(Mode::READ, address, len))
    }

    /// As [`fill`](Self::fill), but queued on `stream`.
    ///
    /// # Errors
    /// As for [`enqueue_write`](Self::enqueue_write).
    pub fn enqueue_fill(&self, stream: usize, address: u64, len: u64, byte: u8) -> Result<(), Error> {
        self.with_range(address, len, |memory| memory.fill(address, len, byte))?;
        self.add_transfer(stream, "a fill", Footprint::of_range(Mode::WRITE, address, len))
    }

    /// Marks the work that is queued on `stream` so far.
    pub fn record(&self, stream: usize) -> Event {
        lock(&self.streams).record(stream)
    }

    /// Orders the later work of `stream` after `event`, which is of this chip. No launch overlaps across it.
    pub fn wait(&self, stream: usize, event: &Event) {
        lock(&self.streams).wait(stream, event);
    }

    /// Orders all later work after `event`, which is of this chip, as when the host waits for it.
    pub fn synchronize(&self, event: &Event) {
        lock(&self.streams).synchronize(event);
    }

    /// As [`free`](Self::free), for memory that no unfinished work may use.
    ///
    /// # Errors
    /// As for [`free`](Self::free), or a race as for [`enqueue_write`](Self::enqueue_write). The memory is freed
    /// all the same.
    pub fn free_unused(&self, address: u64) -> Result<(), Error> {
        let len = Arc::make_mut(&mut lock(&self.memory)).free(address)?;
        let work =
            Work { actor: Actor::Host("a free"), footprint: Footprint::of_range(Mode::WRITE, address, len) };
        let reason = |stream| format!("the host has not waited for stream {stream}");
        lock(&self.streams).check_pending(&work, &Event::default(), reason)
    }

    fn add_transfer(&self, stream: usize, call: &'static str, footprint: Footprint) -> Result<(), Error> {
        if !self.options().checks {
            return Ok(());
        }
        lock(&self.streams)
            .add(Work { actor: Actor::Host(call), footprint }, Order { stream, ..Order::default() })
    }
}
