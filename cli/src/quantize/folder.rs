//! An output folder, which appears whole or not at all, and its safetensors files, which are written piece by piece.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ferrofuse_model::checkpoint::folder;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;
use tempfile::TempDir;

use crate::failure::{Failure, Result, refuse};
use crate::interrupt::{removed_on_signal, unless_signalled};

pub struct Folder {
    path: PathBuf,
    /// It lies beside the output, so that renaming it is atomic. It is removed if dropped, and on a signal.
    draft: TempDir,
}

/// The name, the type and the shape of a tensor.
pub type Description = (String, Dtype, Vec<usize>);

pub fn bytes((_, dtype, shape): &Description) -> usize {
    shape.iter().product::<usize>() * dtype.bitsize() / 8
}

impl Folder {
    /// Refuses, before any long work, a path that is taken or cannot be written. An empty folder is replaced.
    pub fn new(out: &Path) -> Result<Self> {
        // A link is followed, so that it stays a link.
        let path = out.canonicalize().unwrap_or_else(|_| out.components().collect());
        if path.symlink_metadata().is_ok() && !fs::read_dir(&path).is_ok_and(|mut it| it.next().is_none()) {
            refuse!("--out {} exists and is not an empty folder; it would be lost", out.display());
        }
        if std::env::current_dir().is_ok_and(|current| current == path) {
            refuse!(
                "--out {} is the current folder, which cannot be replaced; name a folder in it",
                out.display()
            );
        }
        let device = |path: &Path| path.metadata().ok().map(|facts| facts.dev());
        if device(&path).is_some_and(|own| Some(own) != device(folder(&path))) {
            refuse!(
                "--out {} is a mount point, which cannot be replaced; name a folder in it",
                out.display()
            );
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(".ferrofuse-").permissions(Permissions::from_mode(0o777));
        match removed_on_signal(|| builder.tempdir_in(folder(&path))) {
            Ok(draft) => Ok(Self { path, draft }),
            Err(why) if why.kind() == io::ErrorKind::NotFound => {
                refuse!("cannot write {}: its folder does not exist", out.display())
            }
            Err(why) => refuse!("cannot write {}: {}", out.display(), why.kind()),
        }
    }

    pub fn copy(&self, name: &str, from: &Path) -> Result<()> {
        self.write(name, |file| io::copy(&mut File::open(from)?, file).map(drop))
    }

    pub fn write_json(&self, name: &str, json: &Value) -> Result<()> {
        self.write(name, |file| file.write_all(format!("{json:#}\n").as_bytes()))
    }

    fn write(&self, name: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        self.create(name)
            .and_then(|mut file| fill(&mut file).and_then(|()| file.sync_all()))
            .map_err(|why| self.failure(why))
    }

    /// Writes the header of a safetensors file.
    pub fn start_shard(&self, name: &str, mut tensors: Vec<Description>) -> Result<Shard<'_>> {
        // Wider types come first, so that every tensor is aligned for readers that map the file.
        tensors.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
        let mut infos: Vec<(String, TensorInfo)> = Vec::new();
        for tensor in tensors {
            let start = infos.last().map_or(0, |(_, info)| info.data_offsets.1);
            let data_offsets = (start, start + bytes(&tensor));
            infos.push((tensor.0, TensorInfo { dtype: tensor.1, shape: tensor.2, data_offsets }));
        }
        let start = || {
            // transformers 4 reads no file without this.
            let remarks = HashMap::from([("format".to_owned(), "pt".to_owned())]);
            let mut header =
                serde_json::to_vec(&Metadata::new(Some(remarks), infos.clone()).map_err(io::Error::other)?)?;
            header.resize(header.len().next_multiple_of(8), b' ');
            let mut file = self.create(name)?;
            file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
            Ok((file, 8 + header.len()))
        };
        let (file, data) = start().map_err(|why| self.failure(why))?;
        let ends = infos.into_iter().map(|(name, info)| (name, data + info.data_offsets.0)).collect();
        Ok(Shard { folder: self, file, ends })
    }

    pub fn finish(mut self) -> Result<()> {
        // A signal removes the draft file by file, and a folder that is losing its shards must not get the output's name.
        let draft = self.draft.path();
        let publish = || {
            if let Ok(replaced) = self.path.metadata() {
                fs::set_permissions(draft, replaced.permissions())?;
            }
            fs::rename(draft, &self.path)
        };
        unless_signalled(publish).map_err(|why| self.failure(why))?;
        self.draft.disable_cleanup(true);
        Ok(())
    }

    fn create(&self, name: &str) -> io::Result<File> {
        unless_signalled(|| File::create(self.draft.path().join(name)))
    }

    fn failure(&self, why: io::Error) -> Failure {
        Failure::Other(format!("cannot write {}: {why}", self.path.display()))
    }
}

pub struct Shard<'a> {
    folder: &'a Folder,
    file: File,
    /// Where the next bytes of each tensor go.
    ends: HashMap<String, usize>,
}

impl Shard<'_> {
    pub fn append(&mut self, tensor: &str, bytes: &[u8]) -> Result<()> {
        let end = self.ends.get_mut(tensor).expect("the header names it");
        self.file.write_all_at(bytes, *end as u64).map_err(|why| self.folder.failure(why))?;
        *end += bytes.len();
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.file.sync_all().map_err(|why| self.folder.failure(why))
    }
}
