//! Safetensors files: finding a `FILE:NAME`, reading only that tensor, and writing results.

mod companions;
mod locate;
mod output;

pub use companions::{Ignored, Role};
pub use ferrofuse_model::checkpoint::{Checkpoint, Stored};
pub use locate::{Found, locate};
pub use output::{Entry, Output};
