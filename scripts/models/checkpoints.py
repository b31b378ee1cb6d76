"""Small random checkpoints of every family and every variant of its config."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from expected import load, logits, write_expected
from quantized import Keys, quantize
from variants import SIZES, Variant

NEW_TOKENS = 4
VISION: Keys = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 2,
}
# The least gap between the logits of a token's last chosen expert and the next. Rounding moves them by a few
# hundredths.
ROUTER_MARGIN = 0.15


def randomise(model: PreTrainedModel) -> None:
    """Makes every tensor matter: transformers starts with norms of 1, no biases and flat attention."""
    family = model.config.model_type
    for name, tensor in model.named_parameters():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5).sub_(family.startswith("gemma") * 1.0)
        elif name.endswith("bias"):
            tensor.normal_(std=0.5)
        elif name.endswith("sinks"):
            tensor.normal_(mean=2.0)
        elif family == "gpt_oss" and "experts" in name:
            # Some values must pass the limit of 7.
            tensor.normal_(std=(4 if "gate_up" in name else 0.05) * tensor.shape[1] ** -0.5)
        elif "embed" in name and not family.startswith("gemma"):
            tensor.normal_(std=0.5)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)


def write_checkpoint(folder: Path, variant: Variant) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as twin:
        plain = Path(twin) if variant.scheme else folder
        keys = write_weights(plain, variant)
        if variant.scheme:
            scales = {
                f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale": torch.tensor(scale).squeeze()
                for layer, both in enumerate(variant.cache_scales or [])
                for side, scale in zip("kv", both, strict=True)
            }
            quantize(plain, folder, variant.scheme, scales)
        model = load(plain, torch.float32)
        drawn = [draw(model, length + NEW_TOKENS) for length in variant.prompt_lens]
        sequences = [(ids[:-NEW_TOKENS], ids[-NEW_TOKENS:]) for ids in drawn]
        write_expected(folder, plain, sequences, variant.cache_scales)
    for mistake in variant.mistakes:
        require_visible(folder, keys, mistake)


def write_weights(folder: Path, variant: Variant) -> Keys:
    """Writes an unquantised checkpoint, and returns the keys of its config in the older form."""
    keys = SIZES | variant.keys
    if variant.multimodal:
        keys = {
            "model_type": "gemma3",
            "text_config": keys,
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
        }
    # A config changes the dictionaries that it is given.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(keys))))
    randomise(model)
    model.to(variant.dtype).save_pretrained(
        folder, max_shard_size="100KB" if variant.sharded else "1GB", save_original_format=not variant.stacked
    )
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
    return keys


def draw(model: PreTrainedModel, count: int) -> list[int]:
    """Random tokens, for none of which a router's choice is so close that rounding could change it."""
    config, gaps = model.config.get_text_config(), []

    def note_gaps(_router: torch.nn.Module, _input: object, output: tuple[torch.Tensor, ...]) -> None:
        best = output[0].topk(config.num_experts_per_tok + 1).values
        gaps.append(best[:, -2] - best[:, -1])

    routers = [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]
    hooks = [router.register_forward_hook(note_gaps) for router in routers]
    ids = torch.randint(config.vocab_size, (count,))
    while hooks:
        gaps.clear()
        model(ids[None], use_cache=False)
        close = torch.stack(gaps).min(0).values < ROUTER_MARGIN
        if not close.any():
            break
        ids = torch.where(close, torch.randint_like(ids, config.vocab_size), ids)
    for hook in hooks:
        hook.remove()
    tokens: list[int] = ids.tolist()
    return tokens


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
