//! Removing temporary files when a signal ends the process.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io, mem, ptr, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Every temporary path so far. The names are random, so one that is gone again needs no taking off the list.
static TEMPORARY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Creates a temporary file or folder that is removed on Ctrl-C, SIGTERM, SIGHUP or SIGQUIT too.
pub fn removed_on_signal<T: AsRef<Path>>(create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    // The watcher takes this lock and never gives it back, so no path can exist without its knowing.
    let mut paths = TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner);
    if paths.is_empty() {
        watch()?;
    }
    let created = create()?;
    paths.push(created.as_ref().to_owned());
    Ok(created)
}

/// Runs `change` on temporary files, unless a signal has begun to remove them. Then it never returns.
pub fn unless_signalled<T>(change: impl FnOnce() -> T) -> T {
    let _paths = TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner);
    change()
}

fn watch() -> io::Result<()> {
    let wanted = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGXFSZ];
    let mut signals = Signals::new(wanted.into_iter().filter(|&signal| !is_ignored(signal)))?;
    thread::Builder::new().spawn(move || {
        // Once SIGXFSZ is caught, a write past `ulimit -f` fails like any other.
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) {
            let paths = TEMPORARY.lock().unwrap_or_else(PoisonError::into_inner);
            for path in paths.iter() {
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            }
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}

/// `nohup`, and a shell's background jobs, start with some signals ignored, and must stay that way.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
