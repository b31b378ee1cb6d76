//! Safetensors files: finding a `FILE:NAME`, reading only that tensor, and writing results.

mod locate;
mod output;

pub use ferrofuse_model::checkpoint::{Archive, Stored};
pub use locate::locate;
pub use output::{Entry, Output};
