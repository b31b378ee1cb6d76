"""What transformers computes from a checkpoint, in f32 and in bf16."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from texts import describe

QUESTION = "What is the capital of France?"
# For each layer, the scales of K and of V.
CacheScales = list[tuple[list[float], list[float]]]


def load(model: Path | str, dtype: torch.dtype) -> torch.nn.Module:
    loaded: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return loaded


class Fp8Cache(DynamicCache):  # type: ignore[misc]
    """Rounds keys and values to e4m3, with each layer's scales."""

    def __init__(self, scales: CacheScales) -> None:
        super().__init__()
        self.scales = scales

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *rest: object, **named: object
    ) -> object:
        def rounded(heads: torch.Tensor, scales: list[float]) -> torch.Tensor:
            steps = torch.tensor(scales)[:, None, None]
            return ((heads / steps).clamp(-448, 448).to(torch.float8_e4m3fn).float() * steps).to(heads.dtype)

        return super().update(*map(rounded, (keys, values), self.scales[layer]), layer, *rest, **named)


def logits(
    model: torch.nn.Module, prompt: list[int], tokens: list[int], cache_scales: CacheScales | None = None
) -> torch.Tensor:
    """The logits, `[len(tokens), vocabulary]`, that precede each of the tokens that follow the prompt."""
    ids, cache = torch.tensor([prompt + tokens[:-1]]), Fp8Cache(cache_scales) if cache_scales else None
    result = model(ids, logits_to_keep=len(tokens), past_key_values=cache, use_cache=cache is not None)
    return result.logits[0].float().contiguous()


def write_expected(
    folder: Path,
    model: Path | str,
    sequences: list[tuple[list[int], list[int]]],
    cache_scales: CacheScales | None = None,
) -> None:
    """Writes `prompt.N`, `tokens.N`, `f32.N` and `bf16.N` for each pair of prompt and following tokens."""
    tensors = {}
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        loaded = load(model, dtype)
        for number, (prompt, tokens) in enumerate(sequences):
            tensors[f"prompt.{number}"] = torch.tensor(prompt, dtype=torch.int32)
            tensors[f"tokens.{number}"] = torch.tensor(tokens, dtype=torch.int32)
            tensors[f"{name}.{number}"] = logits(loaded, prompt, tokens, cache_scales)
    save_file(tensors, folder / "expected.safetensors")


def write_smollm2(folder: Path, model: str) -> None:
    """Writes the greedy answer to a question with its logits, and what the tokenizer makes of some texts."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reference: Any = load(model, torch.float32)
    answer = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)[0, len(prompt) :]
    write_expected(folder, model, [(prompt, answer.tolist())])
    text = tokenizer.decode(answer, skip_special_tokens=True)
    (folder / "expected.json").write_text(
        json.dumps(describe(tokenizer) | {"question": QUESTION, "answer": text})
    )
