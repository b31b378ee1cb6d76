//! The tensors that a file offers: its own, or those of the shards that it indexes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::Stored;
use crate::failure::{Failure, Result, refuse};
use crate::text::nearest;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub struct Archive {
    path: PathBuf,
    contents: Contents,
}

enum Contents {
    /// The header, and where the data starts.
    Tensors(Metadata, u64),
    /// The shard that holds each tensor.
    Shards(BTreeMap<String, PathBuf>),
}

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

impl Archive {
    fn open(path: &Path) -> Result<Self> {
        let is_index = path.extension().is_some_and(|extension| extension == "json");
        Self::open_as(path, if is_index { read_index } else { read_header })
    }

    fn open_as(path: &Path, read: fn(File) -> io::Result<Contents>) -> Result<Self> {
        let contents = path.metadata().and_then(|facts| match facts.file_type() {
            kind if kind.is_file() => read(File::open(path)?),
            kind if kind.is_dir() => {
                Err(invalid("it is a folder; name a .safetensors file or its .index.json"))
            }
            _ => Err(invalid("it is not a regular file")),
        });
        let contents =
            contents.map_err(|why| Failure::BadInput(format!("cannot read {}: {why}", path.display())))?;
        Ok(Self { path: path.to_owned(), contents })
    }

    fn names(&self) -> Vec<String> {
        match &self.contents {
            Contents::Tensors(header, _) => header.offset_keys(),
            Contents::Shards(shards) => shards.keys().cloned().collect(),
        }
    }

    /// The tensor with this name, if there is one.
    pub fn find(&self, name: &str) -> Result<Option<Stored>> {
        match &self.contents {
            Contents::Tensors(header, start) => {
                header.info(name).map(|info| Stored::new(&self.path, name, info, *start)).transpose()
            }
            Contents::Shards(shards) => {
                let Some(shard) = shards.get(name) else { return Ok(None) };
                let shard = self.path.parent().unwrap_or(Path::new("")).join(shard);
                match Self::open_as(&shard, read_header)?.find(name)? {
                    None => refuse!(
                        "{} places `{name}` in {}, which lacks it",
                        self.path.display(),
                        shard.display()
                    ),
                    found => Ok(found),
                }
            }
        }
    }
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn read_index(file: File) -> io::Result<Contents> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let mut text = String::new();
    file.take(LONGEST_HEADER).read_to_string(&mut text)?;
    // Editors on Windows begin a file with a byte-order mark.
    let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|why| invalid(format!("it is not a safetensors index: {why}")))?;
    Ok(Contents::Shards(index.weight_map))
}

fn read_header(mut file: File) -> io::Result<Contents> {
    let size = file.metadata()?.len();
    if size < 8 {
        return Err(invalid(format!("it is truncated: {size} bytes cannot hold a safetensors header")));
    }
    let mut first = [0; 8];
    file.read_exact(&mut first)?;
    let length = u64::from_le_bytes(first);
    if length > LONGEST_HEADER {
        return Err(invalid(match other_format(&first) {
            Some(format) => format!("it looks like {format}, not a safetensors file"),
            None => format!("it is not a safetensors file: its header would be {length} bytes long"),
        }));
    }
    let start = 8 + length;
    if start > size {
        return Err(invalid(format!("it is truncated: its header needs {start} bytes, and it has {size}")));
    }
    // Parsing also checks that the tensors tile the data, and that their shapes fit their bytes.
    let header: Metadata = serde_json::from_reader(BufReader::new(file.take(length)))
        .map_err(|why| invalid(format!("its safetensors header is not valid: {why}")))?;
    let described = start.saturating_add(header.data_len() as u64);
    if described != size {
        let state = if described > size { "truncated" } else { "too long" };
        return Err(invalid(format!(
            "it is {state}: its header describes {described} bytes, and it has {size}"
        )));
    }
    Ok(Contents::Tensors(header, start))
}

/// What people have in place of a safetensors file.
fn other_format(first: &[u8]) -> Option<&'static str> {
    let formats: [(&[u8], _); 6] = [
        (b"version ", "a Git LFS pointer (run `git lfs pull`)"),
        (b"PK\x03\x04", "a PyTorch or NumPy zip archive"),
        (b"\x93NUMPY", "a NumPy array"),
        (b"GGUF", "a GGUF model"),
        (b"\x1f\x8b", "gzip data"),
        (b"<!", "a web page"),
    ];
    formats.into_iter().find(|(magic, _)| first.starts_with(magic)).map(|(_, format)| format)
}
