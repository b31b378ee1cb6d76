//! The one place that knows how Rust becomes PTX: rustc's own `nvptx64` back end, called directly.
//!
//! The kernels need only `core`, and only its inlined parts, so there is no nested Cargo, no linker and
//! no download.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferrofuse_gpu::abi::Arch;

use crate::{Result, files, setting};

/// For `core` and the kernels alike. A panic becomes a `trap`, so no module calls anything.
const COMMON_FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-type=rlib",
    "--target=nvptx64-nvidia-cuda",
    "-Copt-level=3",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // `asm!` is not marked convergent, and this pass could copy one into divergent branches.
    "-Zmir-enable-passes=-JumpThreading",
];

const CORE_FLAGS: &[&str] = &["--emit=metadata", "-Zalways-encode-mir", "--cap-lints=allow"];

const KERNEL_FLAGS: &[&str] = &[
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
fn rust_sources(given: Option<&str>) -> Result<PathBuf> {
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

/// rustc, set up for one architecture.
pub struct Compiler {
    pub arch: Arch,
    /// A hash of the compiler's version and flags.
    pub key: String,
    /// The flags that any compilation of the `gpu` crate needs, even one that only checks it.
    flags: Vec<String>,
}

impl Compiler {
    /// Builds `core` in `cache`, unless it is there. Its metadata holds all that gets inlined, so no code is generated.
    pub fn new(arch: Arch, cache: &Path) -> Result<Self> {
        let given_sources = setting("FERROFUSE_RUST_SRC");
        let mut flags = Vec::from_iter(COMMON_FLAGS.iter().map(|&flag| flag.to_owned()));
        flags.push(format!("-Ctarget-cpu={}", arch.target()));
        flags.push(format!("-Ctarget-feature=+ptx{}", arch.ptx_version().replace('.', "")));
        let core_key = files::key((output_of(rustc().arg("-vV"))?, &flags, CORE_FLAGS));
        let dir = cache.join(format!("core.{}.{core_key}", arch.target()));
        flags.push(format!("-L{}", dir.display()));

        let lock = files::lock_file(&dir.join("lock"))?;
        lock.lock()?;
        if !dir.join("libcompiler_builtins.rmeta").exists() {
            let library = rust_sources(given_sources.as_deref())?;
            fs::write(dir.join("builtins.rs"), EMPTY_BUILTINS)?;
            for (name, source) in
                [("core", library.join("core/src/lib.rs")), ("compiler_builtins", dir.join("builtins.rs"))]
            {
                output_of(
                    rustc()
                        .args(&flags)
                        .args(CORE_FLAGS)
                        .arg(format!("--remap-path-prefix={}=library", library.display()))
                        .args(["--crate-name", name, "--out-dir"])
                        .args([&dir, &source]),
                )?;
            }
        }

        flags.push("--crate-name=ferrofuse_gpu".into());
        flags.push(format!("--cfg=gpu_arch=\"{}\"", arch.target()));
        // The ABI for LLVM's intrinsics has a name of its own in newer compilers, which are to accept no other.
        if output_of(rustc().arg("--print=calling-conventions"))?.lines().any(|abi| abi == "llvm-intrinsic") {
            flags.push("--cfg=llvm_intrinsic_abi".into());
        }
        // `scripts/check-gpu` hands this file to rustc and clippy.
        files::update(&cache.join("flags").join(arch.target()), flags.join("\n").as_bytes())?;
        Ok(Self { arch, key: files::key((core_key, KERNEL_FLAGS)), flags })
    }

    fn command(&self, family: &str) -> Command {
        let mut command = rustc();
        command.args(&self.flags).args(KERNEL_FLAGS).arg(format!("--cfg=family=\"{family}\""));
        command
    }

    /// The files that compiling `family` reads, relative to `gpu_dir`. rustc only expands macros to find them.
    pub fn sources(&self, gpu_dir: &Path, family: &str) -> Result<Vec<PathBuf>> {
        let rules =
            output_of(self.command(family).current_dir(gpu_dir).args(["--emit=dep-info=-", "src/lib.rs"]))?;
        // The output is a makefile, with an empty rule for each source.
        Ok(rules.lines().filter_map(|line| line.strip_suffix(':')).map(PathBuf::from).collect())
    }

    /// Compiles the kernels with these names, of the crate in `gpu_dir`, into one text.
    pub fn assembly(&self, gpu_dir: &Path, family: &str, names: &[&str]) -> Result<String> {
        let assembly = gpu_dir.join("kernels.s");
        output_of(
            self.command(family)
                .env("FERROFUSE_ENTRIES", format!(",{},", names.join(",")))
                .arg(format!("--remap-path-prefix={}=gpu", gpu_dir.display()))
                .args(["--emit=asm", "-o"])
                .args([&assembly, &gpu_dir.join("src/lib.rs")]),
        )?;
        Ok(fs::read_to_string(assembly)?)
    }
}
