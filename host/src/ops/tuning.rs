//! Overrides of the planners' choices, for measuring alternatives.
//!
//! With the `tuning` feature, `FERROFUSE_TUNE` holds comma-separated `name=value` pairs. Without it there
//! are no overrides, and all of this compiles to nothing.

use crate::Kernel;

fn text(name: &str) -> Option<String> {
    if !cfg!(feature = "tuning") {
        return None;
    }
    let all = std::env::var("FERROFUSE_TUNE").ok()?;
    all.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
}

/// The override of a number.
pub(crate) fn number(name: &str) -> Option<u32> {
    text(name)?.parse().ok()
}

/// Whether the planner may choose `value` for `name`.
pub(crate) fn allows(name: &str, value: u32) -> bool {
    number(name).is_none_or(|wanted| wanted == value)
}

/// Whether the planner may choose `kernel`: `kernel=` gives parts of names, separated by `|`.
pub(crate) fn allows_kernel(kernel: &Kernel) -> bool {
    text("kernel").is_none_or(|parts| parts.split('|').any(|part| kernel.name().contains(part)))
}
