//! Models on the Hugging Face hub, kept in the cache that `huggingface_hub` uses, so that each is downloaded once.
//!
//! The `hf-hub` crate is not used: it brings an async runtime and a large C library, both slow to build.

mod client;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use client::{Client, Remote};

use crate::error::{Error, Result, refuse};

/// One commit of a model's main branch.
pub(crate) struct Repository {
    id: String,
    /// The model's folder in the cache. It holds `blobs/ETAG`, links to them in `snapshots/COMMIT/`, and `refs/main`.
    folder: PathBuf,
    commit: String,
    /// The client, or else why only the cache is used.
    client: std::result::Result<Client, String>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// A folder that an environment variable names, in which `~` is the user's home.
fn folder(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
}

fn home() -> Result<PathBuf> {
    let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    home.ok_or_else(|| Error::Io("there is no folder for the hub's cache; set HF_HOME".to_owned()))
}

fn token() -> Option<String> {
    let stored = || fs::read_to_string(folder("HF_TOKEN_PATH").or(Some(home().ok()?.join("token")))?).ok();
    Some(variable("HF_TOKEN").or_else(stored)?.trim().to_owned()).filter(|token| !token.is_empty())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Whether this can stand as it is in both a path and an address.
fn is_plain(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(allowed)
}

/// Writes a file in the cache, whole or not at all.
fn write(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension(std::process::id().to_string());
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}

impl Repository {
    pub fn is_id(text: &str) -> bool {
        text.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name))
    }

    /// Asks the hub for the newest commit. If the hub cannot be asked, it takes the one in the cache.
    pub fn open(id: &str) -> Result<Self> {
        let cache = folder("HF_HUB_CACHE").map_or_else(|| Ok::<_, Error>(home()?.join("hub")), Ok)?;
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let reference = folder.join("refs/main");
        let cached =
            fs::read_to_string(&reference).ok().map(|it| it.trim().to_owned()).filter(|it| is_plain(it));
        let repository = |commit, client| Self { id: id.to_owned(), folder: folder.clone(), commit, client };

        if is_offline() {
            let Some(commit) = cached else {
                refuse!(
                    "`{id}` is not a folder, nor in the cache {}, and HF_HUB_OFFLINE is set",
                    cache.display()
                )
            };
            return Ok(repository(commit, Err("HF_HUB_OFFLINE is set".to_owned())));
        }
        let client =
            Client::new(&variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()), id, token());
        match (client.describe("main", "config.json"), cached) {
            (Ok(Some(Remote { commit, .. })), cached) => {
                let repository = repository(commit, Ok(client));
                if cached.as_ref() != Some(&repository.commit) {
                    write(&reference, &repository.commit).map_err(|why| repository.unwritable(why))?;
                }
                Ok(repository)
            }
            (Ok(None), _) => {
                refuse!("`{id}` is not a folder, and {client} has no such model with a config.json")
            }
            (Err(why), Some(commit)) => Ok(repository(commit, Err(why.to_string()))),
            (Err(Error::Io(why)), None) => Err(Error::Io(format!("`{id}` is not a folder, and {why}"))),
            (Err(why), None) => refuse!("`{id}` is not a folder, and {why}"),
        }
    }

    /// The path in the cache of each of these files that the model has. Those not yet there are downloaded.
    pub fn files(&self, names: &[&Path], progress: &mut dyn FnMut(u64, u64)) -> Result<Vec<Option<PathBuf>>> {
        let snapshot = self.folder.join("snapshots").join(&self.commit);
        let mut wanted = Vec::new();
        for name in names {
            let Some(name) = name.to_str().filter(|name| is_plain(name)) else {
                refuse!("{self} names the file `{}`, which is not a plain file name", name.display())
            };
            if let (Ok(client), false) = (&self.client, snapshot.join(name).is_file()) {
                wanted.extend(client.describe(&self.commit, name)?.map(|remote| (client, name, remote)));
            }
        }
        let (mut done, total) = (0, wanted.iter().fold(0u64, |total, it| total.saturating_add(it.2.size)));
        for (client, name, remote) in wanted {
            self.download(client, &remote, &snapshot.join(name), &mut |bytes| progress(done + bytes, total))?;
            done += remote.size;
        }
        Ok(names.iter().map(|name| Some(snapshot.join(name)).filter(|path| path.is_file())).collect())
    }

    fn download(
        &self,
        client: &Client,
        remote: &Remote,
        link: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let unwritable = |why| self.unwritable(why);
        let blob = self.folder.join("blobs").join(&remote.etag);
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        for folder in [blob.parent(), link.parent(), Some(&locks)].into_iter().flatten() {
            fs::create_dir_all(folder).map_err(unwritable)?;
        }
        // Python's client takes the same lock.
        let lock = File::create(locks.join(format!("{}.lock", remote.etag))).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        if !blob.is_file() {
            let partial = blob.with_added_extension("incomplete");
            let mut file = File::options().create(true).append(true).open(&partial).map_err(unwritable)?;
            client.complete(remote, &mut file, progress)?;
            file.sync_all().and_then(|()| fs::rename(partial, &blob)).map_err(unwritable)?;
        }
        progress(remote.size);
        match std::os::unix::fs::symlink(Path::new("../../blobs").join(&remote.etag), link) {
            Err(why) if why.kind() != io::ErrorKind::AlreadyExists => {
                fs::rename(blob, link).map_err(unwritable)
            }
            _ => Ok(()),
        }
    }

    fn unwritable(&self, why: io::Error) -> Error {
        Error::Io(format!(
            "cannot write to the hub's cache, {}: {why}; HF_HOME moves it",
            self.folder.display()
        ))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.client {
            Ok(_) => write!(f, "`{}`", self.id),
            Err(why) => write!(f, "the cached copy of `{}` ({why})", self.id),
        }
    }
}

// This is not derived, so that it never shows the token.
impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} at {}", self.commit)
    }
}
