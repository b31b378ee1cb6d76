//! Events and graphs, which free their handles when dropped.

use std::any::Any;
use std::ptr;
use std::time::Duration;

use super::context::{Context, Handle, call};
use super::{ffi, handle};
use crate::Result;
use crate::runtime::backend::{BackendEvent, BackendGraph, RawStream};

pub(super) struct Event {
    context: Context,
    event: Handle<ffi::CUevent>,
}

impl Event {
    pub fn record(context: Context, stream: RawStream, timed: bool) -> Result<Self> {
        context.enter_relaxed(|| {
            let mut raw = ptr::null_mut();
            call!(cuEventCreate(&mut raw, if timed { 0 } else { ffi::EVENT_DISABLE_TIMING }))?;
            let event = Self { context, event: Handle(raw) };
            // SAFETY: the event and the stream are live, and of this context.
            unsafe { call!(cuEventRecord(raw, handle(stream))) }?;
            Ok(event)
        })
    }
}

impl BackendEvent for Event {
    fn hold_back(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        self.context.enter(|| unsafe { call!(cuStreamWaitEvent(handle(stream), self.event.0, 0)) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.context.enter_relaxed(|| unsafe { call!(cuEventSynchronize(self.event.0)) })
    }

    fn is_reached(&self) -> bool {
        // SAFETY: the event is live.
        let query = || Ok(unsafe { ffi::cuEventQuery(self.event.0) });
        matches!(self.context.enter_relaxed(query), Ok(ffi::SUCCESS))
    }

    fn elapsed_since(&self, start: &dyn BackendEvent) -> Result<Duration> {
        let start: &Self = (start as &dyn Any).downcast_ref().expect("both events are of one backend");
        let mut millis = 0.0;
        // SAFETY: both events are live.
        self.context.enter_relaxed(|| unsafe {
            call!(cuEventElapsedTime(&mut millis, start.event.0, self.event.0))
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is not used again. The driver keeps it for any waits that are still queued.
        let _ = self.context.enter_relaxed(|| unsafe { call!(cuEventDestroy_v2(self.event.0)) });
    }
}

pub(super) struct Graph {
    context: Context,
    executable: Handle<ffi::CUgraphExec>,
}

impl Graph {
    pub fn end_capture(context: Context, stream: RawStream) -> Result<Self> {
        context.enter_relaxed(|| {
            let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the stream is live. The graph is this function's own, and an executable does not need it.
            unsafe {
                call!(cuStreamEndCapture(handle(stream), &mut graph))?;
                let instantiated = call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                ffi::cuGraphDestroy(graph);
                instantiated?;
            }
            Ok(Self { context, executable: Handle(executable) })
        })
    }
}

impl BackendGraph for Graph {
    unsafe fn replay(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: the graph and the stream are live, and the caller answers for the graph's memory.
        self.context.enter(|| unsafe { call!(cuGraphLaunch(self.executable.0, handle(stream))) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is not used again. The driver keeps it until replays in flight are done.
        let _ = self.context.enter_relaxed(|| unsafe { call!(cuGraphExecDestroy(self.executable.0)) });
    }
}
