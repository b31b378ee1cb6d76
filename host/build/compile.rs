//! The one place that knows how Rust becomes PTX: rustc's own `nvptx64` back end, called directly.
//!
//! The kernels need only `core`, and only its inlined parts, so there is no nested Cargo, no linker and
//! no download.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use ferrofuse_gpu::abi::variants::Arch;

use crate::{Module, Result, module, setting};

/// For `core` and the kernels alike. A panic becomes a `trap`, so no module calls anything.
const COMMON_FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-type=rlib",
    "--target=nvptx64-nvidia-cuda",
    "-Ctarget-feature=+ptx84",
    "-Copt-level=3",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // `asm!` is not marked convergent, and this pass could copy one into divergent branches.
    "-Zmir-enable-passes=-JumpThreading",
];

const KERNEL_FLAGS: &[&str] = &[
    "--crate-name=ferrofuse_gpu",
    "-Ccodegen-units=1",
    "-Cdebuginfo=line-directives-only",
    "-Zmerge-functions=disabled",
    // Loops with constant bounds index register arrays and must vanish; other loops stay as written.
    "-Cllvm-args=-unroll-threshold=1000000",
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-allow-partial=false",
    "-Cllvm-args=-unroll-allow-peeling=false",
    "-Cllvm-args=-unroll-max-upperbound=0",
    // Packing scalars into vectors only adds moves on a GPU.
    "-Cno-vectorize-slp",
    "-Cno-vectorize-loops",
];

/// Every `no_std` crate links this one, but the kernels call nothing in it.
const EMPTY_BUILTINS: &str = "#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]";

fn rustc() -> Command {
    let mut command = Command::new(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    command.env("RUSTC_BOOTSTRAP", "1");
    command
}

fn rustc_for(arch: Arch, libraries: &Path) -> Command {
    let mut command = rustc();
    command.args(COMMON_FLAGS).arg(format!("-Ctarget-cpu={}", arch.target())).arg("-L").arg(libraries);
    command
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(
            format!("compiling for the GPU failed:\n{}", String::from_utf8_lossy(&output.stderr)).into()
        );
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The `library` folder of Rust's sources.
fn rust_sources(given: Option<String>) -> Result<PathBuf> {
    let sysroot = PathBuf::from(output_of(rustc().arg("--print=sysroot"))?.trim());
    let library = given.map_or_else(|| sysroot.join("lib/rustlib/src/rust/library"), PathBuf::from);
    if !library.join("core/src/lib.rs").exists() {
        let toolchain = std::env::var("RUSTUP_TOOLCHAIN").map(|name| format!(" --toolchain {name}"));
        return Err(format!(
            "ferrofuse compiles its kernels with Rust's sources (rust-src), which are not in {}. Run:\n\n    \
             rustup component add rust-src{}\n\nWithout rustup, set FERROFUSE_RUST_SRC to their `library` folder.",
            library.display(),
            toolchain.unwrap_or_default(),
        )
        .into());
    }
    Ok(library)
}

/// Makes `core` available in `dir`. Its metadata holds all that gets inlined, so no code is generated.
fn build_core(library: &Path, dir: &Path, arch: Arch) -> Result<()> {
    fs::create_dir_all(dir)?;
    let lock = File::create(dir.join("lock"))?;
    lock.lock()?;
    if dir.join("libcompiler_builtins.rmeta").exists() {
        return Ok(());
    }
    fs::write(dir.join("builtins.rs"), EMPTY_BUILTINS)?;
    for (name, source) in
        [("core", library.join("core/src/lib.rs")), ("compiler_builtins", dir.join("builtins.rs"))]
    {
        output_of(
            rustc_for(arch, dir)
                .args(["--crate-name", name, "--emit=metadata", "-Zalways-encode-mir", "--cap-lints=allow"])
                .arg(format!("--remap-path-prefix={}=library", library.display()))
                .arg("--out-dir")
                .args([dir, &source]),
        )?;
    }
    Ok(())
}

/// Compiles `modules`, all of one architecture, in one run of the compiler.
fn build_kernels(gpu_dir: &Path, core_dir: &Path, ptx_dir: &Path, modules: &[Module]) -> Result<()> {
    let names: String = modules.iter().map(|module| format!(",{},", module.variant.name)).collect();
    // rustc names its temporary file after the part before the first dot, which parallel runs must not share.
    let assembly = ptx_dir.join(modules[0].file_name().replace('.', "_")).with_extension("s");
    output_of(
        rustc_for(modules[0].arch, core_dir)
            .args(KERNEL_FLAGS)
            .env("FERROFUSE_ENTRIES", names)
            .arg(format!("--remap-path-prefix={}=gpu", gpu_dir.display()))
            .args(["--emit=asm", "-o"])
            .args([&assembly, &gpu_dir.join("src/lib.rs")]),
    )?;
    let text = fs::read_to_string(&assembly)?;
    for module in modules {
        // Renamed into place, so that an interrupted build leaves no half of a module in the cache.
        let path = ptx_dir.join(module.file_name());
        fs::write(path.with_extension("part"), module::extract(&text, module.variant)?)?;
        fs::rename(path.with_extension("part"), path)?;
    }
    Ok(fs::remove_file(assembly)?)
}

fn hash_tree(dir: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    let mut paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
    paths.sort();
    for path in paths {
        path.file_name().hash(hasher);
        if path.is_dir() {
            hash_tree(&path, hasher)?;
        } else {
            fs::read(path)?.hash(hasher);
        }
    }
    Ok(())
}

/// Makes the modules that `cache` lacks, and returns the folder that holds them all.
pub fn compile(gpu_dir: &Path, cache: &Path, modules: &[Module]) -> Result<PathBuf> {
    let given_sources = setting("FERROFUSE_RUST_SRC");
    let mut hasher = DefaultHasher::new();
    (output_of(rustc().arg("-vV"))?, COMMON_FLAGS).hash(&mut hasher);
    let core_root = cache.join(format!("core-{:016x}", hasher.finish()));
    (KERNEL_FLAGS, include_str!("module.rs")).hash(&mut hasher);
    hash_tree(&gpu_dir.join("src"), &mut hasher)?;
    let ptx_dir = cache.join(format!("ptx-{:016x}", hasher.finish()));
    fs::create_dir_all(&ptx_dir)?;
    let lock = File::create(ptx_dir.join("lock"))?;
    lock.lock()?;

    let missing: Vec<Module> =
        modules.iter().copied().filter(|module| !ptx_dir.join(module.file_name()).exists()).collect();
    if missing.is_empty() {
        return Ok(ptx_dir);
    }
    let library = rust_sources(given_sources)?;
    let workers =
        std::env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1usize).clamp(1, 8);
    // Each run of the compiler checks the whole crate again, so a run gets at least eight kernels.
    let per_run = missing.len().div_ceil(workers).max(8);
    let mut runs: Vec<Vec<Module>> = Vec::new();
    for arch in Arch::ALL {
        let of_arch: Vec<Module> = missing.iter().copied().filter(|module| module.arch == arch).collect();
        let count = of_arch.len().div_ceil(per_run);
        runs.extend((0..count).map(|run| of_arch.iter().copied().skip(run).step_by(count).collect()));
    }
    let runs = Mutex::new(runs.into_iter());
    let next_run = || runs.lock().expect("taking a run cannot panic").next();
    let work = || -> Result<()> {
        while let Some(run) = next_run() {
            let core_dir = core_root.join(run[0].arch.target());
            build_core(&library, &core_dir, run[0].arch)?;
            build_kernels(gpu_dir, &core_dir, &ptx_dir, &run)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a build thread panicked"))
    })?;
    Ok(ptx_dir)
}
