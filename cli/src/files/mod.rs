//! Safetensors files: finding a `FILE:NAME`, reading only that tensor, and writing results.

mod archive;
mod output;
mod stored;

pub use archive::{Archive, locate};
pub use output::{Entry, Output};
pub use stored::Stored;
