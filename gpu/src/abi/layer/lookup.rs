//! Parameters of the kernels that only follow indices.

use crate::abi::{Code, Divisor, FloatType, Matrix};

/// The most threads in a CTA of either kernel.
pub const THREADS: u32 = 256;

params! {
    pub struct EmbeddingParams {
        pub table: Matrix,
        pub out: Matrix,
        pub tokens: u64,
        pub status: u64,
        pub ctas_per_token: Divisor,
        pub vocabulary: u32,
        pub columns: u32,
        pub scale: f32,
        pub float: Code<FloatType>,
        pub unused: u32,
    }

    /// Each address but the first may be zero. The page table is there if the slots are.
    pub struct AdvanceParams {
        pub positions: u64,
        pub kv_lens: u64,
        pub slots: u64,
        pub page_table: Matrix,
        pub status: u64,
        pub page_size: Divisor,
        /// New positions must be below this, which is below 2^31.
        pub capacity: u32,
        pub batch: u32,
        pub unused: u32,
    }
}
