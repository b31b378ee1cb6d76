//! Ordering between streams, paid for only when memory moves from one stream to another.
//!
//! Nothing is recorded after a launch. Memory remembers the timelines that used it, and a newcomer waits for all
//! that those have queued by then. That may be more than it needs, and it costs work on one stream nothing.

use std::sync::{Arc, Mutex};

use crate::runtime::backend::{BackendEvent, RawStream, Recorder};
use crate::{Error, Result, lock, try_lock};

/// The work queued on one stream. It outlives the stream for as long as memory remembers it.
pub(crate) struct Timeline {
    backend: Arc<dyn Recorder>,
    stream: RawStream,
    state: Mutex<State>,
}

enum State {
    Open,
    /// The stream is being captured or is gone, so no event can be recorded on it. This one stands for its
    /// work, unless there is none to wait for, or it went into another library's graph.
    Sealed(Option<Box<dyn BackendEvent>>),
}

impl Timeline {
    pub fn new(backend: Arc<dyn Recorder>, stream: RawStream) -> Arc<Self> {
        Arc::new(Self { backend, stream, state: Mutex::new(State::Open) })
    }

    /// A timeline that stands for what this one has queued so far, and for nothing later.
    pub fn snapshot(&self) -> Arc<Self> {
        let snapshot = Self::new(self.backend.clone(), self.stream);
        snapshot.seal();
        snapshot
    }

    /// Stops using the stream, until `reopen`.
    pub fn seal(&self) {
        let mut state = lock(&self.state);
        let end = self.mark();
        if end.as_ref().is_err_and(|error| !matches!(error, Error::Capture { .. })) {
            // With no event, as when memory has run out, the work must end now. If this fails too, the context
            // has failed, and runs nothing more.
            let _ = self.backend.synchronize(self.stream);
        }
        *state = State::Sealed(end.ok());
    }

    /// Stops using the stream for good. This records nothing if no memory remembers the timeline.
    pub fn close(self: &Arc<Self>) {
        if Arc::strong_count(self) > 1 {
            self.seal();
        }
    }

    pub fn reopen(&self) {
        *lock(&self.state) = State::Open;
    }

    fn mark(&self) -> Result<Box<dyn BackendEvent>> {
        if self.backend.is_capturing(self.stream)? {
            return Err(Error::Capture { action: "use a buffer that a stream being captured has work on" });
        }
        self.backend.record(self.stream, false)
    }

    /// Calls `wait` with an event that follows all work queued so far.
    fn with_end(&self, wait: impl FnOnce(&dyn BackendEvent) -> Result<()>) -> Result<()> {
        match &*lock(&self.state) {
            State::Open => wait(&*self.mark()?),
            State::Sealed(end) => end.as_deref().map_or(Ok(()), wait),
        }
    }

    /// Orders this timeline's later work after all that `earlier` has queued. Says whether that took a wait.
    fn follow(self: &Arc<Self>, earlier: &Arc<Self>) -> Result<bool> {
        if Arc::ptr_eq(self, earlier) {
            return Ok(false);
        }
        // A graph cannot depend on work outside it, so under another library's capture the host waits instead.
        let capturing = self.backend.is_capturing(self.stream)?;
        earlier.with_end(|end| if capturing { end.synchronize() } else { end.hold_back(self.stream) })?;
        Ok(true)
    }

    /// Whether all its work is known to be done, so that memory can forget it. It never waits.
    fn is_over(&self) -> bool {
        matches!(try_lock(&self.state).as_deref(), Some(State::Sealed(end)) if end.as_ref().is_none_or(|end| end.is_reached()))
    }
}

/// What queued work does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Reading, or the atomic updates of a status word: any number of streams may do so at once.
    Shared,
    Exclusive,
}

/// The timelines that may have unfinished work on one allocation.
///
/// A use is noted before its work is queued. The borrow of the buffer spans both, so no conflicting use can
/// come between them. In a buffer that was split, another thread's use of the other half can, and then follows
/// this timeline too early. So there each use is admitted a second time, once its work is queued. On the
/// per-thread stream, which only its own thread can mark, both admissions are also ended at once.
#[derive(Default)]
pub(crate) struct Users {
    writer: Option<Arc<Timeline>>,
    /// Each of these follows `writer`.
    readers: Vec<Arc<Timeline>>,
}

impl Users {
    /// Orders `timeline` after all conflicting uses, and notes its own. Says whether it had to wait for any.
    pub fn admit(&mut self, timeline: &Arc<Timeline>, access: Access) -> Result<bool> {
        let is_this = |other: &Arc<Timeline>| Arc::ptr_eq(other, timeline);
        let is_writer = self.writer.as_ref().is_some_and(is_this);
        let follow = |waited: bool, earlier| timeline.follow(earlier).map(|waits| waited || waits);
        match access {
            Access::Shared if is_writer || self.readers.iter().any(is_this) => Ok(false),
            Access::Shared => {
                let waited = self.writer.iter().try_fold(false, follow)?;
                self.readers.retain(|reader| !reader.is_over());
                self.readers.push(timeline.clone());
                Ok(waited)
            }
            Access::Exclusive if is_writer && self.readers.is_empty() => Ok(false),
            Access::Exclusive => {
                let waited = self.all().try_fold(false, follow)?;
                self.writer = Some(timeline.clone());
                self.readers.clear();
                Ok(waited)
            }
        }
    }

    /// Ends the use that `timeline` was admitted to at what it has queued so far, so that whoever waits for this
    /// memory waits for nothing later.
    pub fn end_use(&mut self, timeline: &Arc<Timeline>, access: Access) {
        match access {
            Access::Shared => {
                self.readers.retain(|reader| !Arc::ptr_eq(reader, timeline));
                self.readers.push(timeline.snapshot());
            }
            Access::Exclusive => self.writer = Some(timeline.snapshot()),
        }
    }

    /// Whether every use is known to have finished.
    pub fn are_over(&self) -> bool {
        self.all().all(|user| user.is_over())
    }

    /// Blocks until the last write has finished.
    pub fn wait_for_writer(&self) -> Result<()> {
        self.writer.iter().try_for_each(|writer| writer.with_end(|end| end.synchronize()))
    }

    /// Blocks until every use has finished.
    pub fn wait(&self) -> Result<()> {
        self.all().try_for_each(|user| user.with_end(|end| end.synchronize()))
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Timeline>> {
        self.writer.iter().chain(&self.readers)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Access::{Exclusive, Shared};
    use super::*;

    /// Notes each record and wait. Stream 8 can get no events, and 9 is under another library's capture.
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<String>>>);

    struct Mark(Log, usize);

    impl Log {
        fn note(&self, line: String) -> Result<()> {
            lock(&self.0).push(line);
            Ok(())
        }

        fn take(&self) -> String {
            std::mem::take(&mut *lock(&self.0)).join(", ")
        }

        fn timelines<const N: usize>(&self, streams: [usize; N]) -> [Arc<Timeline>; N] {
            streams.map(|stream| Timeline::new(Arc::new(self.clone()), RawStream(stream)))
        }

        /// What admitting `timeline` costs.
        fn admit(&self, users: &mut Users, timeline: &Arc<Timeline>, access: Access) -> String {
            users.admit(timeline, access).unwrap();
            self.take()
        }
    }

    impl Recorder for Log {
        fn record(&self, stream: RawStream, _: bool) -> Result<Box<dyn BackendEvent>> {
            if stream.0 == 8 {
                return Err(Error::OutOfMemory { bytes: None });
            }
            self.note(format!("mark {}", stream.0))?;
            Ok(Box::new(Mark(self.clone(), stream.0)))
        }

        fn is_capturing(&self, stream: RawStream) -> Result<bool> {
            Ok(stream.0 == 9)
        }

        fn synchronize(&self, stream: RawStream) -> Result<()> {
            self.note(format!("host after all of {}", stream.0))
        }
    }

    impl BackendEvent for Mark {
        fn hold_back(&self, stream: RawStream) -> Result<()> {
            self.0.note(format!("{} after {}", stream.0, self.1))
        }

        fn synchronize(&self) -> Result<()> {
            self.0.note(format!("host after {}", self.1))
        }

        fn is_reached(&self) -> bool {
            true
        }

        fn elapsed_since(&self, _: &dyn BackendEvent) -> Result<Duration> {
            Ok(Duration::ZERO)
        }
    }

    #[test]
    fn only_conflicts_between_streams_cost_anything() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [one, two, three] = &log.timelines([1, 2, 3]);
        for access in [Exclusive, Shared, Exclusive, Exclusive] {
            assert_eq!(log.admit(users, one, access), "");
        }
        assert_eq!(log.admit(users, two, Shared), "mark 1, 2 after 1");
        assert_eq!(log.admit(users, three, Shared), "mark 1, 3 after 1");
        assert_eq!(log.admit(users, two, Shared), "");
        assert_eq!(log.admit(users, one, Exclusive), "mark 2, 1 after 2, mark 3, 1 after 3");
        assert_eq!(log.admit(users, two, Shared), "mark 1, 2 after 1");
        users.wait().unwrap();
        assert_eq!(log.take(), "mark 1, host after 1, mark 2, host after 2");
    }

    #[test]
    fn admitting_says_whether_the_stream_had_to_wait() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [one, two] = &log.timelines([1, 2]);
        let uses = [(one, Exclusive), (one, Shared), (two, Shared), (two, Shared), (one, Exclusive)];
        assert_eq!(
            uses.map(|(timeline, access)| users.admit(timeline, access).unwrap()),
            [false, false, true, false, true]
        );
    }

    #[test]
    fn a_use_that_has_ended_is_not_marked_again() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [one, two] = &log.timelines([1, 2]);
        for (timeline, access) in [(one, Exclusive), (two, Shared)] {
            users.admit(timeline, access).unwrap();
            assert!(!users.are_over());
            users.end_use(timeline, access);
        }
        assert_eq!(log.take(), "mark 1, 2 after 1, mark 2");
        users.wait_for_writer().unwrap();
        assert_eq!(log.take(), "host after 1");
        users.wait().unwrap();
        assert_eq!(log.take(), "host after 1, host after 2");
        assert!(users.are_over());
    }

    #[test]
    fn a_closed_stream_is_never_touched_and_is_forgotten_when_done() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [unused, writer, first, second] = &log.timelines([0, 1, 2, 3]);
        unused.close();
        assert_eq!(log.admit(users, writer, Exclusive), "");
        writer.close();
        assert_eq!(log.take(), "mark 1");
        assert_eq!(log.admit(users, first, Shared), "2 after 1");
        first.close();
        assert_eq!(log.admit(users, second, Shared), "mark 2, 3 after 1");
        assert_eq!(users.readers.len(), 1);
    }

    #[test]
    fn a_stream_that_cannot_be_marked_is_waited_for_when_it_closes() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [starved, captured, plain] = &log.timelines([8, 9, 1]);
        for reader in [starved, captured] {
            log.admit(users, reader, Shared);
        }
        starved.close();
        captured.close();
        assert_eq!(log.admit(users, plain, Shared), "host after all of 8");
        assert_eq!(users.readers.len(), 1);
    }

    #[test]
    fn another_librarys_capture_is_kept_apart_from_other_streams() {
        let (log, users) = (Log::default(), &mut Users::default());
        let [plain, capturing] = &log.timelines([1, 9]);
        log.admit(users, plain, Exclusive);
        assert_eq!(log.admit(users, capturing, Exclusive), "mark 1, host after 1");
        assert!(matches!(users.admit(plain, Shared), Err(Error::Capture { .. })));
        assert_eq!(log.take(), "");
    }
}
