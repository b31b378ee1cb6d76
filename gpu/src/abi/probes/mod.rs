//! The interface of the probes: small kernels that the tests run on both a GPU and the simulator.

pub mod kernels;

use super::TensorMap;

/// The names of probes start with this, and the library does not list them.
pub const PREFIX: &str = "probe_";
/// Threads in a CTA: one warpgroup.
pub const THREADS: u32 = 128;
/// CTAs in the grid: one cluster, where the probe needs one.
pub const BLOCKS: u32 = 2;
/// The most records that a thread makes.
pub const RECORDS: u32 = 96;
/// The size of the input, of the scratch buffer, and of a CTA's shared memory.
pub const BYTES: u32 = 32 * 1024;
/// [`Record::places`] for a value that is not a float.
pub const BITS: u32 = u32::MAX;

params! {
    pub struct ProbeParams {
        /// The input as a tensor of rank 3, and of rank 4; and the scratch buffer, of rank 3.
        pub maps: [TensorMap; 3],
        pub input: u64,
        pub scratch: u64,
        /// `[RECORDS][BLOCKS * THREADS]` records, zeroed.
        pub records: u64,
        /// For the operands of `wgmma`, with addresses counted from the start of shared memory.
        pub descriptors: [u64; 2],
        /// The first two coordinates of a box to load, and of one to store.
        pub corners: [[u32; 2]; 2],
        /// At most a quarter of [`BYTES`].
        pub box_bytes: u32,
        /// A [`Dtype`](super::Dtype).
        pub dtype: u32,
        /// Whether `wgmma` takes A from registers.
        pub a_in_registers: u32,
        pub b_transposed: u32,
        /// The error allowed in a sum of products.
        pub tolerance: f32,
        pub padding: [u32; 13],
    }

    /// A result, and how closely GPU and simulator must agree on it.
    pub struct Record {
        pub value: u32,
        /// The probe's source line that made it.
        pub line: u32,
        /// Floats may differ by this many units in the last place...
        pub places: u32,
        /// ...or by this much.
        pub absolute: f32,
    }
}
