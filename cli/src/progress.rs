//! Progress and an estimate for long work: a bar on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::text::say;

/// Work shorter than this shows nothing.
const QUIET: Duration = Duration::from_secs(2);
const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub struct Progress {
    doing: &'static str,
    state: Mutex<Option<Task>>,
}

struct Task {
    started: Instant,
    next_report: Duration,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new(doing: &'static str) -> Self {
        Self { doing, state: Mutex::new(None) }
    }

    /// Reports `done` of `total`. The first call starts a task's clock, and reaching the total ends the task.
    pub fn set(&self, done: u64, total: u64) {
        let mut state = self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if done >= total {
            *state = None;
            return;
        }
        let task =
            state.get_or_insert_with(|| Task { started: Instant::now(), next_report: QUIET, bar: None });
        let elapsed = task.started.elapsed();
        if elapsed < task.next_report || done == 0 {
            return;
        }
        let left = HumanDuration(elapsed.mul_f64(((total - done) as f64 / done as f64).min(1e9)));
        let estimate = format!("{}%, about {left} left", 100 * done / total);
        if io::stderr().is_terminal() {
            let bar = task.bar.get_or_insert_with(|| {
                let style =
                    ProgressStyle::with_template("{prefix} [{bar:30}] {msg}").expect("the template is valid");
                ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_prefix(self.doing)
            });
            bar.set_message(estimate);
            bar.set_position(done);
        } else {
            say!("{}: {estimate}", self.doing);
            task.next_report = elapsed + BETWEEN_LINES;
        }
    }
}
