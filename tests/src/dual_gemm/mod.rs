//! Cases of the dual GEMM and of the linear layer.

mod draw;
mod expected;
mod experts;
mod inputs;
mod quantized;
mod run;
mod scheme;
mod tensors;

pub use draw::Epilogue;
pub use experts::{ExpertsCase, ExpertsInputs, ExpertsTensors};
use ferrofuse::Activation;
use ferrofuse::DType::{self, Bf16, F16, Nvfp4};
pub use inputs::{Inputs, Matrix};
pub use quantized::{Quantized, QuantizedTensors};
pub use scheme::{Format, Int4Packing, Scaling, Scheme};
pub use tensors::Tensors;

use crate::Layout;

/// The element types of A, of the weights, and of C.
pub type Types = (DType, DType, DType);

/// One set of types for each kind of kernel: 16-bit, NVFP4 weights, and NVFP4 on both sides.
pub const KINDS: [Types; 3] = [(Bf16, Bf16, Bf16), (F16, Nvfp4, F16), (Nvfp4, Nvfp4, Bf16)];

pub const ACTIVATIONS: [Activation; 3] = [Activation::Silu, Activation::GeluTanh, Activation::GptOss];

/// Every set of types that both operations take. A linear layer's C may also be f32.
pub const ALL_TYPES: [Types; 10] = [
    (F16, F16, F16),
    (Bf16, Bf16, Bf16),
    (F16, Nvfp4, F16),
    (Bf16, Nvfp4, Bf16),
    (Nvfp4, Nvfp4, F16),
    (Nvfp4, Nvfp4, Bf16),
    (F16, F16, Bf16),
    (Bf16, Bf16, F16),
    (F16, Nvfp4, Bf16),
    (Bf16, Nvfp4, F16),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    /// A and C have this leading dimension, which folds into M; the weights have none.
    Folded(usize),
    Batched(usize),
    /// With these row offsets.
    Grouped(Vec<i32>),
}

/// Where alphas or global scales come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Absent,
    Host,
    /// One for each group, if there are groups.
    Device,
}

/// How gate and up are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Apart,
    /// The halves of one tensor, given as two views. Each has NVFP4 scales of its own. The other quantised formats
    /// take this as `Apart`.
    Sliced,
    /// One tensor, given whole, with one tensor of NVFP4 scales and one global scale.
    Halves,
    /// Likewise, with gate in the even rows and up in the odd ones.
    Interleaved,
}

impl Packing {
    /// Whether the call is given one tensor.
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Halves | Self::Interleaved)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bias {
    /// `[N]`.
    Shared(DType),
    /// `[N]` for each group or batch, if the weights have those.
    Each(DType),
}

/// What a linear layer adds to its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    Absent,
    Of(DType),
    /// What C holds.
    InPlace,
}

/// The RMSNorm of A.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// The type of its weight.
    pub dtype: DType,
    pub eps: f32,
    pub offset: f32,
}

/// One call of `DualGemm` or of `Linear`.
#[derive(Clone, Debug)]
pub struct GemmCase {
    pub seed: u64,
    pub types: Types,
    /// M, N and K.
    pub sizes: [usize; 3],
    pub form: Form,
    pub alphas: Factor,
    /// The global scales of NVFP4 operands.
    pub globals: Factor,
    /// Global scales divide, as in compressed-tensors, rather than multiply.
    pub divides: bool,
    /// NVFP4 scales are in the blocked layout, padded with NaN.
    pub blocked: bool,
    pub scheme: Scheme,
    pub layout: Layout,
    /// The layout of A, C and the residual, if it is not that of the weights.
    pub row_layout: Option<Layout>,
    pub norm: Option<Norm>,
    pub batch_invariant: bool,
    /// Those of gate and up.
    pub biases: [Option<Bias>; 2],
    /// Both biases are one tensor, of the gate's kind, that is packed as the weights are.
    pub packed_bias: bool,
    pub packing: Packing,
    pub activation: Activation,
    pub limit: Option<f32>,
    /// Set by [`Self::linear`].
    pub is_linear: bool,
    pub residual: Residual,
}

impl GemmCase {
    /// A plain dual GEMM with no options.
    pub fn new(types: Types, sizes: [usize; 3]) -> Self {
        Self {
            seed: 0,
            types,
            sizes,
            form: Form::Plain,
            alphas: Factor::Absent,
            globals: Factor::Absent,
            divides: false,
            blocked: false,
            scheme: Scheme::DEFAULT,
            layout: Layout::Dense,
            row_layout: None,
            norm: None,
            batch_invariant: false,
            biases: [None; 2],
            packed_bias: false,
            packing: Packing::Apart,
            activation: Activation::Silu,
            limit: None,
            is_linear: false,
            residual: Residual::Absent,
        }
    }

    /// The grouped form, with groups of these sizes. Two rows before them and three after are in no group.
    pub fn grouped(types: Types, groups: &[usize], n: usize, k: usize) -> Self {
        let offsets: Vec<i32> =
            (0..=groups.len()).map(|end| 2 + groups[..end].iter().sum::<usize>() as i32).collect();
        Self { form: Form::Grouped(offsets), ..Self::new(types, [groups.iter().sum::<usize>() + 5, n, k]) }
    }

    /// The same operands in a linear layer, which has only the gate's weights, alpha and bias.
    #[must_use]
    pub fn linear(self) -> Self {
        let biases = [self.biases[0], None];
        let packing = Packing::Apart;
        Self {
            is_linear: true,
            activation: Activation::Silu,
            limit: None,
            packing,
            biases,
            packed_bias: false,
            ..self
        }
    }

    /// The case with a separate residual in place of C itself, so that a second run gives the first one's result.
    #[must_use]
    pub fn repeatable(self) -> Self {
        let residual =
            if self.residual == Residual::InPlace { Residual::Of(self.types.2) } else { self.residual };
        Self { residual, ..self }
    }

    /// The leading dimensions of A and C, and of the weights.
    fn leading(&self) -> (Option<usize>, Option<usize>) {
        match &self.form {
            Form::Plain => (None, None),
            Form::Folded(count) => (Some(*count), None),
            Form::Batched(count) => (Some(*count), Some(*count)),
            Form::Grouped(offsets) => (None, Some(offsets.len() - 1)),
        }
    }

    /// The rows of A and of C, through the whole batch.
    pub fn rows(&self) -> usize {
        self.leading().0.unwrap_or(1) * self.sizes[0]
    }

    /// How many pairs of weights there are.
    pub fn pairs(&self) -> usize {
        self.leading().1.unwrap_or(1)
    }

    /// Multiply-adds in one of the two products, with short sides counted as a small tile.
    pub fn work(&self) -> usize {
        (self.rows() + 16 * self.pairs())
            * self.sizes[1].next_multiple_of(64)
            * self.sizes[2].next_multiple_of(64)
    }

    /// The type of A, gate or up, its leading dimension, and its rows.
    fn operand(&self, index: usize) -> (DType, Option<usize>, usize) {
        match index {
            0 => (self.types.0, self.leading().0, self.sizes[0]),
            _ => (self.types.1, self.leading().1, self.sizes[1]),
        }
    }

    /// The type of the gate's or up's bias, and its leading dimension.
    fn bias(&self, side: usize) -> Option<(DType, Option<usize>)> {
        self.biases[if self.packed_bias { 0 } else { side }].map(|bias| match bias {
            Bias::Shared(dtype) => (dtype, None),
            Bias::Each(dtype) => (dtype, self.leading().1),
        })
    }

    fn residual_type(&self) -> Option<DType> {
        match self.residual {
            Residual::Absent => None,
            Residual::Of(dtype) => Some(dtype),
            Residual::InPlace => Some(self.types.2),
        }
    }

    /// How many values a factor has: for A, and otherwise.
    fn factor_len(&self, factor: Factor, of_a: bool) -> usize {
        match (factor, &self.form) {
            (Factor::Absent, _) => 0,
            (Factor::Device, Form::Grouped(_)) if !of_a => self.pairs(),
            _ => 1,
        }
    }
}
