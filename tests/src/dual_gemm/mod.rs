//! Dual GEMM cases.

mod inputs;
mod run;

use ferrofuse::DType::{self, Bf16, F16, Nvfp4};
pub use inputs::{Inputs, Matrix};
pub use run::Tensors;

use crate::{Layout, Random};

/// The element types of A, of the weights, and of C.
pub type Types = (DType, DType, DType);

/// One set of types for each kind of kernel: 16-bit, NVFP4 weights, and NVFP4 on both sides.
pub const KINDS: [Types; 3] = [(Bf16, Bf16, Bf16), (F16, Nvfp4, F16), (Nvfp4, Nvfp4, Bf16)];

/// Every supported set of types.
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

/// One dual GEMM call.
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
    /// Gate and up are the two halves of one tensor.
    pub fused: bool,
    pub layout: Layout,
}

impl GemmCase {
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
            fused: false,
            layout: Layout::Dense,
        }
    }

    /// The grouped form, with groups of these sizes. Two rows before them and three after are in no group.
    pub fn grouped(types: Types, groups: &[usize], n: usize, k: usize) -> Self {
        let offsets: Vec<i32> =
            (0..=groups.len()).map(|end| 2 + groups[..end].iter().sum::<usize>() as i32).collect();
        Self { form: Form::Grouped(offsets), ..Self::new(types, [groups.iter().sum::<usize>() + 5, n, k]) }
    }

    /// A case with any form, types, shape and layout, of at most `most_work` (see [`Self::work`]).
    pub fn draw(seed: u64, most_work: usize) -> Self {
        let mut random = Random::new(seed);
        let (types, form) = (random.pick(&ALL_TYPES), random.range(0..=6));
        let layout =
            random.pick(&[Layout::Dense, Layout::Dense, Layout::Strided, Layout::Strided, Layout::Unaligned]);
        let step = if types.1 == Nvfp4 { random.pick(&[16, 16, 256]) } else { random.pick(&[1, 8, 8, 64]) };
        let mut most = [
            random.pick(&[8, 64, 300, 2000]),
            random.pick(&[100, 600, 5000]),
            random.pick(&[300, 1500, 8192]),
        ];
        let shaped = loop {
            let (m, k) = (random.size(most[0]), random.size(most[2]).next_multiple_of(step));
            let n = random.size(most[1]).next_multiple_of(random.pick(&[1, 8, 8]));
            let plain = Self::new(types, [m, n, k]);
            let case = match form {
                0 => Self { form: Form::Folded(random.range(1..=3)), ..plain },
                1 => Self { form: Form::Batched(random.range(1..=4)), ..plain },
                2 | 3 => {
                    let count = random.pick(&[1, 2, 3, 8, 40]);
                    let groups: Vec<usize> =
                        (0..count).map(|_| if random.one_in(4) { 0 } else { random.size(m) }).collect();
                    Self::grouped(types, &groups, n, k)
                }
                _ => plain,
            };
            if case.work() <= most_work && case.pairs() * n * k <= 8_000_000 {
                break case;
            }
            most = most.map(|size| size - size / 8);
        };
        let factors = [Factor::Absent, Factor::Host, Factor::Device];
        let (alphas, globals) = (random.pick(&factors), random.pick(&factors));
        let (divides, blocked, fused) = (random.one_in(2), random.one_in(2), random.one_in(4));
        Self { seed, alphas, globals, divides, blocked, fused, layout, ..shaped }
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

    /// How many values a factor has: for A, and otherwise.
    fn factor_len(&self, factor: Factor, of_a: bool) -> usize {
        match (factor, &self.form) {
            (Factor::Absent, _) => 0,
            (Factor::Device, Form::Grouped(_)) if !of_a => self.pairs(),
            _ => 1,
        }
    }
}
