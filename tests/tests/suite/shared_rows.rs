//! Inputs whose rows share memory: a stride is zero, or shorter than a row. A call on them must give the bits that it
//! gives on contiguous copies.
//!
//! The two calls may take different GEMM kernels. So the GEMMs get small integers and powers of two, whose sums are exact
//! in any order.

use anyhow::{Context, Result};
use ferrofuse::{
    Attention, Buffer, DualGemm, Element, Experts, Fp8, GateUpLayout, Int4, KvScales, Linear, Mxfp4, Nvfp4,
    Operand, QuantizeFp8, Repacked, RouterScores, Routing, Stream, View, bf16,
};
use ferrofuse_tests::{Outcome, Random, Suite, Target, name, same};

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(gemm), 400, 24, gemm);
    suite.seeded(&name!(experts), 80, 8, experts);
    suite.seeded(&name!(attention), 200, 8, attention);
    suite.seeded(&name!(quantize_fp8), 80, 8, quantize_fp8);
}

/// The e4m3 codes of 0, 1 and -1, and those of 1 and 1/2.
const CODES: [u8; 3] = [0, 0x38, 0xb8];
const BLOCK_SCALES: [u8; 2] = [0x38, 0x30];
const SCALES: [f32; 3] = [0.5, 1.0, 2.0];

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Shared,
    Copy,
}

/// An input in a buffer that ends with its last element, and a contiguous copy of it.
struct Twin<T> {
    buffer: Buffer<T>,
    strides: Vec<usize>,
    copy: Buffer<T>,
}

impl<T: Element> Twin<T> {
    fn view(&self, side: Side) -> View<'_, T> {
        match side {
            Side::Shared => self.buffer.view().strided(0, self.copy.shape(), &self.strides).expect("it fits"),
            Side::Copy => self.copy.view(),
        }
    }
}

/// Makes a case's inputs, and notes their layouts for the report of a failure.
struct Maker {
    stream: Stream,
    random: Random,
    notes: String,
}

impl Maker {
    fn new(target: &Target, seed: u64) -> Result<Self> {
        Ok(Self { stream: target.stream()?, random: Random::new(seed), notes: format!("seed {seed}") })
    }

    fn twin<T: Element>(&mut self, shape: &[usize], values: &[T]) -> Result<Twin<T>> {
        let (mut strides, mut span) = (vec![1; shape.len()], shape[shape.len() - 1]);
        for dim in (0..shape.len() - 1).rev() {
            strides[dim] = self.random.pick(&[0, 16 / size_of::<T>(), span, span]);
            span += (shape[dim] - 1) * strides[dim];
        }
        self.notes += &format!(", {shape:?} by {strides:?}");
        let data = Vec::from_iter((0..span).map(|_| self.random.pick(values)));
        let element = |mut index: usize| {
            let mut offset = 0;
            for (size, stride) in shape.iter().zip(&strides).rev() {
                (offset, index) = (offset + index % size * stride, index / size);
            }
            data[offset]
        };
        let copy = Vec::from_iter((0..shape.iter().product()).map(element));
        let buffer = Buffer::from_slice(&self.stream, &data, &[span])?;
        Ok(Twin { buffer, copy: Buffer::from_slice(&self.stream, &copy, shape)?, strides })
    }

    fn halves(&mut self, shape: &[usize]) -> Result<Twin<bf16>> {
        self.twin(shape, &[0.0, 1.0, -1.0].map(bf16::from_f32))
    }

    fn nibbles<T: Element>(&mut self, shape: &[usize]) -> Result<Twin<T>> {
        let bytes = self.random.bytes(64 * size_of::<T>());
        self.twin(shape, &Vec::from_iter(bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned)))
    }

    /// An FP8 tensor with one of the first `scalings` kinds of scales.
    fn fp8(&mut self, leading: &[usize], [rows, k]: [usize; 2], scalings: usize) -> Result<Stored> {
        let scaling = self.random.range(0..=scalings - 1);
        let scales = [[rows, 1], [rows, k.div_ceil(128)], [rows.div_ceil(128), k.div_ceil(128)]][scaling];
        let codes = self.twin(&[leading, &[rows, k]].concat(), &CODES)?;
        Ok(Stored::Fp8(scaling, codes, self.twin(&[leading, &scales].concat(), &SCALES)?))
    }

    /// Weights in any format. `n` is a multiple of 8, and `k` of 32.
    fn weights(&mut self, leading: &[usize], [n, k]: [usize; 2]) -> Result<Stored> {
        let (shape, scales) = (|last: [usize; 2]| [leading, &last].concat(), SCALES.map(bf16::from_f32));
        Ok(match self.random.range(0..=7) {
            0 => Stored::Halves(self.halves(&shape([n, k]))?),
            1 | 2 => self.fp8(leading, [n, k], 3)?,
            3 => Stored::Nvfp4(
                self.nibbles(&shape([n, k / 2]))?,
                self.twin(&shape([n, k / 16]), &BLOCK_SCALES)?,
            ),
            4 => {
                Stored::Mxfp4(self.nibbles(&shape([n, k / 2]))?, self.twin(&shape([n, k / 32]), &[126, 127])?)
            }
            5 => Stored::Int4(self.nibbles(&shape([n, k / 8]))?, self.twin(&shape([n, k / 32]), &scales)?),
            packing => Stored::Transposed {
                is_awq: packing == 6,
                words: self.nibbles(&shape(if packing == 6 { [k, n / 8] } else { [k / 8, n] }))?,
                zero_points: self.nibbles(&shape([k / 32, n / 8]))?,
                scales: self.twin(&shape([k / 32, n]), &scales)?,
            },
        })
    }

    /// Requires `run` to give the same bytes on both sides.
    fn compare(&self, run: impl Fn(Side) -> Result<Vec<u8>>) -> Outcome {
        let both = || same("the result's bytes", &run(Side::Shared)?, &run(Side::Copy)?);
        both().context(self.notes.clone())
    }

    fn bytes<T: Element>(&self, buffer: &Buffer<T>) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&buffer.to_vec(&self.stream)?).to_vec())
    }
}

/// A GEMM's operand.
#[allow(clippy::large_enum_variant, reason = "a case has only a few")]
enum Stored {
    Halves(Twin<bf16>),
    /// Scaled per row, per 128 values of a row, or per block.
    Fp8(usize, Twin<u8>, Twin<f32>),
    Nvfp4(Twin<u8>, Twin<u8>),
    Mxfp4(Twin<u8>, Twin<u8>),
    Int4(Twin<i32>, Twin<bf16>),
    Transposed {
        is_awq: bool,
        words: Twin<i32>,
        zero_points: Twin<i32>,
        scales: Twin<bf16>,
    },
}

impl Stored {
    fn operand(&self, side: Side) -> Result<Operand<'_>> {
        Ok(match self {
            Self::Halves(values) => values.view(side).into(),
            Self::Fp8(scaling, codes, scales) => {
                let scaled = [Fp8::per_row, Fp8::per_row_block, Fp8::per_block][*scaling];
                scaled(codes.view(side), scales.view(side)).into()
            }
            Self::Nvfp4(codes, scales) => Nvfp4::new(codes.view(side), scales.view(side)).into(),
            Self::Mxfp4(rows, scales) => {
                let blocks = rows.view(side).reshape(&[scales.copy.shape(), &[16]].concat())?;
                Mxfp4::new(blocks, scales.view(side)).into()
            }
            Self::Int4(words, scales) => Int4::compressed_tensors(words.view(side), scales.view(side)).into(),
            Self::Transposed { is_awq, words, zero_points, scales } => {
                let packed = if *is_awq { Int4::awq } else { Int4::gptq };
                packed(words.view(side), zero_points.view(side), scales.view(side)).into()
            }
        })
    }
}

fn gemm(target: &Target, seed: u64) -> Outcome {
    let mut make = Maker::new(target, seed)?;
    let random = &mut make.random;
    let (m, n, k) = (random.pick(&[1, 3, 20, 70]), random.pick(&[16, 48, 144]), random.pick(&[96, 256, 512]));
    let (rows, matrices): (&[usize], &[usize]) =
        random.pick(&[(&[][..], &[][..]), (&[], &[]), (&[2], &[]), (&[2], &[2]), (&[], &[2])]);
    let layout = random.maybe(2, &[GateUpLayout::Halves, GateUpLayout::Interleaved]);
    let (quantizes_a, repacks) = (random.one_in(2), random.one_in(3));

    let weights = make.weights(matrices, [n, k])?;
    let a = match weights {
        Stored::Fp8(..) if quantizes_a => make.fp8(rows, [m, k], 2)?,
        _ => Stored::Halves(make.halves(&[rows, &[m, k]].concat())?),
    };
    let (bias, residual) =
        (make.halves(&[matrices, &[n]].concat())?, make.halves(&[rows, &[m, n]].concat())?);
    let offsets = Buffer::from_slice(&make.stream, &[0, m as i32 / 2, m as i32], &[3])?;
    let offsets = (rows.len() < matrices.len()).then_some(&offsets);
    let repacks = repacks && !matches!(weights, Stored::Halves(_) | Stored::Fp8(..));

    make.compare(|side| {
        let (stream, a, stored) = (&make.stream, a.operand(side)?, weights.operand(side)?);
        let repacked = repacks.then(|| Repacked::new(stream, stored)).transpose()?;
        let weights = repacked.as_ref().map_or(stored, Operand::from);
        let mut c =
            Buffer::<bf16>::zeros(stream, &[rows, &[m, if layout.is_some() { n / 2 } else { n }]].concat())?;
        if let Some(layout) = layout {
            let call = DualGemm::from_gate_up(a, weights, layout, &mut c).gate_up_bias(bias.view(side));
            offsets.into_iter().fold(call, DualGemm::group_offsets).run(stream)?;
        } else {
            let call = Linear::new(a, weights, &mut c).bias(bias.view(side)).residual(residual.view(side));
            offsets.into_iter().fold(call, Linear::group_offsets).run(stream)?;
        }
        make.bytes(&c)
    })
}

/// The down projection's sums are not exact, so the call is batch-invariant.
fn experts(target: &Target, seed: u64) -> Outcome {
    let mut make = Maker::new(target, seed)?;
    let (tokens, experts, n, k) = (make.random.pick(&[1, 5, 40]), 3, 32, 96);
    let (x, residual) = (make.halves(&[tokens, k])?, make.halves(&[tokens, k])?);
    let (gate_up, down) = (make.weights(&[experts], [2 * n, k])?, make.weights(&[experts], [k, n])?);
    let (logits, bias) = (make.twin(&[tokens, experts], &SCALES)?, make.halves(&[experts, k])?);
    let (ids, weights) = (make.twin(&[tokens, 2], &[0, 1, 2])?, make.twin(&[tokens, 2], &SCALES)?);
    let is_given = make.random.one_in(2);

    make.compare(|side| {
        let routing = match is_given {
            true => Routing::given::<i32, _>(ids.view(side), weights.view(side)),
            false => Routing::top_k(logits.view(side), 2, RouterScores::Softmax),
        };
        let (gate_up, down) = (gate_up.operand(side)?, down.operand(side)?);
        let mut out = Buffer::<f32>::zeros(&make.stream, &[tokens, k])?;
        Experts::from_gate_up(x.view(side), routing, gate_up, GateUpLayout::Halves, down, &mut out)
            .down_bias(bias.view(side))
            .residual(residual.view(side))
            .batch_invariant(true)
            .run(&make.stream)?;
        make.bytes(&out)
    })
}

/// Strides do not change attention's plan, and so not its bits. One tree, or one set of spans, may serve a whole batch.
fn attention(target: &Target, seed: u64) -> Outcome {
    let mut make = Maker::new(target, seed)?;
    let random = &mut make.random;
    let (queries, heads, [d, dv]) =
        (random.pick(&[1, 5, 40]), random.pick(&[1, 2]), random.pick(&[[64, 64], [192, 128], [576, 512]]));
    let [is_fp8, is_paged, has_tree, has_spans] = [(); 4].map(|()| random.one_in(3));
    let cache = |columns| if is_paged { [3, 16, heads, columns] } else { [2, 80, heads, columns] };

    let q = make.halves(&[2, queries, 2 * heads, d])?;
    let halves = [make.halves(&cache(d))?, make.halves(&cache(dv))?];
    let codes = [make.twin(&cache(d), &CODES)?, make.twin(&cache(dv), &CODES)?];
    let (table, tree) = (make.twin(&[2, 5], &[0, 1, 2])?, make.twin(&[2, queries, queries], &[0, 1])?);
    let spans = make.twin(&[2, 3, 2], &[0, 50, 78, 90])?;

    fn values<T: Element>([k, v]: &[Twin<T>; 2], side: Side) -> Result<View<'_, T>> {
        let is_latent = k.copy.shape()[3] == 576;
        Ok(if is_latent { k.view(side).slice(3, ..512)? } else { v.view(side) })
    }
    make.compare(|side| {
        let (q, mut out) = (q.view(side), Buffer::zeros(&make.stream, &[2, queries, 2 * heads, dv])?);
        let mut call = if is_fp8 {
            let (k, v) = (codes[0].view(side), values(&codes, side)?);
            Attention::with_fp8_cache(q, k, v, KvScales::new(0.5, 2.0), &mut out)
        } else {
            Attention::new(q, halves[0].view(side), values(&halves, side)?, &mut out)
        };
        ferrofuse_tests::set!(
            call.page_table(is_paged.then(|| table.view(side)))
                .tree_mask(has_tree.then(|| tree.view(side)))
                .two_way_spans(has_spans.then(|| spans.view(side)))
        );
        call.causal(true).run(&make.stream)?;
        make.bytes(&out)
    })
}

fn quantize_fp8(target: &Target, seed: u64) -> Outcome {
    let mut make = Maker::new(target, seed)?;
    let (rows, k) = (make.random.pick(&[1, 5, 130]), make.random.pick(&[7, 136]));
    let (scaling, values) = (make.random.range(0..=3), make.random.normals(256));
    let x = make.twin(&[2, rows, k], &values)?;
    let scale_shape =
        [[1, 1], [rows, 1], [rows, k.div_ceil(128)], [rows.div_ceil(128), k.div_ceil(128)]][scaling];

    make.compare(|side| {
        let mut codes = Buffer::zeros(&make.stream, &[2, rows, k])?;
        let mut scales = Buffer::zeros(&make.stream, &[2, scale_shape[0], scale_shape[1]])?;
        let calls = [
            QuantizeFp8::per_tensor,
            QuantizeFp8::per_row,
            QuantizeFp8::per_row_block,
            QuantizeFp8::per_block,
        ];
        calls[scaling](x.view(side), codes.view_mut(), scales.view_mut()).run(&make.stream)?;
        Ok([make.bytes(&codes)?, make.bytes(&scales)?].concat())
    })
}
