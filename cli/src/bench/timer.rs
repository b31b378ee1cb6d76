//! The method: bursts of graph replays between device events, each after a flush of L2.

use std::time::{Duration, Instant};

use ferrofuse::{Buffer, Event, Graph, Stream};
use serde::Serialize;

use super::problem::Problem;
use crate::failure::Result;

/// The peers script reads this from the server, and follows it.
#[derive(Clone, Copy, Serialize)]
pub struct Method {
    /// Bursts for each entrant. Entrants alternate, in an order that reverses each round.
    pub rounds: usize,
    /// The idle time before a burst, in which a GPU that was slowed by heat or power recovers.
    rest_ms: u64,
    /// The time for which the work is then replayed back to back, so that the GPU settles at its power limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    load_ms: Option<u64>,
    /// What a flush reads. Writing would leave dirty lines, whose eviction the timed kernel would pay for.
    flush_bytes: usize,
    /// Flushes that open a burst. They let the host get ahead, so that the GPU never waits for a launch.
    lead_in: usize,
    /// The first launches of a burst, whose times are dropped.
    warm_ups: usize,
}

impl Method {
    pub fn new(steady: bool) -> Self {
        let load_ms = steady.then_some(1000);
        Self { rounds: 2, rest_ms: 20, load_ms, flush_bytes: 256 << 20, lead_in: 4, warm_ups: 2 }
    }
}

/// The timed launches in a burst. It follows from the problem alone, so that every entrant gets as many.
pub fn launches(problem: &Problem) -> usize {
    // About 8 ms of a Hopper GPU's time, flushes included.
    let micros = (problem.flops() / 700e6).max(problem.bytes() / 3e6) + 80.0;
    ((8000.0 / micros) as usize).clamp(5, 25)
}

/// Runs `work` once, which loads its kernels, and then captures it.
pub fn capture(stream: &Stream, mut work: impl FnMut() -> Result<()>) -> Result<Graph> {
    work()?;
    stream.synchronize()?;
    // SAFETY: only one thread of the benchmark uses streams.
    unsafe { stream.capture(work) }
}

pub struct Timer {
    method: Method,
    flush: Graph,
}

impl Timer {
    pub fn new(stream: &Stream, method: Method) -> Result<Self> {
        let ballast = Buffer::<f32>::zeros(stream, &[method.flush_bytes / size_of::<f32>()])?;
        let read = || Ok(ferrofuse::testing::read_through(stream, ballast.view())?);
        Ok(Self { method, flush: capture(stream, read)? })
    }

    /// The microseconds of each of `launches` replays of `work`.
    pub fn burst(&self, stream: &Stream, work: &Graph, launches: usize) -> Result<Vec<f64>> {
        // SAFETY: only one thread of the benchmark uses buffers, and it makes no raw views.
        let replay = |graph: &Graph| unsafe { graph.replay(stream) };
        stream.synchronize()?;
        std::thread::sleep(Duration::from_millis(self.method.rest_ms));
        let load_ends = Instant::now() + Duration::from_millis(self.method.load_ms.unwrap_or(0));
        while Instant::now() < load_ends {
            (0..launches).try_for_each(|_| replay(work))?;
            stream.synchronize()?;
        }
        (0..self.method.lead_in).try_for_each(|_| replay(&self.flush))?;
        let timed = |_| {
            replay(&self.flush)?;
            let start = stream.record()?;
            replay(work)?;
            Ok((start, stream.record()?))
        };
        let events =
            (0..self.method.warm_ups + launches).map(timed).collect::<Result<Vec<(Event, Event)>>>()?;
        stream.synchronize()?;
        let micros = |(start, end): &(Event, Event)| Ok(end.elapsed_since(start)?.as_nanos() as f64 / 1e3);
        events[self.method.warm_ups..].iter().map(micros).collect()
    }
}
