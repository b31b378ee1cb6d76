//! Files that several builds may use at once.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::Result;

/// A hash, for a folder's name.
pub fn key(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| format!("{}: {error}", path.display()).into())
}

fn create_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

/// Opens a file that serves only to be locked.
pub fn lock_file(path: &Path) -> Result<File> {
    create_parent(path)?;
    Ok(File::create(path)?)
}

/// Gives a file these contents, unless it has them. It is renamed into place, so nobody ever sees half of it.
pub fn update(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    create_parent(path)?;
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    fs::write(&partial, contents)?;
    Ok(fs::rename(partial, path)?)
}
