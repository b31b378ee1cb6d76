//! Safetensors files, sharded or not. The CLI reads its tensors through this module; it is not a stable interface.

mod archive;
pub mod memory;
mod stored;
mod weight;
mod whole;

pub use archive::Archive;
pub use stored::{Stored, transpose};
pub use weight::{FP8_BLOCK, Fp8Scaling, GlobalScale, Int4Packing, Weight, WeightFormat};
pub(crate) use whole::CONFIGS;
pub use whole::{Checkpoint, folder, same_file};
