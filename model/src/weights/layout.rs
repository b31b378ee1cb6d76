//! The tensors that a config calls for, under their checkpoint names, and where each lies in one allocation.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::config::Config;
use crate::error::{Result, refuse};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const LM_HEAD: &str = "lm_head.weight";
/// Tensors start on multiples of this many bytes, so that no tile straddles more cache lines than it must.
const ALIGNMENT: usize = 256;

/// A contiguous 16-bit tensor in the allocation.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub bytes: Range<usize>,
    pub shape: Vec<usize>,
}

#[derive(Debug)]
pub(crate) struct Projection {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub input_layernorm: Tensor,
    /// `q_proj`, `k_proj` and `v_proj`, one below the other.
    pub qkv_proj: Projection,
    /// `q_norm` and `k_norm`.
    pub qk_norm: Option<[Tensor; 2]>,
    pub o_proj: Projection,
    pub post_attention_layernorm: Tensor,
    pub gate_proj: Projection,
    pub up_proj: Projection,
    pub down_proj: Projection,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub embed_tokens: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    pub lm_head: Tensor,
    /// Each tensor of the checkpoint, and where it goes.
    pub named: Vec<(String, Tensor)>,
    pub bytes: usize,
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let &Config { vocab_size, hidden_size, .. } = config;
        let mut arena = Arena::default();
        let embed_tokens = arena.tensor(EMBEDDING, &[vocab_size, hidden_size]);
        let layers = (0..config.windows.len()).map(|layer| arena.layer(config, layer)).collect();
        let norm = arena.tensor("model.norm.weight", &[hidden_size]);
        let lm_head = match config.tie_word_embeddings {
            true => embed_tokens.clone(),
            false => arena.tensor(LM_HEAD, &[vocab_size, hidden_size]),
        };
        Self { embed_tokens, layers, norm, lm_head, named: arena.named, bytes: arena.bytes }
    }

    /// Refuses a checkpoint that lacks a tensor, or holds one that the decoder would ignore.
    pub fn check_names(&self, names: &[String]) -> Result<()> {
        let mut held: BTreeSet<&str> = names.iter().map(String::as_str).collect();
        // Tied embeddings may be stored under either name, or under both.
        if self.lm_head.bytes == self.embed_tokens.bytes && held.remove(LM_HEAD) {
            held.insert(EMBEDDING);
        }
        // Old checkpoints hold RoPE's frequencies, which follow from the config.
        held.retain(|name| !name.ends_with(".rotary_emb.inv_freq"));

        let missing: Vec<&str> =
            self.named.iter().map(|it| &*it.0).filter(|name| !held.remove(name)).collect();
        let unused: Vec<&str> = held.into_iter().collect();
        match (some_of(&missing), some_of(&unused)) {
            (None, None) => Ok(()),
            (Some(missing), None) => refuse!("the checkpoint is missing {missing}"),
            (None, Some(unused)) => {
                refuse!(
                    "the checkpoint holds {unused}, which its config does not call for and which would be ignored"
                )
            }
            (Some(missing), Some(unused)) => {
                refuse!("the checkpoint is missing {missing}; it holds {unused} instead")
            }
        }
    }
}

fn some_of(names: &[&str]) -> Option<String> {
    match names {
        [] => None,
        [name] => Some(format!("the tensor `{name}`")),
        [first, second] => Some(format!("the tensors `{first}` and `{second}`")),
        [first, second, rest @ ..] => {
            Some(format!("the tensors `{first}`, `{second}` and {} more", rest.len()))
        }
    }
}

#[derive(Default)]
struct Arena {
    named: Vec<(String, Tensor)>,
    bytes: usize,
}

impl Arena {
    fn layer(&mut self, config: &Config, layer: usize) -> Layer {
        let &Config { hidden_size: hidden, intermediate_size: inner, head_dim, mlp_bias, .. } = config;
        let (q, kv) = (config.heads * head_dim, config.kv_heads * head_dim);
        let name = |name: &str| format!("model.layers.{layer}.{name}");
        let qkv =
            [(name("self_attn.q_proj"), q), (name("self_attn.k_proj"), kv), (name("self_attn.v_proj"), kv)];
        let qk_norm = ["self_attn.q_norm.weight", "self_attn.k_norm.weight"];
        Layer {
            input_layernorm: self.tensor(&name("input_layernorm.weight"), &[hidden]),
            qkv_proj: self.projection(&qkv, hidden, config.qkv_bias),
            qk_norm: config.qk_norm.then(|| qk_norm.map(|norm| self.tensor(&name(norm), &[head_dim]))),
            o_proj: self.projection(&[(name("self_attn.o_proj"), hidden)], q, config.o_bias),
            post_attention_layernorm: self.tensor(&name("post_attention_layernorm.weight"), &[hidden]),
            gate_proj: self.projection(&[(name("mlp.gate_proj"), inner)], hidden, mlp_bias),
            up_proj: self.projection(&[(name("mlp.up_proj"), inner)], hidden, mlp_bias),
            down_proj: self.projection(&[(name("mlp.down_proj"), hidden)], inner, mlp_bias),
        }
    }

    /// One projection from `inputs` values to the outputs of all `modules`, each given by name and size.
    fn projection(&mut self, modules: &[(String, usize)], inputs: usize, bias: bool) -> Projection {
        let named = |suffix| modules.iter().map(move |(module, rows)| (format!("{module}.{suffix}"), *rows));
        Projection {
            weight: self.stack(named("weight"), &[inputs]),
            bias: bias.then(|| self.stack(named("bias"), &[])),
        }
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Tensor {
        self.stack([(name.to_owned(), shape[0])], &shape[1..])
    }

    /// Places tensors, given by name and number of rows, one below the other.
    fn stack(&mut self, tensors: impl IntoIterator<Item = (String, usize)>, row: &[usize]) -> Tensor {
        let at = |start: usize, rows: usize| {
            let shape = [&[rows], row].concat();
            Tensor { bytes: start..start + 2 * shape.iter().product::<usize>(), shape }
        };
        let mut whole = at(self.bytes.next_multiple_of(ALIGNMENT), 0);
        for (name, rows) in tensors {
            self.named.push((name, at(whole.bytes.end, rows)));
            whole = at(whole.bytes.start, whole.shape[0] + rows);
        }
        self.bytes = whole.bytes.end;
        whole
    }
}
