//! Runs PTX on a CPU, and reports the faults that a GPU would only show as a wrong number.

#[cfg(target_endian = "big")]
compile_error!("the simulator reads a GPU's little-endian bytes in place");

mod chip;
mod decode;
mod error;
mod global;
mod lanes;
mod numeric;
mod options;
mod program;
mod run;
mod syntax;
mod tensor_map;

pub use chip::{BankConflict, Chip, Launch, Module, Outcome};
pub use error::{Error, Fault, Location, Report};
pub use options::{Completion, Options, Progress, ProgressCallback};
pub use tensor_map::{Swizzle, TensorMap};
