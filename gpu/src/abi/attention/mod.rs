//! What the host and the attention kernels agree on.

pub mod kernels;
mod list;
mod mla;
mod order;
mod params;
mod split;
mod tiles;
mod window;

pub use list::{Item, Split, Tickets, WorkList};
pub use mla::MlaTile;
pub use order::{Order, Run};
pub use params::*;
pub use split::Splitting;
pub use tiles::{MmaKind, MmaTile, Phase, TASK_BYTES, WgmmaTile};
pub use window::{KeyRange, NO_CHUNKS, UNBOUNDED, Window};

use super::Dtype;

/// The most queries that a tree mask covers. A row of it is the bits of a `u64`.
pub const MOST_TREE_QUERIES: u32 = 64;

/// Threads in a CTA of the kernels that prepare, combine and merge.
pub const HELPER_THREADS: u32 = 256;
/// Shared memory of the kernel that prepares the work lists: ten 64-bit counters.
pub const PREPARE_SHARED_BYTES: u32 = 80;

/// A row's running maximum is updated only when a probability would otherwise exceed 2 to this power.
pub const RESCALE_SLACK_LOG2: u32 = 8;

/// The most keys that tensor cores add to one accumulator, give or take a tile. They then lose at most 2^-12 of it.
pub const SEGMENT_KEYS: u32 = 8192;

/// Probabilities are multiplied by 2 to this power before they are rounded to `dtype`.
///
/// A probability below 2^-25 rounds to zero in f16, so it would be missing from `P V` while it still counted in the
/// denominator. The gain moves probabilities as high in f16's range as the slack allows. bf16 has f32's range.
#[inline(always)]
pub const fn probability_gain_log2(dtype: Dtype) -> u32 {
    /// The largest power of two in f16.
    const F16_MAX_LOG2: u32 = 15;
    match dtype {
        Dtype::F16 => F16_MAX_LOG2 - RESCALE_SLACK_LOG2,
        Dtype::Bf16 => 0,
    }
}
