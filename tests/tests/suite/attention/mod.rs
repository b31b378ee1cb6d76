//! Attention.

mod bad_indices;
mod extremes;
mod faults;
mod fp8;
mod heads;
mod hopper;
mod masks;
mod merge;
mod options;
mod reference;
mod serving;
mod work_list;

use ferrofuse_tests::Suite;
use ferrofuse_tests::attention::Keys;

pub fn register(suite: &mut Suite) {
    options::register(suite);
    fp8::register(suite);
    heads::register(suite);
    hopper::register(suite);
    masks::register(suite);
    faults::register(suite);
    extremes::register(suite);
    serving::register(suite);
    bad_indices::register(suite);
    merge::register(suite);
    reference::register(suite);
    work_list::register(suite);
}

/// Every way to keep keys whose lengths differ. Pages of 16 can be fetched by TMA, and pages of 5 cannot.
const UNEVEN_KEYS: [Keys; 4] = [Keys::Ragged, Keys::Cache, Keys::Paged(16), Keys::Paged(5)];
/// Query lengths that reach the decode kernel and the prefill kernel.
const DECODE_AND_PREFILL: [usize; 2] = [1, 100];
/// The single pass, and split-K.
const BOTH_ALGORITHMS: [Option<usize>; 2] = [Some(1), Some(3)];
