//! What the tests are made of: the harness, guarded tensors, and a case type for each operation.
//!
//! The tests themselves are in `tests/suite`.

pub mod attention;
pub mod dual_gemm;
mod floats;
mod halves;
mod harness;
pub mod layer;
pub mod merge;
mod operation;
pub mod quantize;
pub mod quantize_fp8;
mod random;
pub mod route;
mod target;
mod tensor;
mod watch;
mod workspace;

pub use floats::{FLOAT_TYPES, FloatTensor, Floats};
pub use halves::{HALF_TYPES, HalfTensor, Halves};
pub use harness::{Outcome, Suite, check_all, skip};
pub use operation::{Action, Case, Loaded, check_cases, every, passes, same};
pub use random::Random;
pub use target::{SIMULATED_PATHS, Target};
pub use tensor::{Layout, Tensor, is_poison, poison, view};
pub use watch::case as watched;

/// The multiply-adds that one case's reference may cost. Beyond that it evaluates a sample.
const REFERENCE_WORK: usize = 20_000_000;

/// Registers functions as tests named after their module and themselves:
/// `register!(suite.each_path: first, second)`.
#[macro_export]
macro_rules! register {
    ($suite:ident.$how:ident: $($test:ident),+ $(,)?) => {{
        $($suite.$how(&$crate::name!($test), $test);)+
    }};
}

/// A test's name: the calling module's path within `tests/suite`, then `$test`.
#[macro_export]
macro_rules! name {
    ($test:ident) => {
        format!("{}::{}", module_path!().trim_start_matches("suite::"), stringify!($test))
    };
}
