//! The tensors that a file offers: its own, or those of the shards that it indexes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::Stored;
use crate::error::{Error, Result};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// A safetensors file, or the index of a sharded checkpoint. Opening one reads no elements.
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

impl Archive {
    /// Opens a `.safetensors` file, or an index if the name ends in `.json`.
    pub fn open(path: &Path) -> Result<Self> {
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
            contents.map_err(|why| Error::BadInput(format!("cannot read {}: {why}", path.display())))?;
        Ok(Self { path: path.to_owned(), contents })
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// That file, and the shards that it names.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        std::iter::once(self.path.clone()).chain(self.shards().into_iter().map(|shard| self.beside(shard)))
    }

    /// The names of all tensors.
    pub fn names(&self) -> Vec<String> {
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
                match Self::open_as(&self.beside(shard), read_header)?.find(name)? {
                    None => Err(self.misplaced(name, shard)),
                    found => Ok(found),
                }
            }
        }
    }

    /// The shards, as the index names them. A safetensors file has none.
    pub fn shards(&self) -> BTreeSet<&Path> {
        match &self.contents {
            Contents::Tensors(..) => BTreeSet::new(),
            Contents::Shards(shards) => shards.values().map(PathBuf::as_path).collect(),
        }
    }

    /// Every tensor by name, with those that a shard holds and the index does not list.
    pub fn tensors(&self) -> Result<BTreeMap<String, Stored>> {
        let mut all = BTreeMap::new();
        match &self.contents {
            Contents::Tensors(header, start) => {
                for (name, info) in header.tensors() {
                    all.insert(name.clone(), Stored::new(&self.path, &name, info, *start)?);
                }
            }
            Contents::Shards(places) => {
                for shard in self.shards() {
                    let tensors = Self::open_as(&self.beside(shard), read_header)?.tensors()?;
                    let belongs = |name: &String| places.get(name).is_none_or(|place| place == shard);
                    all.extend(tensors.into_iter().filter(|(name, _)| belongs(name)));
                }
                if let Some((name, shard)) = places.iter().find(|(name, _)| !all.contains_key(*name)) {
                    return Err(self.misplaced(name, shard));
                }
            }
        }
        Ok(all)
    }

    fn beside(&self, shard: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(shard)
    }

    fn misplaced(&self, name: &str, shard: &Path) -> Error {
        let (index, shard) = (self.path.display(), self.beside(shard));
        Error::BadInput(format!("{index} places `{name}` in {}, which lacks it", shard.display()))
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
