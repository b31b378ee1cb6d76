//! Finding the tensor that a `FILE:NAME` argument means.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ferrofuse_model::checkpoint::{Archive, same_file};

use super::{Checkpoint, Stored};
use crate::failure::{Result, refuse};
use crate::text::nearest;

/// A tensor, and the checkpoint in which to look for its companions.
#[derive(Clone)]
pub struct Found {
    pub stored: Stored,
    pub checkpoint: Arc<Checkpoint>,
}

impl Found {
    /// Another tensor of the same checkpoint.
    pub fn beside(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.checkpoint.find(name)?.map(|stored| Self { stored, checkpoint: self.checkpoint.clone() }))
    }

    /// Whether both are one tensor, however they were named.
    pub fn is(&self, other: &Self) -> bool {
        self.stored.name == other.stored.name && same_file(&self.stored.path, &other.stored.path)
    }
}

/// Finds a TENSOR argument, which is `FILE` or `FILE:NAME`.
pub fn locate(argument: &OsStr) -> Result<Found> {
    let (path, name) = split(argument);
    let archive = Archive::open(path)?;
    let names = archive.names();
    let listed = |wanted: &str| nearest(wanted, names.iter().map(String::as_str));
    let name = match (&name, &names[..]) {
        (_, []) => refuse!("{} holds no tensors", path.display()),
        (Some(name), _) | (None, [name]) => name,
        (None, _) => refuse!(
            "{} holds {} tensors; choose one with FILE:NAME:{}",
            path.display(),
            names.len(),
            listed("")
        ),
    };
    match archive.find(name)? {
        Some(stored) => {
            Ok(Found { checkpoint: Arc::new(Checkpoint::around(archive, &stored.path)?), stored })
        }
        None => refuse!("{} has no tensor named `{name}`; the nearest are:{}", path.display(), listed(name)),
    }
}

/// Paths and names may both hold colons, so the file is the longest part before a colon that exists.
fn split(argument: &OsStr) -> (&Path, Option<String>) {
    let bytes = argument.as_bytes();
    let cut = |colon: usize| {
        let name = String::from_utf8_lossy(&bytes[colon + 1..]).into_owned();
        (Path::new(OsStr::from_bytes(&bytes[..colon])), Some(name).filter(|name| !name.is_empty()))
    };
    let whole = (Path::new(argument), None);
    let cuts = (0..bytes.len()).rev().filter(|&index| bytes[index] == b':').map(cut);
    let existing = std::iter::once(whole.clone()).chain(cuts.clone()).find(|(path, _)| path.exists());
    existing.or_else(|| cuts.clone().next()).unwrap_or(whole)
}
