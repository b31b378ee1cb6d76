"""The families, the variants of their configs, and the formats that the tests cover."""

from dataclasses import dataclass, field

import torch

import quantized
from expected import CacheScales
from quantized import Keys, Scheme

# The vocabulary is odd, and no width is a multiple of a tile.
SIZES: Keys = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 301,
    "max_position_embeddings": 512,
}


@dataclass
class Variant:
    keys: Keys
    # Whether config.json holds the keys as they are given here, and not as transformers 5 saves them.
    older_form: bool = False
    sharded: bool = False
    dtype: torch.dtype = torch.bfloat16
    # The last of these crosses into a new page as it is decoded.
    prompt_lens: tuple[int, ...] = (41, 1, 15)
    # Changes to the keys that the tests must be able to tell from the truth.
    mistakes: list[Keys] = field(default_factory=list)
    # A tied config whose checkpoint holds an output layer too: a "copy" of the embedding, or an "other".
    stored_head: str | None = None
    # Whether the keys are those of a text model beside a vision model.
    multimodal: bool = False
    # Whether one tensor holds all of a layer's experts, as transformers 5 has them in memory.
    stacked: bool = False
    scheme: Scheme | None = None
    # With these, the cache is FP8. They are each layer's scales of K and V: one number, or one for each head.
    cache_scales: CacheScales | None = None


LLAMA3: Keys = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN: Keys = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
YARN_TUNED: Keys = YARN | {
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "truncate": False,
    "mscale": 2.0,
    "mscale_all_dim": 0.5,
}
QWEN_WINDOW: Keys = {"use_sliding_window": True, "sliding_window": 5}
LINEAR: Keys = {"rope_type": "linear", "factor": 8.0}
GEMMA: Keys = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 12,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": LINEAR,
}
QWEN_MOE: Keys = {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 72,
    "norm_topk_prob": True,
}
GPT_OSS: Keys = {
    "model_type": "gpt_oss",
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 160,
    "head_dim": 64,
    "sliding_window": 5,
    "max_position_embeddings": 131072,
}
# Every K is a multiple of every scale group, and a matrix has several blocks of FP8.
WIDE: Keys = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
WIDE_MOE: Keys = QWEN_MOE | WIDE | {"num_experts": 4, "moe_intermediate_size": 128}
# Some are so small that the cache saturates, which shows whether they were read.
CACHE_SCALES = [([0.02], [0.002]), ([0.002, 0.05], [0.03, 0.001])]

VARIANTS = {
    "llama": Variant({"model_type": "llama", "rope_theta": 500.0}, mistakes=[{"rope_theta": 10000.0}]),
    "llama_older_sharded": Variant(
        {"model_type": "llama", "rope_theta": 500.0, "num_key_value_heads": 6, "rms_norm_eps": 0.5},
        older_form=True,
        sharded=True,
        mistakes=[{"rms_norm_eps": 1e-6}],
    ),
    "llama_llama3_tied": Variant(
        {"model_type": "llama", "rope_scaling": LLAMA3, "head_dim": 64, "tie_word_embeddings": True},
        mistakes=[{"rope_scaling": LLAMA3 | {"high_freq_factor": 2.0}}],
    ),
    "llama_llama3_older": Variant(
        {"model_type": "llama", "rope_scaling": LLAMA3}, older_form=True, mistakes=[{"rope_scaling": None}]
    ),
    "llama_linear_f16": Variant(
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
        older_form=True,
        dtype=torch.float16,
        mistakes=[{"rope_scaling": None}],
    ),
    "llama_biases_gelu_f32": Variant(
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
        dtype=torch.float32,
        mistakes=[{"hidden_act": "silu"}, {"mlp_bias": False}, {"attention_bias": False}],
    ),
    "llama_tied_but_different": Variant(
        {"model_type": "llama", "tie_word_embeddings": True}, stored_head="other"
    ),
    # One prompt takes two chunks, and the other passes the bound that its first graph was captured for.
    "llama_two_chunks": Variant(
        {"model_type": "llama", "max_position_embeddings": 4096, "num_attention_heads": 2},
        prompt_lens=(2070, 254),
    ),
    "mistral_window": Variant(
        {"model_type": "mistral", "sliding_window": 5, "head_dim": 32},
        sharded=True,
        mistakes=[{"sliding_window": 4}, {"sliding_window": 6}],
    ),
    "mistral_older_no_window": Variant({"model_type": "mistral", "sliding_window": None}, older_form=True),
    "qwen2_window_unused": Variant(
        {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True},
        older_form=True,
        mistakes=[QWEN_WINDOW],
    ),
    "qwen2_older_window_yarn": Variant(
        {"model_type": "qwen2", "max_window_layers": 1, "rope_scaling": YARN, "max_position_embeddings": 32}
        | QWEN_WINDOW,
        older_form=True,
        mistakes=[{"max_window_layers": 2}, {"rope_scaling": YARN | {"attention_factor": 1.0}}],
    ),
    "qwen2_layer_types": Variant(
        {"model_type": "qwen2", "layer_types": ["sliding_attention", "full_attention"]} | QWEN_WINDOW,
        sharded=True,
        mistakes=[{"layer_types": ["full_attention", "sliding_attention"]}],
    ),
    "qwen3_tied": Variant(
        {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 4, "tie_word_embeddings": True},
        older_form=True,
        stored_head="copy",
    ),
    "qwen3_biases_yarn": Variant(
        {"model_type": "qwen3", "head_dim": 24, "attention_bias": True, "rope_scaling": YARN_TUNED},
        sharded=True,
        mistakes=[
            {"rope_scaling": YARN_TUNED | {"truncate": True}},
            {"rope_scaling": YARN_TUNED | {"mscale": 0}},
        ],
    ),
    "gemma3": Variant(GEMMA, mistakes=[{"query_pre_attn_scalar": 32}, {"rope_scaling": None}]),
    "gemma3_older": Variant(
        GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3},
        older_form=True,
        mistakes=[{"sliding_window_pattern": 2}, {"rope_local_base_freq": 5000.0}, {"sliding_window": 6}],
    ),
    # The window spans the context, but its layer still has the sliding layers' RoPE.
    "gemma3_multimodal": Variant(GEMMA | {"sliding_window": 512}, multimodal=True, sharded=True),
    "qwen3_moe": Variant(
        QWEN_MOE, sharded=True, mistakes=[{"norm_topk_prob": False}, {"num_experts_per_tok": 3}]
    ),
    "qwen3_moe_older_dense_layers": Variant(
        QWEN_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
        older_form=True,
        mistakes=[{"norm_topk_prob": True}],
    ),
    "qwen3_moe_stacked_window": Variant(
        QWEN_MOE | QWEN_WINDOW, stacked=True, mistakes=[{"sliding_window": 6}]
    ),
    "gpt_oss": Variant(
        GPT_OSS, older_form=True, mistakes=[{"layer_types": ["full_attention", "sliding_attention"]}]
    ),
    "gpt_oss_mxfp4": Variant(GPT_OSS, sharded=True, scheme=quantized.MXFP4_EXPERTS),
    "gpt_oss_nvfp4": Variant(GPT_OSS, scheme=quantized.NVFP4),
    # Neither Q's rows nor any K is a whole number of blocks.
    "llama_fp8_blocks": Variant({"model_type": "llama", "hidden_size": 240}, scheme=quantized.FP8_BLOCKS),
    "qwen3_moe_fp8_blocks": Variant(WIDE_MOE, sharded=True, scheme=quantized.FP8_BLOCKS),
    "qwen3_moe_stacked_fp8_blocks": Variant(WIDE_MOE, stacked=True, scheme=quantized.FP8_BLOCKS),
    "qwen3_moe_fp8_modelopt": Variant(QWEN_MOE, scheme=quantized.FP8_MODELOPT),
    "qwen2_fp8_rows": Variant({"model_type": "qwen2"}, scheme=quantized.FP8_ROWS),
    "llama_nvfp4": Variant({"model_type": "llama"} | WIDE, scheme=quantized.NVFP4),
    "gemma3_nvfp4_own_scales": Variant(GEMMA | WIDE, scheme=quantized.NVFP4_OWN_SCALES),
    "qwen3_moe_nvfp4_compressed": Variant(WIDE_MOE, scheme=quantized.NVFP4_COMPRESSED),
    "llama_mxfp4_compressed": Variant({"model_type": "llama"} | WIDE, scheme=quantized.MXFP4_COMPRESSED),
    "qwen2_awq_f16": Variant({"model_type": "qwen2"} | WIDE, dtype=torch.float16, scheme=quantized.AWQ),
    "qwen3_moe_awq": Variant(WIDE_MOE, scheme=quantized.AWQ),
    "qwen3_moe_gptq_f16": Variant(WIDE_MOE | {"vocab_size": 304}, dtype=torch.float16, scheme=quantized.GPTQ),
    "gemma3_multimodal_int4": Variant(GEMMA | WIDE, multimodal=True, scheme=quantized.INT4_TEXT),
    "qwen3_moe_int4_zero_points": Variant(WIDE_MOE, scheme=quantized.INT4_ZERO_POINTS),
    "gemma3_fp8_cache": Variant(GEMMA, cache_scales=[([1.0], [1.0])] * 2),
    "llama_scaled_fp8_cache": Variant(
        {"model_type": "llama"}, scheme=quantized.FP8_MODELOPT, cache_scales=CACHE_SCALES
    ),
    "qwen3_apart_fp8_cache": Variant(
        {"model_type": "qwen3", "head_dim": 64} | WIDE,
        scheme=quantized.NVFP4_OWN_SCALES,
        cache_scales=CACHE_SCALES,
    ),
}
