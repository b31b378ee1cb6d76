//! Finding the tensor that a `FILE:NAME` argument means.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Archive, Stored};
use crate::failure::{Result, refuse};
use crate::text::nearest;

/// Finds a TENSOR argument, which is `FILE` or `FILE:NAME`, and the archive in which to look for its companions.
pub fn locate(argument: &OsStr) -> Result<(Archive, Stored)> {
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
        Some(stored) => Ok((archive, stored)),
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
