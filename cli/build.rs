//! Embeds the kernels' Rust sources, which `ptx show --source` prints among the PTX.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Adds a row for each file under `path`, by the name that the PTX's `.file` directives give it.
fn list(path: &Path, name: &str, table: &mut String) -> io::Result<()> {
    if path.is_file() {
        return writeln!(table, "({name:?}, include_str!({path:?})),").map_err(io::Error::other);
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.path().is_dir() || entry.path().extension().is_some_and(|extension| extension == "rs") {
            list(&entry.path(), &format!("{name}/{}", entry.file_name().display()), table)?;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    // Build scripts run in their crate's folder. Only a package has no checkout around it.
    let gpu_dir = if Path::new("Cargo.toml.orig").exists() { ferrofuse_gpu::SOURCE_DIR } else { "../gpu" };
    let sources = Path::new(gpu_dir).join("src").canonicalize()?;
    println!("cargo::rerun-if-changed={}", sources.display());
    let mut table = String::new();
    list(&sources, "gpu/src", &mut table)?;
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    fs::write(out_dir.join("sources.rs"), format!("&[\n{table}]\n"))
}
