//! Parameters of the epilogue: how the two accumulators of a column become C.

use crate::abi::{Code, Divisor, FloatType, Matrix};

coded! {
    pub enum EpilogueKind {
        /// `silu(gate) * up`, with no bias and no limit. It is `Gated` in fewer instructions.
        Silu,
        /// Any [`Activation`] of the two slots.
        Gated,
        /// Each slot is a column of C.
        Linear,
    }
}

params! {
    /// An f32 on the device that multiplies or divides a product.
    pub struct Term {
        /// Zero if there is none.
        pub address: u64,
        /// Bytes from one group's value to the next.
        pub stride: u64,
        pub divides: u64,
    }

    /// All that scales one slot's product: alpha and the global scales.
    pub struct Factor {
        pub terms: [Term; 3],
        pub number: f32,
        /// Whether any term is present.
        pub on_device: u32,
    }

    /// A value for each column of C, which is added to one slot's product. Strides are in bytes.
    pub struct Bias {
        /// Zero if there is none.
        pub address: u64,
        pub group_stride: u64,
        pub column_stride: u32,
        pub float: Code<FloatType>,
    }

    /// `G * sigmoid(linear * G + cubic * G³) * (U + up_offset)`, where G is the gate held below `limit`, and U is up
    /// held within `±limit`.
    pub struct Activation {
        /// These two are multiplied by -log2(e), ready for `ex2`.
        pub linear: f32,
        pub cubic: f32,
        pub up_offset: f32,
        pub limit: f32,
    }

    pub struct Output {
        pub c: Matrix,
        /// Its address is zero if there is none. It may be C itself.
        pub residual: Matrix,
        /// With K split: f32 pairs of the two slots, `[splits, batches * m, columns]`, its rows 16-byte aligned.
        pub partials: Matrix,
        pub factors: [Factor; 2],
        pub biases: [Bias; 2],
        pub activation: Activation,
        /// The columns of C.
        pub n: u32,
        /// How many columns of C slot 1 lies after slot 0. It is 0 if gated, and else a multiple of the tile's columns.
        pub slot_distance: u32,
        pub kind: Code<EpilogueKind>,
        pub c_type: Code<FloatType>,
        pub residual_type: Code<FloatType>,
        pub unused: u32,
    }

    /// Where a QKV projection's heads go in place of C, and how they are rotated first. Each tensor is a matrix for each
    /// token or slot, with a row for each head.
    pub struct Heads {
        /// Its address is zero unless this is a QKV projection.
        pub q: Matrix,
        /// The first page of K and of V.
        pub caches: [Matrix; 2],
        pub page_strides: [u64; 2],
        /// The cosines and the sines, as a row of f32 for each position.
        pub angles: [Matrix; 2],
        /// A position for each token, or zero if nothing rotates.
        pub positions: u64,
        pub slots: u64,
        pub status: u64,
        pub position_count: u32,
        pub slot_count: u32,
        pub page_size: Divisor,
        pub head_dim: Divisor,
        pub q_heads: u32,
        pub kv_heads: u32,
    }
}

impl Bias {
    #[inline(always)]
    pub const fn at(&self, group: u32, column: u32) -> u64 {
        self.address + group as u64 * self.group_stride + column as u64 * self.column_stride as u64
    }
}
