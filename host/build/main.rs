//! Compiles the `gpu` crate to one PTX module per kernel variant and architecture, and embeds them.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FERROFUSE_PTX_DIR` | Use the ready PTX in this folder. A package's own `ptx/` is the default. |
//! | `FERROFUSE_PTX_CACHE` | Keep compiled PTX here, by a hash of its sources, to share it between builds. |
//! | `FERROFUSE_RUST_SRC` | The `library` folder of Rust's sources, if the toolchain has none. |
//! | `FERROFUSE_KERNELS` | Build only kernels whose names hold one of these comma-separated parts. |

mod cache;
mod compile;
mod files;
mod module;

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ferrofuse_gpu::abi::Arch;
use ferrofuse_gpu::abi::table::{FAMILIES, VARIANTS};

use crate::module::Module;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Each built module's deflated PTX, by its file name.
type Deflated = HashMap<String, Vec<u8>>;

/// Reads a variable, and makes Cargo run this script again when it changes.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The host finds a kernel's row, and so its parameter type, by its name.
fn check_names() -> Result<()> {
    let mut names = HashSet::new();
    match VARIANTS.iter().find(|variant| !names.insert(variant.name)) {
        Some(variant) => Err(format!("two kernels are named {}", variant.name).into()),
        None => Ok(()),
    }
}

fn read_ready(ptx_dir: &Path, is_selected: impl Fn(Module) -> bool) -> Result<Deflated> {
    println!("cargo::rerun-if-changed={}", ptx_dir.display());
    let modules =
        FAMILIES.iter().flat_map(|family| Arch::ALL.iter().flat_map(|&arch| Module::all(family, arch)));
    let names = modules.filter(|&module| is_selected(module)).map(Module::file_name);
    names.map(|name| files::read(&ptx_dir.join(&name)).map(|ptx| (name, module::deflate(&ptx)))).collect()
}

fn compile(gpu_dir: &Path, out_dir: &Path, is_selected: impl Fn(Module) -> bool) -> Result<Deflated> {
    println!("cargo::rerun-if-changed={}", gpu_dir.join("src").display());
    let cache = setting("FERROFUSE_PTX_CACHE").map_or_else(|| out_dir.join("cache"), PathBuf::from);
    let mut deflated = Deflated::new();
    for cached in cache::fill(&std::path::absolute(cache)?, gpu_dir, is_selected)? {
        // `scripts/package` reads these lines.
        println!("ptx: {}", cached.ptx.display());
        deflated.insert(cached.module.file_name(), files::read(&cached.deflated)?);
    }
    Ok(deflated)
}

/// Writes `modules.rs`: for each variant and architecture, its deflated PTX, or nothing.
fn embed(deflated: &Deflated, out_dir: &Path) -> Result<()> {
    let mut table = String::from("[\n");
    for &variant in &VARIANTS {
        table.push('[');
        for &arch in Arch::ALL {
            let name = Module { variant, arch }.file_name();
            if let Some(bytes) = deflated.get(&name) {
                let path = out_dir.join(name + ".deflate");
                files::update(&path, bytes)?;
                write!(table, "Some(include_bytes!({path:?})), ")?;
            } else {
                table.push_str("None, ");
            }
        }
        table.push_str("],\n");
    }
    files::update(&out_dir.join("modules.rs"), (table + "]\n").as_bytes())
}

fn build() -> Result<()> {
    check_names()?;
    let crate_dir = PathBuf::from(std::env::var("CARGO_MANIFEST_DIR")?);
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    let is_package = crate_dir.join("Cargo.toml.orig").exists();
    let gpu_dir =
        if is_package { PathBuf::from(ferrofuse_gpu::SOURCE_DIR) } else { crate_dir.join("../gpu") };
    let filter = setting("FERROFUSE_KERNELS");
    let is_selected = |module: Module| {
        filter.as_ref().is_none_or(|parts| parts.split(',').any(|part| module.file_name().contains(part)))
    };
    // Only `scripts/package` adds `ptx/`. In a checkout the sources win over one that it left behind.
    let packaged = Some(crate_dir.join("ptx")).filter(|ptx| is_package && ptx.exists());
    let deflated = match setting("FERROFUSE_PTX_DIR").map(PathBuf::from).or(packaged) {
        Some(ptx_dir) => read_ready(&ptx_dir, is_selected)?,
        None => compile(&gpu_dir, &out_dir, is_selected)?,
    };
    embed(&deflated, &out_dir)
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
