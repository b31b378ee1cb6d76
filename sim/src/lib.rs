//! Runs PTX on a CPU, and reports the faults that a GPU would only show as a wrong number: races, missing waits
//! and fences, deadlocks, stray accesses and uses of memory that nothing wrote.
//!
//! It knows PTX for `sm_80`, `sm_90a`, `sm_100a` and `sm_120a`, and nothing of what a kernel is for.
//!
//! ```
//! use ferrofuse_sim::{Chip, Error, Fault, Launch, Module, Options};
//!
//! let module = Module::parse(
//!     ".target sm_80
//!     .entry count(.param .u64 out) {
//!         .reg .b64 address;
//!         ld.param.u64 address, [out];
//!         mad.wide.u32 address, %tid.x, 1, address;
//!         st.global.u8 [address], %tid.x;
//!     }",
//! )?;
//! let chip = Chip::new(Options::default());
//! let (out, mut bytes) = (chip.allocate(4)?, [0; 4]);
//! let run = |threads| chip.launch(&module, &Launch::new([1, 1, 1], [threads, 1, 1], &out.to_le_bytes()));
//!
//! run(4)?;
//! chip.read(out, &mut bytes)?;
//! assert_eq!(bytes, [0, 1, 2, 3]);
//!
//! let Err(Error::Fault(report)) = run(5) else { panic!("one thread has no byte") };
//! assert_eq!((report.fault, report.thread), (Fault::OutOfBounds, [4, 0, 0]));
//! # Ok::<(), Error>(())
//! ```

#![warn(missing_docs)]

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
mod queued;
mod races;
mod run;
mod syntax;
mod tensor_map;

pub use chip::{BankConflict, Chip, Launch, Module, Outcome};
pub use error::{Error, Fault, Location, Report};
pub use options::{Completion, Options, Progress, ProgressCallback};
pub use races::Event;
pub use tensor_map::{Swizzle, TensorMap};

/// Locks a mutex, even if a thread panicked while holding it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
