//! A GEMM case's data, sized so that gates fall where the activations bend.

use ferrofuse::DType;

use super::{Factor, Form, GemmCase};
use crate::Random;

/// One operand. A 16-bit one has only `values`, and a quantised one has those of the rest that its format stores.
/// If FP8, MXFP4 or INT4 gate and up are given whole, the gate holds both, and up is not used.
#[derive(Clone, Default)]
pub struct Matrix {
    /// Not yet rounded.
    pub values: Vec<f32>,
    pub codes: Vec<u8>,
    /// Row-major, whatever the case's layout.
    pub scales: Vec<u8>,
    /// As the call is given them: divisors, if the case divides.
    pub globals: Vec<f32>,
    /// FP8's or INT4's scales, already rounded to their type.
    pub factors: Vec<f32>,
    /// INT4's packed values and zero points.
    pub words: Vec<i32>,
    pub zero_points: Vec<i32>,
}

#[derive(Clone)]
pub struct Inputs {
    /// A, gate and up. A linear layer's weights are the gate, and its up is empty.
    pub operands: [Matrix; 3],
    pub alphas: [Vec<f32>; 2],
    pub offsets: Vec<i32>,
    /// These three are not yet rounded, and are empty if the case does not have them.
    pub biases: [Vec<f32>; 2],
    pub residual: Vec<f32>,
    pub norm_weight: Vec<f32>,
}

impl Inputs {
    pub(super) fn new(case: &GemmCase) -> Self {
        let (mut random, [_, n, k]) = (Random::new(case.seed), case.sizes);
        let mut a = Matrix::new(case, true, case.rows() * k, 1.0, &mut random);
        let spread = 2.0 / (k as f32).sqrt();
        let counts = [case.pairs() * n * k, if case.is_linear { 0 } else { case.pairs() * n * k }];
        let [gate, mut up] = counts.map(|count| Matrix::new(case, false, count, spread, &mut random));
        if case.packing.is_whole() {
            up.globals.clone_from(&gate.globals);
        }
        let mut alpha = |_| (0.5 + random.unit()) * random.pick(&[1.0, 1.0, -1.0]);
        let alphas = [(); 2].map(|()| (0..case.factor_len(case.alphas, false)).map(&mut alpha).collect());
        let offsets = if let Form::Grouped(offsets) = &case.form { offsets.clone() } else { Vec::new() };
        let biases = [0, 1].map(|side| random.normals(case.bias(side).map_or(0, |it| it.1.unwrap_or(1) * n)));
        let residual = random.normals(case.residual_type().map_or(0, |_| case.rows() * n));
        let mut norm_weight = Vec::new();
        if let Some(norm) = case.norm {
            norm_weight.extend(random.normals(k).iter().map(|x| 1.0 + 0.4 * x - norm.offset));
            // Rows of very different sizes show a factor that went to the wrong row. The small ones show eps.
            for row in a.values.chunks_mut(k.max(1)) {
                let size = (9.0 * random.unit() - 4.0).exp2();
                row.iter_mut().for_each(|x| *x *= size);
            }
        }
        Self { operands: [a, gate, up], alphas, offsets, biases, residual, norm_weight }
    }
}

impl Matrix {
    /// `count` elements with a standard deviation near `spread`, global scale included.
    fn new(case: &GemmCase, is_a: bool, count: usize, spread: f32, random: &mut Random) -> Self {
        if let Some(quantized) = case.quantized(usize::from(!is_a)) {
            return quantized.random(spread, random);
        }
        if (if is_a { case.types.0 } else { case.types.1 }) != DType::Nvfp4 {
            return Self {
                values: random.normals(count).iter().map(|x| x * spread).collect(),
                ..Self::default()
            };
        }
        // Random codes have a deviation of about 3, and a step of 8 in a scale's byte doubles it.
        let scale = if case.globals == Factor::Absent { spread / 3.0 } else { 160.0 };
        let middle = (56.0 + 8.0 * scale.log2()).clamp(13.0, 114.0) as u8;
        let scales = random.bytes(count / 16).iter().map(|byte| middle - 12 + byte % 25).collect();
        let mut global = |_| {
            let global = spread / (3.0 * scale) * (0.5 + random.unit());
            if case.divides { 1.0 / global } else { global }
        };
        let globals = (0..case.factor_len(case.globals, is_a)).map(&mut global).collect();
        Self { codes: random.bytes(count / 2), scales, globals, ..Self::default() }
    }

    /// Sets every element to zero, and every scale to one.
    pub fn clear(&mut self) {
        self.values.fill(0.0);
        self.codes.fill(0);
        self.scales.fill(0x38);
    }

    /// Sets every `step`th element to the value of an e2m1 `code`.
    pub fn set_every(&mut self, step: usize, code: u8) {
        let value = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code)];
        self.values.iter_mut().step_by(step).for_each(|element| *element = value);
        for index in (0..2 * self.codes.len()).step_by(step) {
            let (byte, shift) = (&mut self.codes[index / 2], index % 2 * 4);
            *byte = *byte & (0xF0 >> shift) | code << shift;
        }
    }
}
