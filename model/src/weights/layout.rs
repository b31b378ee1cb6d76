//! The tensors that a config calls for, under their checkpoint names, and how they are stacked on the device.

use std::ops::Range;

use ferrofuse::GateUpLayout;

use super::catalogue::Catalogue;
use crate::config::{Config, Family, Format, Mixture};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const LM_HEAD: &str = "lm_head.weight";
/// Tensors start on multiples of this many bytes, so that no tile straddles more cache lines than it must.
const ALIGNMENT: usize = 256;

/// A contiguous 16-bit tensor in the allocation that all of those share.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub bytes: Range<usize>,
    pub shape: Vec<usize>,
}

/// Tensors of the checkpoint that follow each other in one tensor on the device: Q, K and V, or a layer's experts.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    /// The name and the shape of each.
    pub members: Vec<(String, Vec<usize>)>,
    pub shape: Vec<usize>,
}

/// The weights of a GEMM: `[N, K]`, or `[experts, N, K]`.
#[derive(Debug)]
pub(crate) enum Matrix {
    Dense(Tensor),
    /// An index into [`Layout::quantized`].
    Quantized(usize),
}

#[derive(Debug)]
pub(crate) struct Projection {
    pub weight: Matrix,
    pub bias: Option<Tensor>,
}

/// `q_proj`, `k_proj` and `v_proj`.
#[derive(Debug)]
pub(crate) enum Qkv {
    Stacked(Projection),
    /// They differ in their format or their global scale.
    Apart(Box<[Projection; 3]>),
}

#[derive(Debug)]
pub(crate) enum GateUp {
    Apart(Projection, Projection),
    Fused(Projection, GateUpLayout),
}

#[derive(Debug)]
pub(crate) struct Layer {
    /// `input_layernorm`.
    pub attention_norm: Tensor,
    pub qkv_proj: Qkv,
    /// `q_norm` and `k_norm`.
    pub qk_norm: Option<[Tensor; 2]>,
    pub sinks: Option<Tensor>,
    pub o_proj: Projection,
    /// `post_attention_layernorm`, or Gemma's `pre_feedforward_layernorm`.
    pub mlp_norm: Tensor,
    /// Gemma's norms of what attention and the MLP add to the residual stream.
    pub output_norms: [Option<Tensor>; 2],
    /// With a router, the other two hold all its experts.
    pub router: Option<Projection>,
    pub gate_up: GateUp,
    pub down_proj: Projection,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub embed_tokens: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    pub lm_head: Matrix,
    /// Each 16-bit tensor of the checkpoint, and where it goes.
    pub(super) named: Vec<(String, Tensor)>,
    pub(super) dense_bytes: usize,
    /// Each of these gets memory of its own.
    pub(super) quantized: Vec<Stack>,
    /// The names of each gate and its up projection, which one GEMM reads.
    pub(super) pairs: Vec<[String; 2]>,
}

impl Layout {
    /// The layout of a checkpoint's tensors. With none, what is usually quantised is, if the config names a format.
    pub(super) fn new(config: &Config, catalogue: Option<&Catalogue>) -> Self {
        let &Config { vocab_size, hidden_size, .. } = config;
        let (named, quantized, pairs) = Default::default();
        let mut builder = Builder { config, catalogue, named, bytes: 0, quantized, pairs };
        let embed_tokens = builder.tensor(Stack::of(EMBEDDING, &[vocab_size, hidden_size]));
        let layers = (0..config.layers.len()).map(|layer| builder.layer(layer)).collect();
        let norm = builder.tensor(Stack::of("model.norm.weight", &[hidden_size]));
        let lm_head = match config.tie_word_embeddings {
            true => Matrix::Dense(embed_tokens.clone()),
            false => builder.matrix(Stack::of(LM_HEAD, &[vocab_size, hidden_size])),
        };
        let Builder { named, bytes: dense_bytes, quantized, pairs, .. } = builder;
        Self { embed_tokens, layers, norm, lm_head, named, dense_bytes, quantized, pairs }
    }

    /// The name and the shape of each tensor that the checkpoint must hold.
    pub(super) fn members(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let dense = self.named.iter().map(|(name, tensor)| (&name[..], &tensor.shape[..]));
        let quantized = self.quantized.iter().flat_map(|stack| &stack.members);
        dense.chain(quantized.map(|(name, shape)| (&name[..], &shape[..])))
    }

    /// The bytes of all weights, if `format` gives that of each quantised stack.
    pub(super) fn bytes(&self, format: impl Fn(&Stack) -> Option<Format>) -> usize {
        let bytes = |stack: &Stack| {
            let (k, rows) = stack.shape.split_last()?;
            Some(format(stack)?.bytes(rows.iter().product(), *k))
        };
        self.quantized.iter().filter_map(bytes).fold(self.dense_bytes, usize::saturating_add)
    }
}

impl Stack {
    fn of(name: &str, shape: &[usize]) -> Self {
        Self { members: vec![(name.to_owned(), shape.to_vec())], shape: shape.to_vec() }
    }

    /// The tensor `suffix` of each module, one below the other. A module is given by its name and its rows.
    fn of_rows(modules: &[(String, usize)], suffix: &str, row: &[usize]) -> Self {
        let member =
            |(module, rows): &(String, usize)| (format!("{module}.{suffix}"), [&[*rows], row].concat());
        let rows = modules.iter().map(|(_, rows)| rows).sum();
        Self { members: modules.iter().map(member).collect(), shape: [&[rows], row].concat() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|(name, _)| &name[..])
    }
}

struct Builder<'a> {
    config: &'a Config,
    catalogue: Option<&'a Catalogue>,
    named: Vec<(String, Tensor)>,
    bytes: usize,
    quantized: Vec<Stack>,
    pairs: Vec<[String; 2]>,
}

impl Builder<'_> {
    fn layer(&mut self, layer: usize) -> Layer {
        let config = self.config;
        let &Config { hidden_size: hidden, heads, head_dim, family, .. } = config;
        let name = |name: &str| format!("model.layers.{layer}.{name}");
        let norm = |builder: &mut Self, module: &str, len: usize| {
            builder.tensor(Stack::of(&name(&format!("{module}.weight")), &[len]))
        };

        let attention_norm = norm(self, "input_layernorm", hidden);
        let qkv_proj = self.qkv(&name("self_attn"));
        let qk_norm = ["self_attn.q_norm", "self_attn.k_norm"];
        let qk_norm = config.qk_norm.then(|| qk_norm.map(|module| norm(self, module, head_dim)));
        let sinks =
            (family == Family::GptOss).then(|| self.tensor(Stack::of(&name("self_attn.sinks"), &[heads])));
        let o_proj = self.projection(&[(name("self_attn.o_proj"), hidden)], heads * head_dim, config.o_bias);
        let after_attention = norm(self, "post_attention_layernorm", hidden);
        let (mlp_norm, output_norms) = match family {
            Family::Gemma3 => (
                norm(self, "pre_feedforward_layernorm", hidden),
                [Some(after_attention), Some(norm(self, "post_feedforward_layernorm", hidden))],
            ),
            _ => (after_attention, [None, None]),
        };
        let (router, (gate_up, down_proj)) = match config.mixture.as_ref().filter(|it| it.is_in(layer)) {
            Some(mixture) => {
                let router = name(if family == Family::GptOss { "mlp.router" } else { "mlp.gate" });
                let router = self.projection(&[(router, mixture.experts)], hidden, config.mlp_bias);
                (Some(router), self.experts(&name("mlp.experts"), mixture))
            }
            None => (None, self.mlp(&name("mlp"))),
        };
        Layer {
            attention_norm,
            qkv_proj,
            qk_norm,
            sinks,
            o_proj,
            mlp_norm,
            output_norms,
            router,
            gate_up,
            down_proj,
        }
    }

    fn qkv(&mut self, prefix: &str) -> Qkv {
        let &Config { hidden_size, heads, kv_heads, head_dim, qkv_bias, .. } = self.config;
        let modules = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
            .map(|(name, heads)| (format!("{prefix}.{name}_proj"), heads * head_dim));
        let weights = Stack::of_rows(&modules, "weight", &[hidden_size]);
        if self.catalogue.is_none_or(|catalogue| catalogue.can_be_one_matrix(&weights)) {
            return Qkv::Stacked(self.projection(&modules, hidden_size, qkv_bias));
        }
        Qkv::Apart(Box::new(modules.map(|module| self.projection(&[module], hidden_size, qkv_bias))))
    }

    fn mlp(&mut self, prefix: &str) -> (GateUp, Projection) {
        let &Config { hidden_size: hidden, intermediate_size: inner, mlp_bias, .. } = self.config;
        self.pairs.push(["gate", "up"].map(|name| format!("{prefix}.{name}_proj.weight")));
        let mut projection =
            |name, n, k| self.projection(&[(format!("{prefix}.{name}_proj"), n)], k, mlp_bias);
        let gate_up = GateUp::Apart(projection("gate", inner, hidden), projection("up", inner, hidden));
        (gate_up, projection("down", hidden, inner))
    }

    fn experts(&mut self, prefix: &str, mixture: &Mixture) -> (GateUp, Projection) {
        let &Config { hidden_size: hidden, mlp_bias, family, .. } = self.config;
        let &Mixture { experts, intermediate_size: inner, stacked, .. } = mixture;
        if !stacked {
            self.pairs.push(["gate", "up"].map(|name| format!("{prefix}.0.{name}_proj.weight")));
        }
        let mut projection = |name: &str, n: usize, k: usize| {
            let whole = format!("{prefix}.{name}_proj");
            let mut weights = Stack::of(&whole, &[experts, n, k]);
            if !stacked {
                let member = |expert| (format!("{prefix}.{expert}.{name}_proj.weight"), vec![n, k]);
                weights.members = (0..experts).map(member).collect();
            }
            Projection {
                weight: self.matrix(weights),
                bias: mlp_bias.then(|| self.tensor(Stack::of(&format!("{whole}_bias"), &[experts, n]))),
            }
        };
        let layout = if family == Family::GptOss { GateUpLayout::Interleaved } else { GateUpLayout::Halves };
        let gate_up = match stacked {
            true => GateUp::Fused(projection("gate_up", 2 * inner, hidden), layout),
            false => GateUp::Apart(projection("gate", inner, hidden), projection("up", inner, hidden)),
        };
        (gate_up, projection("down", hidden, inner))
    }

    /// One projection from `inputs` values to the outputs of all `modules`, each given by name and size.
    fn projection(&mut self, modules: &[(String, usize)], inputs: usize, bias: bool) -> Projection {
        Projection {
            weight: self.matrix(Stack::of_rows(modules, "weight", &[inputs])),
            bias: bias.then(|| self.tensor(Stack::of_rows(modules, "bias", &[]))),
        }
    }

    fn matrix(&mut self, stack: Stack) -> Matrix {
        let is_quantized = |name| match self.catalogue {
            Some(catalogue) => catalogue.format(name).is_some(),
            None => self
                .config
                .main_format()
                .is_some_and(|format| is_usually_quantized(name, format, self.config)),
        };
        if !stack.names().any(is_quantized) {
            return Matrix::Dense(self.tensor(stack));
        }
        self.quantized.push(stack);
        Matrix::Quantized(self.quantized.len() - 1)
    }

    fn tensor(&mut self, stack: Stack) -> Tensor {
        let start = self.bytes.next_multiple_of(ALIGNMENT);
        self.bytes = start;
        for (name, shape) in stack.members {
            // A size that saturates is refused for want of memory.
            let end = self.bytes.saturating_add(2 * shape.iter().product::<usize>()).min(isize::MAX as usize);
            self.named.push((name, Tensor { bytes: self.bytes..end, shape }));
            self.bytes = end;
        }
        Tensor { bytes: start..self.bytes, shape: stack.shape }
    }
}

/// Published checkpoints quantise every projection, but neither routers nor `lm_head`. gpt-oss's MXFP4 is only for
/// its experts.
fn is_usually_quantized(name: &str, format: Format, config: &Config) -> bool {
    let only_experts = format == Format::Mxfp4 && config.family == Family::GptOss;
    name.contains(if only_experts { ".experts." } else { "_proj" })
}
