//! The library's error type.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::Faults;

/// The result of every fallible call of this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that is refused has queued nothing, and leaves every handle usable.
///
/// ```
/// use ferrofuse::{ArgumentKind, Device, DualGemm, Error, SimulatorOptions, View, ViewMut, f16};
///
/// let device = Device::simulator(SimulatorOptions::new());
/// let (a, weights) = (View::<f16>::placeholder(&[8, 64])?, View::<f16>::placeholder(&[32, 48])?);
/// let c = ViewMut::<f16>::placeholder(&[8, 32])?;
/// let error = DualGemm::new(a, weights, weights, c).plan(&device).unwrap_err();
/// assert!(matches!(error, Error::Argument { argument: "gate", kind: ArgumentKind::Shape, .. }));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule of the call.
    #[error("`{argument}` {found}, but {rule}")]
    #[non_exhaustive]
    Argument {
        /// The argument's name, as in this documentation.
        argument: &'static str,
        /// Which sort of rule it breaks.
        kind: ArgumentKind,
        /// What was given, such as `has shape [3, 4]`.
        found: String,
        /// What is needed.
        rule: String,
    },
    /// The workspace is smaller than [`Plan::workspace_bytes`](crate::Plan::workspace_bytes).
    #[error("the workspace has {given} bytes, but this call needs {needed}")]
    #[non_exhaustive]
    WorkspaceTooSmall {
        /// The bytes that the call needs.
        needed: usize,
        /// The bytes that it was given.
        given: usize,
    },
    /// A kernel met a bad index, or bad logits, in device memory. See [`Status`](crate::Status).
    #[error("a kernel met {0}")]
    BadIndex(Faults),
    /// The arguments are valid, but no kernel for this device takes them.
    #[error("not supported: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// What rules the problem out.
        reason: String,
    },
    /// The call is not possible while a stream is being captured into a graph.
    #[error("cannot {action} during graph capture")]
    #[non_exhaustive]
    Capture {
        /// What was tried.
        action: &'static str,
    },
    /// A GPU was asked for, and the features `cuda` and `dynamic-loading` are both off.
    #[error("ferrofuse was built without its `cuda` or `dynamic-loading` feature, so it cannot use a GPU")]
    BuiltWithoutCuda,
    /// The `libcuda` in use is the toolkit's link-time stub.
    #[error(
        "the libcuda in use is a stub, not a driver: install the NVIDIA driver, and keep the stub's folder off the library path"
    )]
    StubDriver,
    /// The driver cannot compile this library's PTX.
    #[error(
        "the driver supports CUDA {}.{}, but ferrofuse needs CUDA {}.{} or later", found.0, found.1, needed.0, needed.1
    )]
    #[non_exhaustive]
    DriverTooOld {
        /// The driver's CUDA version: major and minor.
        found: (u32, u32),
        /// The oldest that works.
        needed: (u32, u32),
    },
    /// There is no GPU with this ordinal.
    #[error("there is no CUDA device {ordinal}: the driver sees {count} GPU(s)")]
    #[non_exhaustive]
    NoDevice {
        /// The ordinal that was asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The GPU is older than Ampere.
    #[error(
        "{name} has compute capability {}.{}, but ferrofuse needs 8.0 (Ampere) or later",
        compute_capability.0, compute_capability.1
    )]
    #[non_exhaustive]
    UnsupportedDevice {
        /// The GPU's name.
        name: String,
        /// Its compute capability: major and minor.
        compute_capability: (u32, u32),
    },
    /// Memory ran out.
    #[error("out of memory while {}", match bytes {
        Some(bytes) => format!("allocating {bytes} bytes"),
        None => "the driver was allocating for its own use".into(),
    })]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation that failed, unless it was the driver's own.
        bytes: Option<usize>,
    },
    /// The CUDA driver failed. A kernel's fault shows as this error in a later call.
    #[error("{call} failed with CUDA error {code}: {message}")]
    #[non_exhaustive]
    Driver {
        /// The driver function that failed.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's name and description of the code, and its compiler's log if it has one.
        message: String,
    },
    /// The simulator stopped a kernel.
    #[error("{0}")]
    Simulator(SimulatorReport),
    /// The NVIDIA driver's library could not be loaded. Only the `dynamic-loading` feature gives this.
    #[error("the NVIDIA driver could not be loaded: {reason}")]
    #[non_exhaustive]
    NoDriver {
        /// What the system's loader said.
        reason: String,
    },
}

impl Error {
    /// Whether the caller's arguments or data are at fault, rather than the machine or the library.
    pub fn is_bad_input(&self) -> bool {
        matches!(
            self,
            Self::Argument { .. }
                | Self::WorkspaceTooSmall { .. }
                | Self::BadIndex(_)
                | Self::Unsupported { .. }
        )
    }
}

/// Which sort of rule an [`Error::Argument`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ArgumentKind {
    /// A rank or a size.
    Shape,
    /// An element type.
    Type,
    /// A stride or an alignment.
    Layout,
    /// An output shares memory with itself or with another argument.
    Overlap,
    /// An option's value, or a combination of options.
    Value,
    /// The argument's memory is not on the stream's device.
    Device,
}

impl ArgumentKind {
    /// The error that reads "`argument` `found`, but `rule`".
    #[cold]
    pub(crate) fn error(self, argument: &'static str, found: impl Display, rule: impl Display) -> Error {
        Error::Argument { argument, kind: self, found: found.to_string(), rule: rule.to_string() }
    }
}

/// What the simulator found. Its text names the kernel, CTA, thread and source line.
#[derive(Clone)]
pub struct SimulatorReport(pub(crate) Arc<dyn std::error::Error + Send + Sync>);

impl Display for SimulatorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for SimulatorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
