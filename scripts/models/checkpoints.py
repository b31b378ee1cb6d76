"""Small random checkpoints of every family and every variant of its config."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from expected import load, logits, write_expected

Keys = dict[str, Any]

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
NEW_TOKENS = 4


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
}


def randomise(model: torch.nn.Module) -> None:
    """Makes every tensor matter: transformers starts with norms of 1, no biases and flat attention."""
    for name, tensor in model.named_parameters():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            tensor.normal_(std=0.5)
        else:
            tensor.normal_(std=0.5 if "embed" in name else tensor.shape[1] ** -0.5)


def write_checkpoint(folder: Path, variant: Variant) -> None:
    torch.manual_seed(0)
    keys = SIZES | variant.keys
    # A config changes the dictionaries that it is given.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(keys))))
    randomise(model)
    model.to(variant.dtype).save_pretrained(folder, max_shard_size="100KB" if variant.sharded else "1GB")
    keys |= {
        "architectures": [type(model).__name__],
        "torch_dtype": str(variant.dtype).removeprefix("torch."),
    }
    if variant.older_form:
        (folder / "config.json").write_text(json.dumps(keys))
    if variant.stored_head:
        tensors = load_file(folder / "model.safetensors")
        embedding = tensors["model.embed_tokens.weight"]
        head = embedding.clone() if variant.stored_head == "copy" else torch.randn_like(embedding)
        save_file(tensors | {"lm_head.weight": head}, folder / "other.safetensors", {"format": "pt"})
        (folder / "other.safetensors").replace(folder / "model.safetensors")

    def draw(count: int) -> list[int]:
        ids: list[int] = torch.randint(keys["vocab_size"], (count,)).tolist()
        return ids

    write_expected(folder, folder, [(draw(length), draw(NEW_TOKENS)) for length in variant.prompt_lens])
    for mistake in variant.mistakes:
        require_visible(folder, keys, mistake)


def require_visible(folder: Path, keys: Keys, mistake: Keys) -> None:
    """Fails if a decoder that misread the config in this way would still be well within the tests' bound."""
    expected = load_file(folder / "expected.safetensors")
    with tempfile.TemporaryDirectory() as other:
        for path in folder.glob("model*"):
            Path(other, path.name).symlink_to(path.resolve())
        Path(other, "config.json").write_text(json.dumps(keys | mistake))
        wrong = logits(
            load(other, torch.float32), expected["prompt.0"].tolist(), expected["tokens.0"].tolist()
        )
    ratio = (wrong - expected["f32.0"]).norm() / (expected["bf16.0"] - expected["f32.0"]).norm()
    if ratio < 3:
        raise SystemExit(f"{folder}: {mistake} moves the logits only {ratio:.1f} times as far as bf16 does")
