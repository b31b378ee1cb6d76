//! Devices: the handle to a backend that the rest of the library holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

pub(crate) use crate::runtime::backend::DeviceFacts;
use crate::runtime::backend::simulator::Simulator;
use crate::runtime::backend::{Backend, Opened};
use crate::{Arch, ArgumentKind, Kernel, Memory, Result, SimulatorOptions, Stream};

/// A GPU, or a simulated one. Clones are cheap, and share memory and loaded kernels.
///
/// ```
/// use ferrofuse::{Device, SimulatorOptions};
///
/// // The library never falls back to the simulator by itself.
/// let device = Device::cuda(0).unwrap_or_else(|_| Device::simulator(SimulatorOptions::new()));
/// println!("{}: {} SMs, {} bytes free", device.name(), device.sm_count(), device.memory()?.free);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) facts: DeviceFacts,
    pub(crate) name: Arc<str>,
}

impl Device {
    /// Opens the GPU with this CUDA ordinal.
    ///
    /// The library works in the GPU's primary context, as the CUDA runtime, PyTorch and `cudarc` do, and keeps
    /// it until the process ends. No call changes the calling thread's current context. All handles to one GPU
    /// share their memory and loaded kernels.
    ///
    /// # Errors
    /// [`BuiltWithoutCuda`](crate::Error::BuiltWithoutCuda), [`NoDriver`](crate::Error::NoDriver),
    /// [`StubDriver`](crate::Error::StubDriver),
    /// [`DriverTooOld`](crate::Error::DriverTooOld), [`NoDevice`](crate::Error::NoDevice) and
    /// [`UnsupportedDevice`](crate::Error::UnsupportedDevice) say what is missing.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(any(feature = "cuda", feature = "dynamic-loading"))]
        return crate::runtime::backend::driver::open(ordinal).map(Self::new);
        #[cfg(not(any(feature = "cuda", feature = "dynamic-loading")))]
        {
            let _ = ordinal;
            Err(crate::Error::BuiltWithoutCuda)
        }
    }

    /// Makes a simulated GPU, which interprets the kernels' PTX on the CPU and checks it for races and stray
    /// accesses. Its work is done by the time each call returns.
    pub fn simulator(options: SimulatorOptions) -> Self {
        Self::new(Simulator::open(options))
    }

    fn new(Opened { backend, facts, name }: Opened) -> Self {
        Self { backend, facts, name }
    }

    /// A handle to the same device that uses the kernels of `arch`. Streams made from it do too.
    ///
    /// ```
    /// use ferrofuse::{Arch, Device, SimulatorOptions};
    ///
    /// let hopper = Device::simulator(SimulatorOptions::new());
    /// assert_eq!(hopper.with_arch(Arch::Sm80)?.arch(), Arch::Sm80);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the device cannot run those kernels.
    pub fn with_arch(&self, arch: Arch) -> Result<Self> {
        let (major, minor) = self.facts.compute_capability;
        let Some(facts) = self.facts.with_arch(arch) else {
            let rule =
                format!("{} has compute capability {major}.{minor} and cannot run that code", self.name);
            return Err(ArgumentKind::Value.error("arch", format!("is {arch}"), rule));
        };
        Ok(Self { facts, ..self.clone() })
    }

    /// Makes a stream. It does not synchronise with CUDA's default stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::create(self)
    }

    /// The family of kernels that this handle uses.
    pub fn arch(&self) -> Arch {
        self.facts.blackwell.unwrap_or(self.facts.arch)
    }

    /// The product name, such as `NVIDIA H200`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether this is a simulated GPU.
    pub fn is_simulator(&self) -> bool {
        Simulator::of(&*self.backend).is_some()
    }

    /// The compute capability: major and minor.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.facts.compute_capability
    }

    /// The number of streaming multiprocessors.
    pub fn sm_count(&self) -> usize {
        self.facts.sm_count as usize
    }

    /// Free and total memory, now.
    pub fn memory(&self) -> Result<Memory> {
        self.backend.memory()
    }

    pub(crate) fn is(&self, backend: &Arc<dyn Backend>) -> bool {
        Arc::ptr_eq(&self.backend, backend)
    }

    /// Loads `kernels`, several at a time: the driver compiles each on one core.
    pub(crate) fn load_all(&self, kernels: &[&'static Kernel]) -> Result<()> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(kernel) = kernels.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.backend.load(kernel)?;
            }
            Ok(())
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(kernels.len());
        thread::scope(|scope| {
            // This thread works too, so a thread that cannot be started only costs time.
            let others: Vec<_> =
                (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
            work()?;
            others
                .into_iter()
                .try_for_each(|other| other.join().unwrap_or_else(|p| std::panic::resume_unwind(p)))
        })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("name", &self.name).field("arch", &self.arch()).finish()
    }
}
