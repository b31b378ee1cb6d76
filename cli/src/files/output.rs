//! An output file, which is written whole or not at all.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ferrofuse_model::checkpoint::folder;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::Checkpoint;
use crate::failure::{Failure, Result, refuse};
use crate::interrupt::removed_on_signal;

/// A tensor to write.
pub struct Entry<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

pub struct Output {
    path: PathBuf,
}

impl Output {
    /// Refuses, before any long work, a path that cannot be written or that is part of a checkpoint being read.
    pub fn new<'a>(path: &Path, read: impl IntoIterator<Item = &'a Checkpoint>) -> Result<Self> {
        Self::for_flag("--out", path, read)
    }

    /// As [`new`](Self::new), for a path that `flag` gave.
    pub fn for_flag<'a>(
        flag: &str,
        path: &Path,
        read: impl IntoIterator<Item = &'a Checkpoint>,
    ) -> Result<Self> {
        // A link is followed, so that it stays a link.
        let output = Self { path: path.canonicalize().unwrap_or_else(|_| path.to_owned()) };
        let names_folder = path.as_os_str().as_encoded_bytes().last().is_none_or(|&last| last == b'/');
        if names_folder || output.path.metadata().is_ok_and(|facts| !facts.is_file()) {
            refuse!("{flag} `{}` is not a regular file", path.display());
        }
        if read.into_iter().any(|checkpoint| checkpoint.holds(&output.path)) {
            refuse!(
                "{flag} {} holds an input or is part of an input's checkpoint, and would be lost",
                path.display()
            );
        }
        match output.draft() {
            Ok(_) => Ok(output),
            Err(why) if why.kind() == io::ErrorKind::NotFound => {
                refuse!("cannot write {}: its folder does not exist", path.display())
            }
            Err(why) => refuse!("cannot write {}: {}", path.display(), why.kind()),
        }
    }

    /// A file beside the output, so that renaming it is atomic. It is removed if dropped, and on a signal.
    fn draft(&self) -> io::Result<NamedTempFile> {
        let permissions =
            fs::metadata(&self.path).map_or(Permissions::from_mode(0o666), |it| it.permissions());
        removed_on_signal(|| {
            tempfile::Builder::new()
                .prefix(".ferrofuse-")
                .permissions(permissions)
                .tempfile_in(folder(&self.path))
        })
    }

    pub fn write(self, entries: Vec<Entry<'_>>) -> Result<()> {
        self.replace(entries)
            .map_err(|why| Failure::Other(format!("cannot write {}: {why}", self.path.display())))
    }

    fn replace(&self, mut entries: Vec<Entry<'_>>) -> io::Result<()> {
        // Wider types come first, so that every tensor is aligned for readers that map the file.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
        let mut end = 0;
        let describe = |entry: &Entry<'_>| {
            let data_offsets = (end, end + entry.bytes.len());
            end = data_offsets.1;
            (entry.name.clone(), TensorInfo { dtype: entry.dtype, shape: entry.shape.clone(), data_offsets })
        };
        let header = Metadata::new(None, entries.iter().map(describe).collect()).map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut draft = BufWriter::new(self.draft()?);
        draft.write_all(&(header.len() as u64).to_le_bytes())?;
        draft.write_all(&header)?;
        entries.iter().try_for_each(|entry| draft.write_all(entry.bytes))?;
        let draft = draft.into_inner().map_err(io::IntoInnerError::into_error)?;
        draft.as_file().sync_all()?;
        draft.persist(&self.path)?;
        Ok(())
    }
}
