//! The simulated chip: memory, modules and launches.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::decode::decode;
use crate::global::{Allocation, Memory};
use crate::program::Program;
use crate::races::{Actor, Footprint, Order, Streams, Work, check_blocks};
use crate::syntax::parse;
use crate::{Error, Location, Options, lock, run};

/// One kernel's PTX, decoded once and shared cheaply. It can be launched on any chip.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Program>);

impl Module {
    /// Decodes PTX that has one `.entry`.
    ///
    /// # Errors
    /// [`Error::Ptx`] names the first instruction or directive that the simulator cannot run.
    pub fn parse(ptx: &str) -> Result<Self, Error> {
        Ok(Self(Arc::new(decode(parse(ptx)?)?)))
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.header.name
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.name()).finish()
    }
}

/// The shape and the arguments of a launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// Blocks in x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory of a block, in bytes.
    pub shared_bytes: u32,
    /// Blocks of a cluster, along x.
    pub cluster: u32,
    /// The kernel's parameters, laid out as it declares them.
    pub parameters: &'a [u8],
    /// Any number that names its stream.
    pub stream: usize,
    /// Whether on a GPU it could start before the last launch on its stream has ended. Until its
    /// `griddepcontrol.wait`, it must then not touch a byte that this launch writes, nor write one that it reads.
    /// The same goes for earlier launches, unless those between have waited before they triggered or exited.
    pub dependent: bool,
}

impl<'a> Launch<'a> {
    /// A launch with no shared memory, no clusters and no overlap.
    pub fn new(grid: [u32; 3], block: [u32; 3], parameters: &'a [u8]) -> Self {
        Self { grid, block, shared_bytes: 0, cluster: 1, parameters, stream: 0, dependent: false }
    }
}

/// What a launch that found no fault has to tell.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Instructions executed, counted once per warp.
    pub instructions: u64,
    /// What the kernel printed, block by block. It has been written to standard output too.
    pub printed: String,
    /// The source lines with bank conflicts, worst first, if [`Options::bank_conflicts`] is set.
    pub bank_conflicts: Vec<BankConflict>,
}

/// The shared-memory traffic of one source line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BankConflict {
    /// The line's first instruction with a conflict.
    pub location: Location,
    /// Passes through the banks that its accesses took.
    pub passes: u64,
    /// Passes that they would take with no conflict.
    pub ideal_passes: u64,
}

impl fmt::Display for BankConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passes where {} would do in {}", self.passes, self.ideal_passes, self.location)
    }
}

/// A simulated GPU. Every call completes before it returns, and any thread may call.
///
/// [`launch`](Self::launch), [`write`](Self::write), [`read`](Self::read) and [`fill`](Self::fill) stand for calls
/// that block. [`enqueue`](Self::enqueue) and its like stand for work that is queued on a stream: it runs at once
/// too, but counts as unfinished until something waits for it, and races with conflicting work on other streams.
pub struct Chip {
    options: Options,
    /// A launch keeps the allocations that were live when it began.
    pub(crate) memory: Mutex<Arc<Memory>>,
    pub(crate) streams: Mutex<Streams>,
}

impl Chip {
    /// A chip with nothing allocated.
    pub fn new(options: Options) -> Self {
        Self { options, memory: Mutex::default(), streams: Mutex::default() }
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Allocates unwritten device memory, aligned to 256 bytes at least, and returns its address.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] beyond [`Options::memory_bytes`].
    pub fn allocate(&self, bytes: u64) -> Result<u64, Error> {
        Arc::make_mut(&mut lock(&self.memory)).allocate(bytes, self.options.memory_bytes)
    }

    /// Frees an allocation.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `address` is the start of a live one.
    pub fn free(&self, address: u64) -> Result<(), Error> {
        Arc::make_mut(&mut lock(&self.memory)).free(address).map(drop)
    }

    /// Bytes now allocated.
    pub fn allocated_bytes(&self) -> u64 {
        lock(&self.memory).used()
    }

    /// Copies `bytes` to the device.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the range lies within one allocation.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        lock(&self.streams).synchronize_all();
        self.with_range(address, bytes.len() as u64, |memory| memory.write(address, bytes))
    }

    /// Copies from the device into `bytes`. A byte that nothing wrote reads as `0xff`, which makes floats NaN.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        lock(&self.streams).synchronize_all();
        self.with_range(address, bytes.len() as u64, |memory| memory.read(address, bytes, &mut []))
    }

    /// Sets `len` bytes to `byte`. Whole pages filled this way cost the host no memory.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn fill(&self, address: u64, len: u64, byte: u8) -> Result<(), Error> {
        lock(&self.streams).synchronize_all();
        self.with_range(address, len, |memory| memory.fill(address, len, byte))
    }

    /// Runs a kernel to its end.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a launch that the driver would refuse, and [`Error::Fault`] for the first fault
    /// of the lowest block that has one. Races in global memory are looked for once the kernel has ended.
    pub fn launch(&self, module: &Module, launch: &Launch<'_>) -> Result<Outcome, Error> {
        self.run(module, launch, true)
    }

    pub(crate) fn run(&self, module: &Module, launch: &Launch<'_>, blocking: bool) -> Result<Outcome, Error> {
        let memory = lock(&self.memory).clone();
        let Launch { grid, block, stream, dependent, .. } = *launch;
        let checked = run::launch(&module.0, launch, &self.options, &memory).and_then(|(outcome, trace)| {
            if self.options.checks {
                let actor = Actor::Kernel { module: module.clone(), grid, block };
                let work = Work { actor, footprint: Footprint::new(trace.accesses) };
                if grid != [1; 3] {
                    check_blocks(&work, trace.cluster.into(), &trace.signals)?;
                }
                lock(&self.streams)
                    .add(work, Order { stream, blocking, waits: Some(trace.waits), dependent })?;
            }
            Ok(outcome)
        });
        // A kernel with a fault is not kept, and the next must not seem to overlap the one before it.
        if let Err(Error::Fault(_)) = checked {
            self.wait(stream, &self.record(stream));
        }
        checked
    }

    pub(crate) fn with_range(
        &self,
        address: u64,
        len: u64,
        act: impl FnOnce(&Allocation),
    ) -> Result<(), Error> {
        if len > 0 {
            let found = lock(&self.memory).find(address, len).cloned();
            act(&*found.map_err(|miss| Error::Invalid(format!("copy out of bounds: {miss}")))?);
        }
        Ok(())
    }
}

impl fmt::Debug for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chip").field("options", &self.options).finish_non_exhaustive()
    }
}
