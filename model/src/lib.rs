//! Reads Hugging Face checkpoints.

#![warn(missing_docs)]

#[doc(hidden)]
pub mod checkpoint;
mod error;

pub use error::{Error, Result};
