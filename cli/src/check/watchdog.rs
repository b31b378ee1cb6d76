//! Ends `check` with a message when a case never finishes. Nothing but the process's end can stop a kernel that hangs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::text::say;

/// Runs `case`, and ends the process with status 1 if that takes longer than `limit`.
pub fn within<T>(limit: Option<Duration>, name: &str, case: impl FnOnce() -> T) -> T {
    let Some(limit) = limit else { return case() };
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                say!("error: `{name}` has not finished after {limit:?}, so one of its kernels seems to hang");
                say!("If the machine is only slow or busy, raise `--timeout`.");
                // An ordinary exit runs the driver's handlers, which may wait for the kernel.
                signal_hook::low_level::exit(1);
            }
        });
        // Its drop wakes the thread, even after a panic.
        let _running = running;
        case()
    })
}
