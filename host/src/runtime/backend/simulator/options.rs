//! What to simulate.

use std::time::Duration;

use ferrofuse_sim::{Completion, Options, ProgressCallback};

/// The kind of GPU that a simulated device behaves as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SimulatedCard {
    /// An H100 or H200: compute capability 9.0, with 227 KiB of shared memory for a thread block.
    #[default]
    Sm90,
    /// An A100: compute capability 8.0, with 163 KiB.
    Sm80,
    /// An RTX 30-series GPU: compute capability 8.6, with 99 KiB.
    Sm86,
    /// A B200: compute capability 10.0, with 227 KiB and tensor memory.
    Sm100,
    /// An RTX 50-series GPU: compute capability 12.0, with 99 KiB.
    Sm120,
}

/// The options of [`Device::simulator`](crate::Device::simulator). The default is a Hopper with 4 SMs, so that
/// small problems exercise persistent loops and splits, and with every check on.
///
/// ```
/// use ferrofuse::{Arch, Device, SimulatedCard, SimulatorOptions};
///
/// let device = Device::simulator(SimulatorOptions::new().card(SimulatedCard::Sm86).sm_count(2).seed(7));
/// assert_eq!((device.arch(), device.sm_count()), (Arch::Sm80, 2));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SimulatorOptions(pub(super) Options);

impl SimulatorOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the compute capability and the limit on shared memory.
    pub fn card(mut self, card: SimulatedCard) -> Self {
        let (compute_capability, shared_kib) = match card {
            SimulatedCard::Sm90 => ((9, 0), 227),
            SimulatedCard::Sm80 => ((8, 0), 163),
            SimulatedCard::Sm86 => ((8, 6), 99),
            SimulatedCard::Sm100 => ((10, 0), 227),
            SimulatedCard::Sm120 => ((12, 0), 99),
        };
        self.0.compute_capability = compute_capability;
        self.0.shared_memory_limit = shared_kib * 1024;
        self
    }

    /// Sets the number of SMs, which is kept within 1 to 1,024.
    pub fn sm_count(mut self, count: usize) -> Self {
        self.0.sm_count = count.clamp(1, 1024) as u32;
        self
    }

    /// Sets the most CTAs that a cluster can have, which is kept within 1 to 8. A MIG slice may allow fewer than a
    /// whole GPU's 8. Operations plan within this limit, and a launch beyond it is refused.
    pub fn largest_cluster(mut self, ctas: usize) -> Self {
        self.0.largest_cluster = ctas.clamp(1, 8) as u32;
        self
    }

    /// Sets the bytes of device memory. The host only pays for those that are written.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.0.memory_bytes = bytes as u64;
        self
    }

    /// Completes asynchronous work at random times, which the seed reproduces, instead of as late as is allowed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.completion = Completion::Random(seed);
        self
    }

    /// Whether to look for races and missing fences. Runs are faster without.
    pub fn checks(mut self, checks: bool) -> Self {
        self.0.checks = checks;
        self
    }

    /// Whether to print each launch's shared-memory bank conflicts, by source line, on standard error.
    pub fn bank_conflicts(mut self, report: bool) -> Self {
        self.0.bank_conflicts = report;
        self
    }

    /// Calls `callback`, from any thread, some ten times a second during a launch and once at its end.
    pub fn progress(mut self, callback: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.0.progress = Some(ProgressCallback::new(move |progress| {
            let ferrofuse_sim::Progress { kernel, blocks_done, blocks, tensor_flops, elapsed, .. } = progress;
            callback(Progress { kernel, blocks_done, blocks, tensor_flops, elapsed });
        }));
        self
    }
}

/// How far a simulated launch has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The kernel's name.
    pub kernel: &'a str,
    /// Thread blocks that have finished.
    pub blocks_done: u64,
    /// Thread blocks in the grid.
    pub blocks: u64,
    /// Tensor-core operations so far, two for each multiply-add. For a persistent kernel, whose CTAs all
    /// finish at the end, this gives the better estimate.
    pub tensor_flops: u64,
    /// The time since the launch began.
    pub elapsed: Duration,
}
