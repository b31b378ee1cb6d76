//! `config.json`, in the older form and in that of transformers 5. Absent keys take transformers' defaults.

mod experts;
mod family;
mod quantization;
mod rope;
mod unsupported;

pub(crate) use experts::Mixture;
pub(crate) use family::Family;
use ferrofuse::Activation;
pub(crate) use quantization::{Format, Quantization};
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
    pub(crate) family: Family,
    /// Whether the checkpoint also holds a vision model, which is not loaded.
    pub(crate) multimodal: bool,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) context_len: usize,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) rms_norm_eps: f32,
    pub(crate) ropes: Vec<Rope>,
    /// Multiplies attention's scores, in place of `1 / sqrt(head_dim)`.
    pub(crate) attention_scale: Option<f32>,
    pub(crate) activation: Activation,
    pub(crate) qkv_bias: bool,
    pub(crate) o_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) mixture: Option<Mixture>,
    pub(crate) quantization: Option<Quantization>,
    pub(crate) fp8_cache: bool,
}

/// What may differ from layer to layer, besides having experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerConfig {
    /// How many keys a query sees, its own included, if not all.
    pub window: Option<usize>,
    /// An index into [`Config::ropes`].
    pub rope: usize,
}

/// A required size that is the K or the N of a GEMM.
fn width(json: &Object, key: &str) -> Result<usize> {
    match json.required(key, |json, key| json.size(key, WIDEST))? {
        width if width.is_multiple_of(8) => Ok(width),
        _ => Err(json.fault(key, "the kernels need a multiple of 8")),
    }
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

    pub(crate) fn read(whole: &Object) -> Result<Self> {
        let family = Family::read(whole)?;
        unsupported::refuse_any(whole, family.own_keys())?;
        let multimodal = whole.text("model_type")? == Some(family::MULTIMODAL);
        let json = if multimodal { whole.required("text_config", Object::object)? } else { whole.clone() };
        unsupported::refuse_any(&json, family.own_keys())?;
        let json = &json.or(&family.defaults());

        let size = |key, limit| json.required(key, |json, key| json.size(key, limit));
        let hidden_size = width(json, "hidden_size")?;
        let heads = size("num_attention_heads", MOST_HEADS)?;
        let kv_heads = json.size("num_key_value_heads", MOST_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(json.fault("num_key_value_heads", format!("it must divide the {heads} query heads")));
        }
        let head_dim = json.size("head_dim", WIDEST)?.unwrap_or(hidden_size / heads);
        if !(8..=256).contains(&head_dim) || !head_dim.is_multiple_of(8) {
            let rule =
                format!("heads have {head_dim} values, and the kernels need a multiple of 8 up to 256");
            return Err(json.fault("head_dim", rule));
        }

        let positions = size("max_position_embeddings", MOST_POSITIONS)?;
        let ropes = Rope::read_all(json, family, head_dim, positions)?;
        let context_len = positions.max(ropes[0].extended_context).min(MOST_POSITIONS);
        // A window that spans the whole context is no window, but its layer keeps the sliding layers' RoPE.
        let layer = |window: Option<usize>| LayerConfig {
            window: window.filter(|&window| window < context_len),
            rope: if window.is_some() { ropes.len() - 1 } else { 0 },
        };
        let windows = family.windows(json, size("num_hidden_layers", MOST_LAYERS)?, context_len)?;
        let (qkv_bias, o_bias) = family.attention_biases(json)?;
        let activation_key = if family == Family::Gemma3 { "hidden_activation" } else { "hidden_act" };
        let scalar = || json.required("query_pre_attn_scalar", Object::positive);
        let scalar = (family == Family::Gemma3).then(scalar).transpose()?;
        Ok(Self {
            family,
            multimodal,
            vocab_size: size("vocab_size", WIDEST)?,
            hidden_size,
            intermediate_size: width(json, "intermediate_size")?,
            heads,
            kv_heads,
            head_dim,
            context_len,
            layers: windows.into_iter().map(layer).collect(),
            rms_norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            ropes,
            attention_scale: scalar.map(|scalar| scalar.sqrt().recip() as f32),
            activation: match json.text(activation_key)?.unwrap_or("silu") {
                // Its config says silu.
                _ if family == Family::GptOss => Activation::GptOss,
                "silu" | "swish" => Activation::Silu,
                "gelu_pytorch_tanh" | "gelu_new" => Activation::GeluTanh,
                _ => return Err(json.fault(activation_key, "only silu and gelu_pytorch_tanh are supported")),
            },
            qkv_bias,
            o_bias,
            mlp_bias: family.mlp_bias(json)?,
            qk_norm: matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3),
            tie_word_embeddings: whole.flag("tie_word_embeddings")?.or(json.flag("tie_word_embeddings")?)
                == Some(true),
            mixture: Mixture::read(json, family)?,
            quantization: Quantization::read(whole)?.or(Quantization::read(json)?),
            fp8_cache: false,
        })
    }

    /// Keeps the keys and values in FP8 (e4m3), which halves the cache. Their scales are the checkpoint's `k_scale`
    /// and `v_scale`, or 1 if it has none.
    ///
    /// # Errors
    ///
    /// If the size of a head is no multiple of 16.
    pub fn with_fp8_cache(self) -> Result<Self> {
        if !self.head_dim.is_multiple_of(16) {
            refuse!("an FP8 cache needs a `head_dim` that is a multiple of 16, and it is {}", self.head_dim);
        }
        Ok(Self { fp8_cache: true, ..self })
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
