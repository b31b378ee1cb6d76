//! Knows what is running, so that a hang or a fault on the GPU names its suspects.
//!
//! A stray access poisons the whole process's context, so every running test then fails alike; and a hung
//! kernel never returns. Either way, the cases in flight are printed once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::Outcome;

struct Running {
    thread: ThreadId,
    test: String,
    case: String,
    since: Instant,
}

static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());
static FAULTED: AtomicBool = AtomicBool::new(false);

fn running() -> MutexGuard<'static, Vec<Running>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes this thread off the list when dropped, also after a panic.
struct Listed;

impl Drop for Listed {
    fn drop(&mut self) {
        running().retain(|entry| entry.thread != thread::current().id());
    }
}

/// Runs a test, listed under `name` while it does.
pub(crate) fn test(name: &str, test: impl FnOnce() -> Outcome) -> Outcome {
    let (thread, since) = (thread::current().id(), Instant::now());
    running().push(Running { thread, test: name.to_owned(), case: String::new(), since });
    let _listed = Listed;
    test().inspect_err(note_fault)
}

/// Runs one case of this thread's test. A failure gets `description` in front.
pub fn case<T>(mut description: String, run: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    // Thousands of lengths or offsets would bury the rest.
    if description.len() > 1000 {
        description.replace_range(400..description.len() - 500, " ... ");
    }
    if let Some(entry) = running().iter_mut().find(|entry| entry.thread == thread::current().id()) {
        (entry.case, entry.since) = (description.clone(), Instant::now());
    }
    run().inspect_err(note_fault).map_err(|error| error.context(description))
}

pub(crate) fn gpu_faulted() -> bool {
    FAULTED.load(Ordering::Relaxed)
}

fn note_fault(error: &anyhow::Error) {
    // The driver's codes for an illegal address, a timeout, and the other exceptions that end a context.
    let fatal = matches!(
        error.downcast_ref(),
        Some(ferrofuse::Error::Driver { code: 700 | 702 | 710 | 714..=719, .. })
    );
    if fatal && !FAULTED.swap(true, Ordering::Relaxed) {
        print_running(&format!("the GPU faulted ({error:#})"));
    }
}

fn print_running(event: &str) {
    let line =
        |entry: &Running| format!("  {} for {:.1?}: {}\n", entry.test, entry.since.elapsed(), entry.case);
    eprint!("{event}, while these ran:\n{}", running().iter().map(line).collect::<String>());
}

/// Ends the process if one case takes longer than `limit`.
pub(crate) fn abort_hangs(limit: Duration) {
    thread::spawn(move || {
        while running().iter().all(|entry| entry.since.elapsed() < limit) {
            thread::sleep(Duration::from_secs(1));
        }
        print_running(&format!("a case has taken more than {limit:?} (FERROFUSE_TIMEOUT)"));
        // An orderly exit would wait for the hung kernel.
        std::process::abort();
    });
}
