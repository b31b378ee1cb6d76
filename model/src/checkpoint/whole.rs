//! The whole checkpoint that a file belongs to. Sharding may put a weight in one file and its scales in the next.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Archive, Stored};
use crate::error::Result;

/// The files beside the tensors that say how they are quantised.
pub(crate) const CONFIGS: [&str; 3] = ["config.json", "quantize_config.json", "hf_quant_config.json"];

/// An archive, with the index beside it that lists it or, failing that, the shards that are numbered as it is.
pub struct Checkpoint {
    /// In the order in which a name is looked up.
    archives: Vec<Archive>,
    names: BTreeSet<String>,
    files: BTreeSet<PathBuf>,
    unread: Option<String>,
}

impl Checkpoint {
    /// `holder` is the file in which the wanted tensor was found: `archive` itself, or one of its shards.
    pub fn around(archive: Archive, holder: &Path) -> Result<Self> {
        let mut archives = vec![archive];
        if archives[0].path() != holder {
            // An index may leave out tensors that its shard holds.
            archives.push(Archive::open(holder)?);
        }
        // A link may have its neighbours on either side: a hub's cache keeps the names beside the links.
        let mut paths = vec![holder.to_owned()];
        paths.extend(holder.canonicalize().ok().filter(|_| holder.is_symlink()));
        let (mut files, mut unread, mut is_complete) = (BTreeSet::new(), None, false);
        for path in &paths {
            let neighbours = neighbours(path);
            files.extend(
                CONFIGS.iter().filter_map(|name| neighbours.get(&path.with_file_name(name))).cloned(),
            );
            for index in neighbours.iter().filter(|path| name_holds(path, "index")) {
                match Archive::open(index) {
                    Ok(index) if index.files().any(|shard| same_file(&shard, holder)) => archives.push(index),
                    Err(why) if name_holds(index, ".index.") => {
                        files.insert(index.clone());
                        unread = Some(why.to_string());
                    }
                    _ => {}
                }
            }
            is_complete |= archives.iter().any(|archive| !archive.shards().is_empty());

            let Some(series @ (_, count, _)) = numbered(path) else { continue };
            let shards = Vec::from_iter(neighbours.iter().filter(|other| numbered(other) == Some(series)));
            files.extend(shards.iter().map(|&shard| shard.clone()));
            if !is_complete {
                let opened = Vec::from_iter(shards.iter().filter_map(|shard| Archive::open(shard).ok()));
                let (found, path) = (opened.len(), path.display());
                is_complete = found >= count;
                unread = Some(format!(
                    "only {found} of the {count} shards can be read, and no index lists {path}"
                ));
                archives.extend(opened);
            }
        }
        files.extend(archives.iter().flat_map(Archive::files));
        let names = archives.iter().flat_map(Archive::names).collect();
        Ok(Self { archives, names, files, unread: unread.filter(|_| !is_complete) })
    }

    /// The names of all tensors.
    pub fn names(&self) -> &BTreeSet<String> {
        &self.names
    }

    /// The tensor with this name, if there is one.
    pub fn find(&self, name: &str) -> Result<Option<Stored>> {
        self.archives.iter().find_map(|archive| archive.find(name).transpose()).transpose()
    }

    /// Whether `path` is the index, a config or a shard of this checkpoint, under any name, even one that is still missing.
    pub fn holds(&self, path: &Path) -> bool {
        self.files.iter().any(|file| same_file(file, path))
    }

    /// Why some of its tensors' names cannot be known, if that is so.
    pub fn unread(&self) -> Option<&str> {
        self.unread.as_deref()
    }
}

/// Whether two paths lead to one file, through any links, or would if it existed.
pub fn same_file(one: &Path, other: &Path) -> bool {
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => (one.dev(), one.ino()) == (other.dev(), other.ino()),
        (Err(_), Err(_)) => {
            let place = |path| folder(path).canonicalize().ok();
            one.file_name() == other.file_name() && place(one).is_some_and(|it| Some(it) == place(other))
        }
        _ => false,
    }
}

/// The folder that holds `path`.
pub fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The files in the folder of `path`, itself included, in order.
fn neighbours(path: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder(path)).into_iter().flatten().flatten();
    entries.map(|entry| path.with_file_name(entry.file_name())).collect()
}

/// Whether it is a JSON file whose name holds `part`. macOS leaves files named `._NAME` beside what it copies.
fn name_holds(path: &Path, part: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".json") && name.contains(part) && !name.starts_with("._")
}

/// Cuts `model-00001-of-00004.safetensors` into what all four shards share: `model`, 4 and `.safetensors`.
fn numbered(path: &Path) -> Option<(&str, usize, &str)> {
    let is_digit = |character: char| character.is_ascii_digit();
    let (before, after) = path.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (start, end) =
        (before.strip_suffix(is_digit)?.trim_end_matches(is_digit), after.trim_start_matches(is_digit));
    Some((start, after[..after.len() - end.len()].parse().ok()?, end))
}
