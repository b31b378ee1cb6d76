//! Random GEMM cases.

use ferrofuse::Activation;
use ferrofuse::DType::{F32, Nvfp4};

use super::{ACTIVATIONS, ALL_TYPES, Bias, Factor, Form, GemmCase, Norm, Packing, Residual};
use crate::{FLOAT_TYPES, Layout, Random};

/// The kinds of work that a kernel may have to do around its main loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Epilogue {
    Silu,
    /// Any activation, with a limit and both biases.
    Gated,
    /// With a bias and a residual.
    Linear,
    /// Likewise, to f32.
    LinearF32,
    /// `Gated` or `Linear`, after a norm unless A is quantised.
    Normalised,
}

impl Epilogue {
    pub const ALL: [Self; 5] = [Self::Silu, Self::Gated, Self::Linear, Self::LinearF32, Self::Normalised];
}

impl GemmCase {
    /// A case with any operation, options, form, types, shape and layout, of at most `most_work` (see [`Self::work`]).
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
        let (divides, blocked) = (random.one_in(2), random.one_in(2));
        let row_layout = random.maybe(6, &[Layout::Dense, Layout::Strided, Layout::Unaligned]);
        let batch_invariant = random.one_in(6);
        let bare =
            Self { seed, alphas, globals, divides, blocked, layout, row_layout, batch_invariant, ..shaped };

        // Each of the epilogue's options may be left out.
        let mut case = bare.with_epilogue(random.pick(&Epilogue::ALL));
        if random.one_in(3) {
            case.limit = None;
        }
        if random.one_in(3) {
            case.residual = Residual::Absent;
        }
        if random.one_in(2) {
            case.packed_bias = false;
            case.biases = case.biases.map(|bias| bias.filter(|_| random.one_in(2)));
        }
        case
    }

    /// The case with all the options of `epilogue` in place of its own. The seed decides their values.
    #[must_use]
    pub fn with_epilogue(self, epilogue: Epilogue) -> Self {
        let mut random = Random::new(!self.seed);
        let bias = |_| {
            let dtype = random.pick(&FLOAT_TYPES);
            Some(random.pick(&[Bias::Shared(dtype), Bias::Each(dtype)]))
        };
        let biases = [(); 2].map(bias);
        let packing = random.pick(&[Packing::Apart, Packing::Sliced, Packing::Halves, Packing::Interleaved]);
        let (a, weights, c) = self.types;
        let gated = Self {
            types: (a, weights, if c == F32 { random.pick(&crate::HALF_TYPES) } else { c }),
            norm: None,
            biases,
            packed_bias: packing.is_whole() && random.one_in(2),
            packing,
            activation: random.pick(&ACTIVATIONS),
            limit: Some(random.pick(&[1.5, 3.0])),
            is_linear: false,
            residual: Residual::Absent,
            ..self
        };
        let residual = random.maybe(2, &FLOAT_TYPES).map_or(Residual::InPlace, Residual::Of);
        let linear = Self { residual, ..gated.clone().linear() };
        match epilogue {
            Epilogue::Silu => Self {
                activation: Activation::Silu,
                limit: None,
                biases: [None; 2],
                packed_bias: false,
                ..gated
            },
            Epilogue::Gated => gated,
            Epilogue::Linear => linear,
            Epilogue::LinearF32 => Self { types: (a, weights, F32), ..linear },
            Epilogue::Normalised => {
                // The weight mostly has A's type, as in a checkpoint, which lets a kernel fold the norm in.
                let (dtype, eps) = (random.maybe(3, &FLOAT_TYPES).unwrap_or(a), random.pick(&[1e-6, 0.05]));
                let norm = crate::HALF_TYPES.contains(&a).then_some(Norm {
                    dtype,
                    eps,
                    offset: random.pick(&[0.0, 1.0]),
                });
                Self { norm, ..if random.one_in(2) { gated } else { linear } }
            }
        }
    }
}
