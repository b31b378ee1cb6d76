//! What kind of chip to simulate, and how closely to watch it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The simulated chip and its checks. The default is a Hopper with 4 SMs and every check on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Streaming multiprocessors. Few, so that small problems exercise persistent loops and splits.
    pub sm_count: u32,
    /// The most shared memory that one block may ask for, in bytes.
    pub shared_memory_limit: u32,
    /// Major and minor compute capability. A module built for another chip is refused at launch.
    pub compute_capability: (u32, u32),
    /// The most CTAs in a cluster, on a chip that has clusters. No chip takes more than 8.
    pub largest_cluster: u32,
    /// Bytes of device memory. The host only pays for the pages that are written.
    pub memory_bytes: u64,
    /// When asynchronous copies complete, and in what order warps run.
    pub completion: Completion,
    /// Whether to look for races and missing fences. The other checks are always on.
    pub checks: bool,
    /// Whether to count bank conflicts, for [`Outcome::bank_conflicts`](crate::Outcome::bank_conflicts).
    pub bank_conflicts: bool,
    /// Told how far each launch has come.
    pub progress: Option<ProgressCallback>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sm_count: 4,
            shared_memory_limit: 227 * 1024,
            compute_capability: (9, 0),
            largest_cluster: 8,
            memory_bytes: 80 << 30,
            completion: Completion::Latest,
            checks: true,
            bank_conflicts: false,
            progress: None,
        }
    }
}

/// When asynchronous work completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Completion {
    /// As late as the rules allow: only when something waits for it and nothing else can run.
    #[default]
    Latest,
    /// At random times, with warps interleaved at random. The same seed gives the same run.
    Random(u64),
}

/// How far a launch has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The kernel's name.
    pub kernel: &'a str,
    /// Blocks that have finished.
    pub blocks_done: u64,
    /// Blocks in the grid.
    pub blocks: u64,
    /// Tensor-core operations so far, two for each multiply-add. A persistent kernel finishes no block
    /// until the end, so a caller who knows the problem's size gets a better estimate from this.
    pub tensor_flops: u64,
    /// Time since the launch began.
    pub elapsed: Duration,
}

/// A function that is called, from any thread, some ten times a second during a launch and once at its end.
#[derive(Clone)]
pub struct ProgressCallback(pub(crate) Arc<dyn Fn(Progress<'_>) + Send + Sync>);

impl ProgressCallback {
    /// Wraps `callback`.
    pub fn new(callback: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self(Arc::new(callback))
    }
}

impl fmt::Debug for ProgressCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProgressCallback")
    }
}
