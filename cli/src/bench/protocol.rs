//! The JSON lines between a driver (`bench` itself, or the peers script) and `bench --serve`.
//!
//! The server first prints its list of cases, then answers each request with one line. Timing in a process of
//! its own lets the driver go on after a kernel that faults or hangs.
//!
//! The peers script also drives older builds, so fields and replies may be added here, but not changed.

use serde::{Deserialize, Serialize};

/// One case, as one variant runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entrant {
    pub case: usize,
    pub variant: usize,
    /// Whether the case's baseline is meant, rather than its own problem.
    pub baseline: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Fill the driver's cache with the kernels that the cases need.
    Precompile,
    Burst(Entrant),
}

/// The GPU memory of a whole model, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Memory {
    /// By how much the GPU's free memory fell.
    pub in_use: usize,
    /// The weights, the cache and the activations together.
    pub needed: usize,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Ready {
        device: String,
    },
    Timed {
        kernel: String,
        micros: Vec<f64>,
        memory: Option<Memory>,
    },
    /// The case is too large for this GPU, which is not a failure.
    Skipped {
        message: String,
    },
    /// After a fatal failure the server ends.
    Failed {
        message: String,
        fatal: bool,
    },
}
