//! The problems that are timed, and the work in each.

use std::collections::BTreeSet;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Problem {
    Attention(Attention),
    Experts(Experts),
    Model(Pass),
    /// It names its own operation.
    #[serde(untagged)]
    Gemm(Gemm),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GemmOp {
    DualGemm,
    Linear,
}

/// Which operands are quantised. The others are bf16.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quantised {
    None,
    Weights,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Bf16,
    /// Weights have an f32 scale for each block of 128 by 128, and activations for each 128 values of a row.
    Fp8,
    Nvfp4,
    Mxfp4,
    /// In compressed-tensors' packing, with groups of 128 and no zero points.
    Int4,
}

impl Format {
    /// The bytes of a value, with its share of the scales.
    fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Fp8 => 1.0,
            Self::Nvfp4 => 0.5 + 1.0 / 16.0,
            Self::Mxfp4 => 0.5 + 1.0 / 32.0,
            Self::Int4 => 0.5 + 2.0 / 128.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gemm {
    pub op: GemmOp,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub quantised: Quantised,
    /// That of the weights.
    pub format: Format,
    pub repacked: bool,
    /// The groups' row offsets, if it is grouped.
    pub offsets: Option<Vec<i32>>,
}

/// The feed-forward block of a mixture of experts, from the router's logits to the weighted sum.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Experts {
    pub experts: usize,
    /// An expert's width, and the model's.
    pub n: usize,
    pub k: usize,
    pub format: Format,
    pub repacked: bool,
    /// Each token's experts. Choice `j` has the logit `-j / 4`, and all other experts have -16.
    pub choices: Vec<Vec<i32>>,
}

/// Attention with bf16 queries.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Attention {
    pub batch: usize,
    pub queries: usize,
    /// The keys of the longest sequence.
    pub keys: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub causal: bool,
    /// How many keys before its own place a query sees, if not all.
    pub window: Option<usize>,
    /// Each sequence's keys, in a paged cache whose pages are shuffled. Otherwise K and V are dense.
    pub paged: Option<Vec<usize>>,
    /// Keys to a page.
    pub page: usize,
    pub v_head_size: usize,
    /// Whether V is the start of each row of K, as in MLA.
    pub v_in_k: bool,
    /// Whether K and V are FP8, and not bf16.
    pub fp8: bool,
}

/// The sizes of a model of the Llama family.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Llama {
    pub layers: usize,
    pub width: usize,
    pub mlp: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// Whether the output layer's weights are the embedding table.
    pub tied: bool,
}

/// One forward pass, from token ids to the argmax of each sequence's last logits. It is a decode step if
/// `queries` is 1, and otherwise the prefill of one whole prompt.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pass {
    pub model: Llama,
    pub batch: usize,
    pub queries: usize,
    /// Each sequence's keys, those of this pass included.
    pub keys: usize,
    /// That of the layers' weights. The output layer's are bf16.
    pub format: Format,
}

impl Problem {
    /// The floating-point operations that the result needs.
    pub fn flops(&self) -> f64 {
        match self {
            Self::Gemm(it) => 2.0 * (it.projections() * it.m * it.n * it.k) as f64,
            Self::Attention(it) => {
                let pairs = |sequence| (0..it.queries).map(move |query| it.visible(sequence, query).len());
                let pairs: usize = (0..it.batch).flat_map(pairs).sum();
                2.0 * (pairs * it.q_heads * (it.head_size + it.v_head_size)) as f64
            }
            Self::Experts(it) => 6.0 * (it.choices.concat().len() * it.n * it.k) as f64,
            Self::Model(it) => it.sum(Self::flops),
        }
    }

    /// The bytes moved if each input that matters is read once, and the output is written once.
    pub fn bytes(&self) -> f64 {
        match self {
            Self::Gemm(it) => {
                let used = |offsets: &Vec<i32>| offsets.windows(2).filter(|pair| pair[0] < pair[1]).count();
                let weights = it.projections() * it.offsets.as_ref().map_or(1, used) * it.n * it.k;
                (it.m * it.k) as f64 * it.a_format().bytes()
                    + weights as f64 * it.format.bytes()
                    + 2.0 * (it.m * it.n) as f64
            }
            Self::Attention(it) => {
                let keys: usize =
                    (0..it.batch).map(|index| it.length(index) - it.visible(index, 0).start).sum();
                let both = it.head_size + it.v_head_size;
                let key_bytes = if it.v_in_k { it.head_size } else { both } * if it.fp8 { 1 } else { 2 };
                (2 * both * it.batch * it.queries * it.q_heads + key_bytes * keys * it.kv_heads) as f64
            }
            Self::Experts(it) => {
                let used = BTreeSet::from_iter(it.choices.iter().flatten()).len();
                (3 * used * it.n * it.k) as f64 * it.format.bytes() + (4 * it.choices.len() * it.k) as f64
            }
            Self::Model(it) => it.sum(Self::bytes),
        }
    }
}

impl Gemm {
    /// One that is not grouped, with bf16 activations, and weights as a checkpoint has them.
    pub fn new(op: GemmOp, [m, n, k]: [usize; 3], format: Format) -> Self {
        let quantised = if format == Format::Bf16 { Quantised::None } else { Quantised::Weights };
        Self { op, m, n, k, quantised, format, repacked: false, offsets: None }
    }

    pub fn a_format(&self) -> Format {
        if self.quantised == Quantised::All { self.format } else { Format::Bf16 }
    }

    /// How many weight tensors A is multiplied by.
    pub fn projections(&self) -> usize {
        match self.op {
            GemmOp::DualGemm => 2,
            GemmOp::Linear => 1,
        }
    }

    pub fn groups(&self) -> usize {
        self.offsets.as_ref().map_or(1, |offsets| offsets.len() - 1)
    }
}

impl Pass {
    /// The sum of `cost` over the GEMMs and the attention of every layer, and the output layer.
    fn sum(&self, cost: fn(&Problem) -> f64) -> f64 {
        let Self { model, batch, queries, keys, format } = *self;
        let Llama { layers, width, mlp, q_heads, kv_heads, head_size, vocabulary, .. } = model;
        let gemm = |op, n, k| Problem::Gemm(Gemm::new(op, [batch * queries, n, k], format));
        let attention = Attention::prefill([batch, q_heads, kv_heads, keys, head_size], true);
        let layer = [
            gemm(GemmOp::Linear, (q_heads + 2 * kv_heads) * head_size, width),
            Problem::Attention(Attention { queries, ..attention }),
            gemm(GemmOp::Linear, width, q_heads * head_size),
            gemm(GemmOp::DualGemm, mlp, width),
            gemm(GemmOp::Linear, width, mlp),
        ];
        let output = Gemm::new(GemmOp::Linear, [batch, vocabulary, width], Format::Bf16);
        layers as f64 * layer.iter().map(cost).sum::<f64>() + cost(&Problem::Gemm(output))
    }
}

impl Attention {
    /// A query for every key, on dense bf16 tensors.
    pub fn prefill([batch, q_heads, kv_heads, keys, head_size]: [usize; 5], causal: bool) -> Self {
        Self {
            batch,
            queries: keys,
            keys,
            q_heads,
            kv_heads,
            head_size,
            causal,
            window: None,
            paged: None,
            page: 16,
            v_head_size: head_size,
            v_in_k: false,
            fp8: false,
        }
    }

    /// One query for each sequence.
    pub fn decode(sizes: [usize; 5]) -> Self {
        Self { queries: 1, ..Self::prefill(sizes, false) }
    }

    /// The same keys in pages.
    pub fn in_pages(&self) -> Self {
        Self { paged: Some(vec![self.keys; self.batch]), ..self.clone() }
    }

    pub fn length(&self, sequence: usize) -> usize {
        self.paged.as_ref().map_or(self.keys, |lengths| lengths[sequence])
    }

    /// The keys that one query sees.
    pub fn visible(&self, sequence: usize, query: usize) -> std::ops::Range<usize> {
        let keys = self.length(sequence);
        let place = query + keys - self.queries;
        self.window.map_or(0, |left| place.saturating_sub(left))..if self.causal { place + 1 } else { keys }
    }

    /// The shape of K.
    pub fn kv_shape(&self) -> [usize; 4] {
        let pages = |lengths: &Vec<usize>| lengths.iter().map(|length| length.div_ceil(self.page)).sum();
        let [outer, inner] = self.paged.as_ref().map_or([self.batch, self.keys], |it| [pages(it), self.page]);
        [outer, inner, self.kv_heads, self.head_size]
    }

    pub fn q_shape(&self) -> [usize; 4] {
        [self.batch, self.queries, self.q_heads, self.head_size]
    }
}
