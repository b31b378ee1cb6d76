//! The problems that are timed, and the work in each.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Problem {
    Attention(Attention),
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

/// Which operands are NVFP4. The others are bf16.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quantised {
    None,
    Weights,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gemm {
    pub op: GemmOp,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub quantised: Quantised,
    /// The groups' row offsets, if it is grouped.
    pub offsets: Option<Vec<i32>>,
}

/// Attention in bf16.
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

/// One forward pass in bf16, from token ids to the argmax of each sequence's last logits. It is a decode step if
/// `queries` is 1, and otherwise the prefill of one whole prompt.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pass {
    pub model: Llama,
    pub batch: usize,
    pub queries: usize,
    /// Each sequence's keys, those of this pass included.
    pub keys: usize,
}

/// Keys to a page.
pub const PAGE: usize = 16;

impl Problem {
    /// The floating-point operations that the result needs.
    pub fn flops(&self) -> f64 {
        match self {
            Self::Gemm(it) => 2.0 * (it.projections() * it.m * it.n * it.k) as f64,
            Self::Attention(it) => {
                let pairs = |sequence| (0..it.queries).map(move |query| it.visible(sequence, query).len());
                4.0 * ((0..it.batch).flat_map(pairs).sum::<usize>() * it.q_heads * it.head_size) as f64
            }
            Self::Model(it) => it.sum(Self::flops),
        }
    }

    /// The bytes moved if each input that matters is read once, and the output is written once.
    pub fn bytes(&self) -> f64 {
        match self {
            Self::Gemm(it) => {
                let size = |nvfp4: bool| if nvfp4 { 0.5 + 1.0 / 16.0 } else { 2.0 };
                let used = |offsets: &Vec<i32>| offsets.windows(2).filter(|pair| pair[0] < pair[1]).count();
                let weights = it.projections() * it.offsets.as_ref().map_or(1, used) * it.n * it.k;
                (it.m * it.k) as f64 * size(it.quantised == Quantised::All)
                    + weights as f64 * size(it.quantised != Quantised::None)
                    + 2.0 * (it.m * it.n) as f64
            }
            Self::Attention(it) => {
                let keys: usize =
                    (0..it.batch).map(|index| it.length(index) - it.visible(index, 0).start).sum();
                (4 * it.head_size * (it.batch * it.queries * it.q_heads + keys * it.kv_heads)) as f64
            }
            Self::Model(it) => it.sum(Self::bytes),
        }
    }
}

impl Gemm {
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
        let Self { model, batch, queries, keys } = *self;
        let Llama { layers, width, mlp, q_heads, kv_heads, head_size, vocabulary, .. } = model;
        let gemm =
            |op, m, n, k| Problem::Gemm(Gemm { op, m, n, k, quantised: Quantised::None, offsets: None });
        let (tokens, causal, window, paged) = (batch * queries, true, None, None);
        let layer = [
            gemm(GemmOp::Linear, tokens, (q_heads + 2 * kv_heads) * head_size, width),
            Problem::Attention(Attention {
                batch,
                queries,
                keys,
                q_heads,
                kv_heads,
                head_size,
                causal,
                window,
                paged,
            }),
            gemm(GemmOp::Linear, tokens, width, q_heads * head_size),
            gemm(GemmOp::DualGemm, tokens, mlp, width),
            gemm(GemmOp::Linear, tokens, width, mlp),
        ];
        layers as f64 * layer.iter().map(cost).sum::<f64>()
            + cost(&gemm(GemmOp::Linear, batch, vocabulary, width))
    }
}

impl Attention {
    pub fn length(&self, sequence: usize) -> usize {
        self.paged.as_ref().map_or(self.keys, |lengths| lengths[sequence])
    }

    /// The keys that one query sees.
    pub fn visible(&self, sequence: usize, query: usize) -> std::ops::Range<usize> {
        let keys = self.length(sequence);
        let place = query + keys - self.queries;
        self.window.map_or(0, |left| place.saturating_sub(left))..if self.causal { place + 1 } else { keys }
    }

    /// The shape of K and of V.
    pub fn kv_shape(&self) -> [usize; 4] {
        let pages = |lengths: &Vec<usize>| lengths.iter().map(|length| length.div_ceil(PAGE)).sum();
        let [outer, inner] = self.paged.as_ref().map_or([self.batch, self.keys], |it| [pages(it), PAGE]);
        [outer, inner, self.kv_heads, self.head_size]
    }

    pub fn q_shape(&self) -> [usize; 4] {
        [self.batch, self.queries, self.q_heads, self.head_size]
    }
}
