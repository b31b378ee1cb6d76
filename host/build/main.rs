//! Compiles the `gpu` crate to one PTX module per kernel variant and architecture, and embeds them.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FERROFUSE_PTX_DIR` | Use the ready PTX in this folder. A package's own `ptx/` is the default. |
//! | `FERROFUSE_PTX_CACHE` | Keep compiled PTX here, by a hash of its sources, to share it between builds. |
//! | `FERROFUSE_RUST_SRC` | The `library` folder of Rust's sources, if the toolchain has none. |
//! | `FERROFUSE_KERNELS` | Build only kernels whose names hold one of these comma-separated parts. |

mod compile;
mod module;

use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ferrofuse_gpu::abi::variants::{Arch, VARIANTS, Variant};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// One PTX module to make.
#[derive(Clone, Copy)]
struct Module {
    variant: &'static Variant,
    arch: Arch,
}

impl Module {
    fn file_name(self) -> String {
        format!("{}.{}.ptx", self.variant.name, self.arch.target())
    }
}

/// Reads a variable, and makes Cargo run this script again when it changes.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_selected(module: Module, filter: Option<&str>) -> bool {
    module.variant.archs.contains(module.arch)
        && filter.is_none_or(|parts| parts.split(',').any(|part| module.file_name().contains(part)))
}

/// Writes `modules.rs`: for each variant and architecture, its deflated PTX, or nothing.
fn embed(ptx_dir: &Path, out_dir: &Path, filter: Option<&str>) -> Result<()> {
    let mut table = String::from("[\n");
    for variant in VARIANTS {
        table.push('[');
        for arch in Arch::ALL {
            let module = Module { variant, arch };
            if is_selected(module, filter) {
                let source = ptx_dir.join(module.file_name());
                let text = fs::read(&source).map_err(|error| format!("{}: {error}", source.display()))?;
                let packed = out_dir.join(module.file_name() + ".deflate");
                fs::write(&packed, miniz_oxide::deflate::compress_to_vec(&text, 2))?;
                write!(table, "Some(include_bytes!({packed:?})), ")?;
            } else {
                table.push_str("None, ");
            }
        }
        table.push_str("],\n");
    }
    Ok(fs::write(out_dir.join("modules.rs"), table + "]\n")?)
}

fn build() -> Result<()> {
    let crate_dir = PathBuf::from(std::env::var("CARGO_MANIFEST_DIR")?);
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    let is_package = crate_dir.join("Cargo.toml.orig").exists();
    let gpu_dir =
        if is_package { PathBuf::from(ferrofuse_gpu::SOURCE_DIR) } else { crate_dir.join("../gpu") };
    let filter = setting("FERROFUSE_KERNELS");
    // Only `scripts/package` adds `ptx/`. In a checkout the sources win over one that it left behind.
    let packaged = Some(crate_dir.join("ptx")).filter(|ptx| is_package && ptx.exists());
    let ptx_dir = match setting("FERROFUSE_PTX_DIR").map(PathBuf::from).or(packaged) {
        Some(ready) => {
            println!("cargo::rerun-if-changed={}", ready.display());
            ready
        }
        None => {
            println!("cargo::rerun-if-changed={}", gpu_dir.join("src").display());
            let modules: Vec<Module> = VARIANTS
                .iter()
                .flat_map(|variant| Arch::ALL.map(|arch| Module { variant, arch }))
                .filter(|&module| is_selected(module, filter.as_deref()))
                .collect();
            let cache = setting("FERROFUSE_PTX_CACHE").map_or_else(|| out_dir.join("cache"), PathBuf::from);
            compile::compile(&gpu_dir, &std::path::absolute(cache)?, &modules)?
        }
    };
    println!("ptx: {}", ptx_dir.display());
    embed(&ptx_dir, &out_dir, filter.as_deref())
}

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
