//! Cases for the QKV projection.

use anyhow::Result;
use ferrofuse::reference::{self, Pick, Values, nvfp4};
use ferrofuse::{DType, Nvfp4, Operand, Plan, QkvProjection, Stream};

use super::rope::AngleTensors;
use super::{Angles, Cache, Norm, Table, is_below, is_unwritten, rows_of};
use crate::dual_gemm::{self, Format, GemmCase};
use crate::{
    Action, Case, FLOAT_TYPES, FloatTensor, Floats, HALF_TYPES, HalfTensor, Halves, Layout, Outcome,
    REFERENCE_WORK, Random, Tensor, act, any_float, passes, same, set, typed,
};

/// One projection.
#[derive(Clone, Debug)]
pub struct QkvCase {
    pub seed: u64,
    pub dtype: DType,
    /// Whether the weights are NVFP4.
    pub quantized: bool,
    /// Or else any other format of the weights. K is then a multiple of 128.
    pub format: Option<Format>,
    pub tokens: usize,
    pub k: usize,
    /// `[Hq, Hkv, D]`.
    pub heads: [usize; 3],
    pub cache: Cache,
    /// Those of x, of Q and of K. The last two come together.
    pub norms: [Option<Norm>; 3],
    pub bias: Option<DType>,
    pub table: Option<Table>,
    pub layout: Layout,
}

#[derive(Clone)]
pub struct QkvInputs {
    pub x: Vec<f32>,
    pub weights: Vec<f32>,
    pub norms: [Vec<f32>; 3],
    pub bias: Vec<f32>,
    pub angles: Option<Angles>,
    pub slots: Vec<i32>,
}

pub struct QkvTensors {
    x: HalfTensor,
    dense: HalfTensor,
    /// The codes and the scales of NVFP4 weights.
    packed: [Tensor<u8>; 2],
    /// The linear layer that holds weights of any other format.
    formatted: Option<(GemmCase, dual_gemm::Tensors)>,
    norms: [Option<FloatTensor>; 3],
    bias: Option<FloatTensor>,
    angles: Option<AngleTensors>,
    slots: Tensor<i32>,
    /// Q and the two caches.
    outputs: [HalfTensor; 3],
}

/// That of NVFP4 weights.
const GLOBAL_SCALE: f32 = 1.0 / 256.0;

impl QkvCase {
    /// A layer of Llama: with a norm and a rotation, and a paged cache.
    pub fn new(dtype: DType, [tokens, k]: [usize; 2], heads: [usize; 3]) -> Self {
        Self {
            seed: 0,
            dtype,
            quantized: false,
            format: None,
            tokens,
            k,
            heads,
            cache: Cache::Paged { pages: tokens.div_ceil(16) + 1, page_size: 16 },
            norms: [Some(Norm::new(dtype)), None, None],
            bias: None,
            table: Some(Table::new(heads[2])),
            layout: Layout::Dense,
        }
    }

    pub fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let (dtype, quantized, most) =
            (random.pick(&HALF_TYPES), random.one_in(6), random.pick(&[8, 32, 90]));
        let head_dim = random.maybe(2, &[64, 128]).unwrap_or(8 * random.size(20));
        let (tokens, unit) = (random.size(most), if quantized { 16 } else { random.pick(&[64, 64, 8, 1]) });
        let present = [!random.one_in(3), random.one_in(3)];
        Self {
            seed,
            dtype,
            quantized,
            format: None,
            tokens,
            k: unit * random.size(320 / unit),
            heads: [random.range(1..=5), random.range(1..=2), head_dim],
            cache: Cache::draw(tokens, random),
            norms: [0, 1, 1].map(|index| present[index].then(|| Norm::draw(dtype, random))),
            bias: random.maybe(2, &FLOAT_TYPES),
            table: (!random.one_in(5)).then(|| Table::draw(head_dim, random)),
            layout: random.pick(&[Layout::Dense, Layout::Strided]),
        }
    }

    /// The rows of the weights.
    fn n(&self) -> usize {
        (self.heads[0] + 2 * self.heads[1]) * self.heads[2]
    }

    /// A linear layer whose weights are this case's, if they have a `format`.
    fn formatted(&self) -> Option<GemmCase> {
        let dense = GemmCase::new((self.dtype, self.dtype, self.dtype), [1, self.n(), self.k]);
        Some(GemmCase { seed: self.seed, layout: self.layout, ..dense }.linear().in_format(self.format?))
    }

    fn norm_len(&self, index: usize) -> usize {
        if index == 0 { self.k } else { self.heads[2] }
    }

    /// The reference for these tokens alone, all of which have good indices.
    fn expected(&self, inputs: &QkvInputs, tokens: &[usize]) -> Result<reference::ExpectedQkv> {
        let x = rows_of(&Halves::new(self.dtype, &inputs.x), self.k, tokens);
        let dense = Halves::new(self.dtype, &inputs.weights);
        let packed =
            self.quantized.then(|| nvfp4::quantize(&inputs.weights, Some(GLOBAL_SCALE))).transpose()?;
        let weights = packed
            .as_ref()
            .map_or(dense.values(), |it| Values::Nvfp4 { codes: &it.codes, scales: &it.scales });
        let formatted = self.formatted().map(|case| (case.inputs(), case));
        let stored = formatted.as_ref().map(|(inputs, case)| case.quantized_values(inputs, 1)).transpose()?;
        let weights = stored.flatten().unwrap_or(weights);
        let positions = inputs.angles.iter().flat_map(|it| tokens.iter().map(|&token| it.positions[token]));
        let positions: Vec<i32> = positions.collect();
        let [norm, q_norm, k_norm] =
            [0, 1, 2].map(|index| self.norms[index].map(|it| it.on_host(&inputs.norms[index])));

        let mut projection =
            reference::QkvProjection::new(x.values(), weights, [tokens.len(), self.k], self.heads);
        set!(
            projection
                .alpha(self.quantized.then_some(&[GLOBAL_SCALE][..]))
                .bias(self.bias.map(|_| &inputs.bias[..]))
                .rms_norm(norm)
        );
        if let Some((q_norm, k_norm)) = q_norm.zip(k_norm) {
            projection = projection.qk_norm(q_norm, k_norm);
        }
        if let Some((table, angles)) = self.table.zip(inputs.angles.as_ref()) {
            projection = projection.rope(table.on_host(angles), &positions);
        }
        Ok(projection.evaluate(Pick::Sample(1 + REFERENCE_WORK / (self.n() * self.k).max(1)))?)
    }
}

impl Case for QkvCase {
    type Inputs = QkvInputs;
    type Tensors = QkvTensors;
    /// Q and the two caches.
    type Outputs = [Halves; 3];

    fn seed(&self) -> u64 {
        self.seed
    }

    fn inputs(&self) -> QkvInputs {
        let (random, spread) = (&mut Random::new(self.seed), (self.k as f32).sqrt().recip());
        let row = |_| {
            let size = random.pick(&[0.1, 1.0, 6.0]);
            random.normals(self.k).into_iter().map(move |value| size * value)
        };
        QkvInputs {
            x: (0..self.tokens).flat_map(row).collect(),
            weights: random.normals(self.n() * self.k).into_iter().map(|value| spread * value).collect(),
            norms: [0, 1, 2].map(|index| {
                self.norms[index].map_or(Vec::new(), |it| it.values(self.norm_len(index), random))
            }),
            bias: self
                .bias
                .map_or(Vec::new(), |dtype| Floats::new(dtype, &random.normals(self.n())).to_f32()),
            angles: self.table.map(|table| table.values(self.tokens, random)),
            slots: self.cache.assign(self.tokens, random),
        }
    }

    fn tensors(&self) -> QkvTensors {
        let (random, [q_heads, kv_heads, head_dim], layout) =
            (&mut Random::new(self.seed), self.heads, self.layout);
        let cache = self.cache.shape(kv_heads, head_dim);
        QkvTensors {
            x: HalfTensor::input(self.dtype, &[self.tokens, self.k], layout, random),
            dense: HalfTensor::input(self.dtype, &[self.n(), self.k], layout, random),
            formatted: self.formatted().map(|case| (case.clone(), case.tensors())),
            packed: [2, 16].map(|per_byte| Tensor::input(&[self.n(), self.k / per_byte], layout, random)),
            norms: [0, 1, 2]
                .map(|index| self.norms[index].map(|it| it.tensor(self.norm_len(index), layout, random))),
            bias: self.bias.map(|dtype| FloatTensor::input(dtype, &[self.n()], layout.loose(), random)),
            angles: self.table.map(|table| table.tensors(self.tokens, layout, random)),
            slots: Tensor::input(&[self.tokens], layout.loose(), random),
            outputs: [&[self.tokens, q_heads, head_dim][..], &cache, &cache]
                .map(|shape| HalfTensor::output(self.dtype, shape, layout, random)),
        }
    }

    fn upload(&self, stream: &Stream, inputs: &QkvInputs, tensors: &mut QkvTensors) -> Outcome {
        tensors.x.write(stream, &inputs.x)?;
        if let Some((case, formatted)) = &mut tensors.formatted {
            case.upload(stream, &case.inputs(), formatted)?;
        } else if self.quantized {
            let packed = nvfp4::quantize(&inputs.weights, Some(GLOBAL_SCALE))?;
            tensors.packed[0].write(stream, &packed.codes)?;
            tensors.packed[1].write(stream, &packed.scales)?;
        } else {
            tensors.dense.write(stream, &inputs.weights)?;
        }
        for (tensor, data) in
            tensors.norms.iter_mut().zip(&inputs.norms).chain([(&mut tensors.bias, &inputs.bias)])
        {
            tensor.iter_mut().try_for_each(|tensor| tensor.write(stream, data))?;
        }
        tensors
            .angles
            .iter_mut()
            .zip(&inputs.angles)
            .try_for_each(|(tensors, angles)| tensors.write(stream, angles))?;
        tensors.slots.write(stream, &inputs.slots)?;
        tensors.outputs.iter_mut().try_for_each(|tensor| tensor.poison(stream))
    }

    fn call(&self, tensors: &mut QkvTensors, action: Action<'_>) -> Result<Plan> {
        let QkvTensors { x, dense, packed, formatted, norms, bias, angles, slots, outputs: [q, k, v] } =
            tensors;
        let weights: Operand<'_> = if let Some((case, formatted)) = formatted {
            formatted.operand(case, 1)?
        } else if self.quantized {
            Nvfp4::new(packed[0].view()?, packed[1].view()?).multiplied_by(GLOBAL_SCALE).into()
        } else {
            typed!(dense, dense => dense.view()?.into())
        };
        let mut call = typed!((x, q, k, v) => {
            QkvProjection::new(x.view()?, weights, q.view_mut()?, k.view_mut()?, v.view_mut()?, slots.view()?)
        });
        let norm = |index: usize| {
            self.norms[index].zip(norms[index].as_ref()).map(|(it, of)| it.on_device(of)).transpose()
        };
        set!(call.rms_norm(norm(0)?).status(action.status()));
        if let Some((q_norm, k_norm)) = norm(1)?.zip(norm(2)?) {
            call = call.qk_norm(q_norm, k_norm);
        }
        if let Some(bias) = bias {
            call = any_float!(bias, bias => call.bias(bias.view()?));
        }
        if let Some((table, angles)) = self.table.zip(angles.as_ref()) {
            let (table, positions) = table.on_device(angles)?;
            call = call.rope(table, positions);
        }
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &QkvTensors) -> Result<[Halves; 3]> {
        let [q, k, v] = &tensors.outputs;
        Ok([q.read(stream)?, k.read(stream)?, v.read(stream)?])
    }

    fn verify(&self, inputs: &QkvInputs, [q, k, v]: &[Halves; 3]) -> Outcome {
        let ([q_width, kv_width], slots) =
            ([0, 1].map(|index| self.heads[index] * self.heads[2]), &inputs.slots);
        let has_position = |token: usize| {
            self.table
                .zip(inputs.angles.as_ref())
                .is_none_or(|(table, it)| is_below(it.positions[token], table.rows))
        };
        let (good, bad): (Vec<usize>, Vec<usize>) = (0..self.tokens).partition(|&token| {
            has_position(token) && (slots[token] == -1 || is_below(slots[token], self.cache.slots()))
        });
        let (padding, cached): (Vec<usize>, Vec<usize>) = good.iter().partition(|&&token| slots[token] == -1);
        let used: Vec<usize> = cached.iter().map(|&token| slots[token] as usize).collect();
        let unused: Vec<usize> = (0..self.cache.slots()).filter(|slot| !used.contains(slot)).collect();

        is_unwritten("q of bad tokens", &rows_of(q, q_width, &bad))?;
        passes(
            "q of padding",
            &self.expected(inputs, &padding)?.q.compare(rows_of(q, q_width, &padding).values())?,
        )?;
        let expected = self.expected(inputs, &cached)?;
        passes("q", &expected.q.compare(rows_of(q, q_width, &cached).values())?)?;
        for (name, expected, cache) in [("k_cache", &expected.k, k), ("v_cache", &expected.v, v)] {
            passes(name, &expected.compare(rows_of(cache, kv_width, &used).values())?)?;
            is_unwritten(name, &rows_of(cache, kv_width, &unused))?;
        }
        Ok(())
    }

    fn same_bits(left: &[Halves; 3], right: &[Halves; 3]) -> Outcome {
        (0..3).try_for_each(|index| {
            same(["q", "k_cache", "v_cache"][index], &left[index].bits, &right[index].bits)
        })
    }
}
