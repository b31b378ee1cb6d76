//! Refusing work that the host's memory cannot hold, before the system ends the process for it.

use std::fs;

use crate::error::{Error, Result};

/// Fails unless `bytes` more are to be had. Sizes are floats, so that absurd ones cannot wrap.
pub fn require(bytes: f64, what: &str) -> Result<()> {
    let free =
        [system(), control_group(), address_space()].into_iter().flatten().fold(isize::MAX as f64, f64::min);
    if bytes > free {
        let (needed, free) = (in_words(bytes), in_words(free));
        return Err(Error::OutOfMemory(format!(
            "not enough memory: {what} needs {needed}, and {free} is available"
        )));
    }
    Ok(())
}

/// A size in MiB or GiB.
pub fn in_words(bytes: f64) -> String {
    let mebibytes = bytes / f64::from(1 << 20);
    if mebibytes < 1024.0 { format!("{mebibytes:.1} MiB") } else { format!("{:.1} GiB", mebibytes / 1024.0) }
}

/// The number after `label`, at the start of a line of the file.
fn reading(path: &str, label: &str) -> Option<f64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn system() -> Option<f64> {
    Some(1024.0 * reading("/proc/meminfo", "MemAvailable:")?)
}

/// What a container's limit leaves. Cached files give way, so only anonymous memory counts as used.
fn control_group() -> Option<f64> {
    Some(reading("/sys/fs/cgroup/memory.max", "")? - reading("/sys/fs/cgroup/memory.stat", "anon ")?)
}

/// What `ulimit -v` leaves.
fn address_space() -> Option<f64> {
    Some(
        reading("/proc/self/limits", "Max address space")?
            - 1024.0 * reading("/proc/self/status", "VmSize:")?,
    )
}
