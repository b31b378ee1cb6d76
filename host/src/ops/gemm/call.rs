//! The one description of a GEMM, which the public builders fill in.

use super::{GateUpLayout, Operand};
use crate::ops::formats::{Names, names};
use crate::runtime::memory::Region;
use crate::{Activation, NormWeights, Scalar};

/// A GEMM as the user made it. Nothing has been checked.
#[derive(Debug)]
pub(crate) struct Gemm<'a> {
    pub a: Operand<'a>,
    /// What errors call `a`.
    pub a_names: &'static Names,
    pub norm: Option<NormWeights<'a>>,
    pub weights: Weights<'a>,
    pub c: Region<'a>,
    /// The gate's and up's. A linear layer has only the first.
    pub alphas: [Scalar<'a>; 2],
    /// The gate's and up's, where they are given apart.
    pub slot_biases: [Option<Region<'a>>; 2],
    /// A value for each row of a single tensor of weights.
    pub bias: Option<Region<'a>>,
    pub activation: Activation,
    pub limit: Option<f32>,
    pub residual: Option<Region<'a>>,
    /// Whether C is its own residual.
    pub accumulate: bool,
    pub group_offsets: Option<Region<'a>>,
    pub status: Option<Region<'a>>,
    pub batch_invariant: bool,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
pub(crate) enum Weights<'a> {
    GateAndUp([Operand<'a>; 2]),
    GateUp(Operand<'a>, GateUpLayout),
    Linear(Operand<'a>),
}

impl<'a> Gemm<'a> {
    /// A call with no options.
    pub fn new(a: Operand<'a>, weights: Weights<'a>, c: Region<'a>) -> Self {
        Self {
            a,
            a_names: names!("a"),
            norm: None,
            weights,
            c,
            alphas: [Scalar::ONE; 2],
            slot_biases: [None; 2],
            bias: None,
            activation: Activation::Silu,
            limit: None,
            residual: None,
            accumulate: false,
            group_offsets: None,
            status: None,
            batch_invariant: false,
        }
    }
}

/// Gives a builder around a [`Gemm`] the options that all GEMMs have, and makes it an operation. `$weights` is what
/// errors call its weights.
macro_rules! gemm_methods {
    ($builder:ident, $weights:literal) => {
        impl<'a> $builder<'a> {
            /// Makes the call a mixture of experts: rows `offsets[g]..offsets[g + 1]` of `a` use weights `g`.
            ///
            /// The `G + 1` offsets stay on the device. A group may be empty, and rows of `c` in no group are left as they
            /// were.
            pub fn group_offsets(mut self, offsets: impl Into<$crate::View<'a, i32>>) -> Self {
                self.0.group_offsets = Some(offsets.into().region);
                self
            }

            /// Reports bad group offsets in `status`.
            pub fn status(mut self, status: &'a $crate::Status) -> Self {
                self.0.status = Some(status.region());
                self
            }

            /// Makes a row's bits independent of how many rows there are, of its place among them, and of their values. K is
            /// then never split, so few rows on a narrow layer take longer.
            pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
                self.0.batch_invariant = batch_invariant;
                self
            }

            /// First applies an RMSNorm to each row of a 16-bit `a`, which itself is left as it is. With few rows that
            /// happens within the GEMM's kernel, and otherwise in a launch before it.
            pub fn rms_norm(mut self, weights: $crate::NormWeights<'a>) -> Self {
                self.0.norm = Some(weights);
                self
            }

            /// Loads every kernel that a call on activations and weights of these types can need, so that no later call
            /// waits for the driver's compiler.
            pub fn warm_up(
                device: &$crate::Device,
                a: $crate::DType,
                weights: $crate::DType,
            ) -> $crate::Result<()> {
                $crate::ops::gemm::warm_up(device, a, ($weights, weights))
            }
        }

        impl $crate::ops::operation::Call for $builder<'_> {
            type Problem = $crate::ops::gemm::Problem;

            fn arguments(&self) -> $crate::runtime::memory::Arguments<'_> {
                self.0.arguments()
            }

            fn check(&self) -> $crate::Result<Option<Self::Problem>> {
                self.0.check()
            }
        }

        $crate::ops::operation::operation_methods!($builder);
    };
}
pub(super) use gemm_methods;
