//! Compiles the modules that the cache lacks.
//!
//! The cache has a folder for each family and architecture, named by a hash of the compiler and of the files that
//! compiling this family reads. No absolute path goes into the hash, so checkouts can share a cache.

use std::fs::{self, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ferrofuse_gpu::abi::Arch;
use ferrofuse_gpu::abi::table::{FAMILIES, Family};

use crate::compile::Compiler;
use crate::module::{self, Module};
use crate::{Result, files};

/// The most kernels in one run of rustc. Each run checks the family's sources again, but runs go in parallel.
const RUN_KERNELS: usize = 16;

/// A module, and the files that hold its PTX.
pub struct Cached {
    pub module: Module,
    pub ptx: PathBuf,
    pub deflated: PathBuf,
}

impl Cached {
    fn new(dir: &Path, module: Module) -> Self {
        let ptx = dir.join(module.file_name());
        Self { module, deflated: ptx.with_added_extension("deflate"), ptx }
    }
}

/// A family's modules for one architecture.
struct Folder<'a> {
    path: PathBuf,
    family: &'static Family,
    compiler: &'a Compiler,
    /// The files that were hashed, with their contents.
    sources: Vec<(PathBuf, Vec<u8>)>,
}

impl<'a> Folder<'a> {
    fn find(cache: &Path, gpu_dir: &Path, family: &'static Family, compiler: &'a Compiler) -> Result<Self> {
        let read = |name: PathBuf| files::read(&gpu_dir.join(&name)).map(|contents| (name, contents));
        let sources = compiler.sources(gpu_dir, family.name)?.into_iter().map(read).collect::<Result<_>>()?;
        // The launch bounds come from the table that is compiled into this script, which may be older than the files.
        let bounds = family.variants().map(|variant| variant.resources.bounds);
        let bounds = Vec::from_iter(bounds.map(|bounds| [bounds.threads, bounds.blocks]));
        let key = files::key((&compiler.key, include_str!("module.rs"), bounds, &sources));
        let path = cache.join(format!("{}.{}.{key}", family.name, compiler.arch.target()));
        Ok(Self { path, family, compiler, sources })
    }
}

/// One run of rustc. Every build divides a folder into the same runs, and each run has its own lock.
struct Run<'a> {
    folder: &'a Folder<'a>,
    /// Where its lock and its temporary files are.
    work_dir: PathBuf,
    wanted: Vec<Cached>,
}

impl<'a> Run<'a> {
    /// The run that makes those of `modules` that are selected.
    fn new(folder: &'a Folder<'a>, modules: &[Module], is_selected: impl Fn(Module) -> bool) -> Self {
        let in_dir = |dir: &Path| Self {
            folder,
            work_dir: dir.join(modules[0].variant.name),
            wanted: Vec::from_iter(
                modules.iter().filter(|&&it| is_selected(it)).map(|&it| Cached::new(dir, it)),
            ),
        };
        // LLVM specialises the helpers in `core` to all their callers, so a kernel's code depends a little on the
        // others in its run. What a partial run makes is kept apart, and so never reaches a full build.
        let whole = in_dir(&folder.path);
        if whole.wanted.len() == modules.len() || whole.is_complete() {
            whole
        } else {
            in_dir(&folder.path.join("partial"))
        }
    }

    fn is_complete(&self) -> bool {
        self.wanted.iter().all(|cached| cached.deflated.exists())
    }

    /// Makes the modules, unless they are there. If another build is making them, it waits only if it is `patient`.
    fn complete(&self, patient: bool) -> Result<()> {
        if self.is_complete() {
            return Ok(());
        }
        let work_dir = &self.work_dir;
        let lock = files::lock_file(&work_dir.with_extension("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if patient => lock.lock()?,
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked?,
        }
        if self.is_complete() {
            return Ok(());
        }
        // rustc gets a copy of exactly what was hashed, so an edit during the build cannot end up under this hash.
        for (name, contents) in &self.folder.sources {
            files::update(&work_dir.join(name), contents)?;
        }
        let names = Vec::from_iter(self.wanted.iter().map(|cached| cached.module.variant.name));
        let assembly = self.folder.compiler.assembly(work_dir, self.folder.family.name, &names);
        fs::remove_dir_all(work_dir)?;
        let assembly = assembly?;
        for cached in &self.wanted {
            let ptx = module::extract(&assembly, cached.module)?;
            files::update(&cached.ptx, ptx.as_bytes())?;
            files::update(&cached.deflated, &module::deflate(ptx.as_bytes()))?;
        }
        Ok(())
    }
}

/// Applies `job` to each item, on as many threads as Cargo allows. The results are in no particular order.
fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    job: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let workers = std::env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1usize);
    let items = Mutex::new(items.into_iter());
    let next = || items.lock().expect("taking an item cannot panic").next();
    let work = || std::iter::from_fn(next).map(&job).collect::<Result<Vec<R>>>();
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..workers.clamp(1, 8)).map(|_| scope.spawn(work)));
        let results = threads.into_iter().map(|thread| thread.join().expect("a build thread panicked"));
        Ok(results.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

/// Makes sure that `cache` has every module for which `is_selected` holds, and says where they are.
pub fn fill(cache: &Path, gpu_dir: &Path, is_selected: impl Fn(Module) -> bool) -> Result<Vec<Cached>> {
    let compilers = in_parallel(Arch::ALL, |&arch| Compiler::new(arch, cache))?;
    let pairs = FAMILIES.iter().flat_map(|family| compilers.iter().map(move |compiler| (family, compiler)));
    let needed = pairs.filter(|(family, compiler)| Module::all(family, compiler.arch).any(&is_selected));
    let folders = in_parallel(Vec::from_iter(needed), |(family, compiler)| {
        Folder::find(cache, gpu_dir, family, compiler)
    })?;

    let mut runs = Vec::new();
    for folder in &folders {
        let modules = Vec::from_iter(Module::all(folder.family, folder.compiler.arch));
        let run_kernels = modules.len().div_ceil(modules.len().div_ceil(RUN_KERNELS));
        runs.extend(modules.chunks(run_kernels).map(|modules| Run::new(folder, modules, &is_selected)));
    }
    // Long runs go first, so that the threads end together.
    runs.sort_by_key(|run| std::cmp::Reverse(run.wanted.len()));
    for patient in [false, true] {
        in_parallel(&runs, |run| run.complete(patient))?;
    }
    Ok(runs.into_iter().flat_map(|run| run.wanted).collect())
}
