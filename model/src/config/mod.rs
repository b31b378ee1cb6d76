//! `config.json`, in the older form and in that of transformers 5. Absent keys take transformers' defaults.

mod family;
mod rope;
mod unsupported;

use family::Family;
use ferrofuse::Activation;
pub(crate) use rope::Rope;

use crate::error::{Result, refuse};
use crate::json::Object;

// These limits are far above any real model's, and keep every product of sizes from overflowing.
const MOST_LAYERS: usize = 1 << 12;
const MOST_HEADS: usize = 1 << 12;
const WIDEST: usize = 1 << 22;
/// Positions and cache slots are 32-bit indices on the device.
pub(crate) const MOST_POSITIONS: usize = i32::MAX as usize;

/// The architecture of a model: everything but its weights.
///
/// ```
/// use ferrofuse_model::Config;
///
/// let sizes = r#""num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128,
///     "num_attention_heads": 4, "vocab_size": 100"#;
/// let config = Config::from_json(&format!(r#"{{"model_type": "llama", {sizes}}}"#))?;
/// assert_eq!((config.vocab_size(), config.context_len()), (100, 2048));
///
/// let error = Config::from_json(&format!(r#"{{"model_type": "gpt2", {sizes}}}"#)).unwrap_err();
/// assert!(error.to_string().contains("`model_type` is \"gpt2\""));
/// # Ok::<(), ferrofuse_model::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) context_len: usize,
    /// For each layer, how many keys a query sees, its own included, if not all.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) rms_norm_eps: f32,
    pub(crate) rope: Rope,
    pub(crate) activation: Activation,
    pub(crate) qkv_bias: bool,
    pub(crate) o_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) tie_word_embeddings: bool,
}

impl Config {
    /// Reads the text of a `config.json`.
    ///
    /// # Errors
    ///
    /// Names the key, if the architecture is unknown or a key asks for mathematics that the decoder lacks.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::read(&Object::parse("config.json", text)?)
    }

    pub(crate) fn read(json: &Object) -> Result<Self> {
        let family = Family::read(json)?;
        unsupported::refuse_any(json)?;

        let size = |key, limit| json.required(key, |json, key| json.size(key, limit));
        let width = |key| match size(key, WIDEST)? {
            width if width.is_multiple_of(8) => Ok(width),
            _ => Err(json.fault(key, "the kernels need a multiple of 8")),
        };
        let hidden_size = width("hidden_size")?;
        let heads = size("num_attention_heads", MOST_HEADS)?;
        let kv_heads = match json.size("num_key_value_heads", MOST_HEADS)? {
            None if !json.has("num_key_value_heads") => family.default_kv_heads().unwrap_or(heads),
            given => given.unwrap_or(heads),
        };
        if !heads.is_multiple_of(kv_heads) {
            return Err(json.fault("num_key_value_heads", format!("it must divide the {heads} query heads")));
        }
        let head_dim =
            json.size("head_dim", WIDEST)?.or(family.default_head_dim()).unwrap_or(hidden_size / heads);
        if !(8..=256).contains(&head_dim) || !head_dim.is_multiple_of(8) {
            let rule =
                format!("heads have {head_dim} values, and the kernels need a multiple of 8 up to 256");
            return Err(json.fault("head_dim", rule));
        }

        let positions =
            json.size("max_position_embeddings", MOST_POSITIONS)?.unwrap_or(family.default_positions());
        let rope = Rope::read(json, head_dim, positions)?;
        let context_len = positions.max(rope.extended_context).min(MOST_POSITIONS);
        let (qkv_bias, o_bias) = family.attention_biases(json)?;
        Ok(Self {
            vocab_size: size("vocab_size", WIDEST)?,
            hidden_size,
            intermediate_size: width("intermediate_size")?,
            heads,
            kv_heads,
            head_dim,
            context_len,
            windows: family.windows(json, size("num_hidden_layers", MOST_LAYERS)?, context_len)?,
            rms_norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope,
            activation: match json.text("hidden_act")?.unwrap_or("silu") {
                "silu" | "swish" => Activation::Silu,
                "gelu_pytorch_tanh" | "gelu_new" => Activation::GeluTanh,
                _ => return Err(json.fault("hidden_act", "only silu and gelu_pytorch_tanh are supported")),
            },
            qkv_bias,
            o_bias,
            mlp_bias: family.mlp_bias(json)?,
            qk_norm: family == Family::Qwen3,
            tie_word_embeddings: json.flag("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    /// The number of token ids, which is also the length of a row of logits.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The most tokens that a sequence may feed to the model: `max_position_embeddings`, or what YaRN extends it to.
    pub fn context_len(&self) -> usize {
        self.context_len
    }

    /// Refuses a prompt that is empty, is longer than the context, or holds an id outside the vocabulary.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        self.check_len(prompt.len(), 1)?;
        match prompt.iter().find(|&&token| token as usize >= self.vocab_size) {
            Some(token) => {
                refuse!("token id {token} is outside the vocabulary, whose size is {}", self.vocab_size)
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_len(&self, prompt_len: usize, new_tokens: usize) -> Result<()> {
        let context =
            format!("the model's context of {} tokens (`max_position_embeddings`)", self.context_len);
        if prompt_len == 0 {
            refuse!("the prompt is empty; it needs at least one token");
        } else if prompt_len > self.context_len {
            refuse!("the prompt has {prompt_len} tokens, which is beyond {context}");
        } else if new_tokens > self.room_after(prompt_len) {
            refuse!("a prompt of {prompt_len} tokens and {new_tokens} new ones are beyond {context}");
        }
        Ok(())
    }

    /// The most tokens that can follow a prompt. The last one is never fed back, and so needs no position.
    pub fn room_after(&self, prompt_len: usize) -> usize {
        (self.context_len + 1).saturating_sub(prompt_len)
    }
}
