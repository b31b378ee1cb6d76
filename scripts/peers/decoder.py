"""The peer for whole models: a Llama decoder in PyTorch, as fast as PyTorch's own parts make it.

The GEMMs are cuBLAS, with fused QKV and gate/up weights. Attention is cuDNN's, on a contiguous cache. All
that lies between them is compiled, a small function at a time, which takes seconds where a whole model takes
minutes. The positions are fixed, so attention needs no mask and no lengths.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# These are the values of `ferrofuse bench`.
EPS = 1e-5
ROPE_THETA = 500_000.0
WEIGHT_DEVIATION = 0.02

# Each shape gets its own kernels: those compiled for dynamic shapes would be slower.
compiled = torch.compile(dynamic=False, fullgraph=True)
torch._dynamo.config.recompile_limit = 256


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """The gate of `[rows, 2 N]`, whose first half is the gate projection."""
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


def _norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + EPS) * weight).to(x.dtype)


def _embed_and_norm(tokens: torch.Tensor, table: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    x = F.embedding(tokens, table)
    return [x, _norm(x, weight)]


def _add_and_norm(x: torch.Tensor, branch: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    x = x + branch
    return [x, _norm(x, weight)]


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """RoPE on `[.., S, H, D]`, by tables of `[S, 1, D]` whose sines are negated in the first half."""
    partners = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (heads * cos + partners * sin).to(heads.dtype)


def _rope_and_append(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, slots: torch.Tensor
) -> torch.Tensor:
    """Gives the rotated Q, and writes K and V to `slots`, a `[2, B, S, Hkv, D]` view of the cache."""
    _, batch, queries, kv_heads, size = slots.shape
    heads = qkv.view(batch, queries, -1, size)
    q_heads = heads.shape[2] - 2 * kv_heads
    # K and V are written by one expression, so that they get one kernel.
    kv = heads[:, :, q_heads:].unflatten(2, (2, kv_heads)).permute(2, 0, 1, 3, 4)
    is_key = (torch.arange(2, device=qkv.device) == 0).view(2, 1, 1, 1, 1)
    slots.copy_(torch.where(is_key, _rotate(kv, cos, sin), kv))
    return _rotate(heads[:, :, :q_heads], cos, sin)


compiled_swiglu = compiled(swiglu)
embed_and_norm = compiled(_embed_and_norm)
add_and_norm = compiled(_add_and_norm)
rope_and_append = compiled(_rope_and_append)


@dataclass(frozen=True)
class Layer:
    """One layer's weights and its cache, which is `[2, B, keys, Hkv, D]`."""

    attention_norm: torch.Tensor
    qkv: torch.Tensor
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    cache: torch.Tensor


class Decoder:
    """A model with random weights and a random cache, set up for one forward pass."""

    def __init__(self, problem: dict[str, Any], device: str = "cuda") -> None:
        model = problem["model"]
        self._batch, self._queries, keys = problem["batch"], problem["queries"], problem["keys"]
        self._past = keys - self._queries
        if self._past and self._queries > 1:
            raise ValueError("SDPA's causal mask suits only a whole prompt, or one token")
        width, size, q_heads, kv_heads = (model[it] for it in ("width", "head_size", "q_heads", "kv_heads"))

        def random(*shape: int, deviation: float = WEIGHT_DEVIATION) -> torch.Tensor:
            return torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(std=deviation)

        def ones() -> torch.Tensor:
            return torch.ones(width, device=device, dtype=torch.bfloat16)

        self._layers = [
            Layer(
                attention_norm=ones(),
                qkv=random((q_heads + 2 * kv_heads) * size, width),
                output=random(width, q_heads * size),
                mlp_norm=ones(),
                gate_up=random(2 * model["mlp"], width),
                down=random(width, model["mlp"]),
                cache=random(2, self._batch, keys, kv_heads, size, deviation=1.0),
            )
            for _ in range(model["layers"])
        ]
        self._final_norm = ones()
        self._embedding = random(model["vocabulary"], width)
        self._head = self._embedding if model["tied"] else random(model["vocabulary"], width)
        self._tokens = torch.randint(model["vocabulary"], (self._batch * self._queries,), device=device)
        self.next_tokens = torch.zeros(self._batch, device=device, dtype=torch.int64)

        frequencies = ROPE_THETA ** (-torch.arange(0, size, 2, device=device) / size)
        angles = torch.arange(self._past, keys, device=device)[:, None, None] * frequencies
        self._cos = torch.cat([angles.cos(), angles.cos()], dim=-1)
        self._sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def forward(self, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> torch.Tensor:
        """Gives the logits of each sequence's last token, and leaves their argmax in `next_tokens`."""
        x, normed = embed_and_norm(self._tokens, self._embedding, self._layers[0].attention_norm)
        for index, layer in enumerate(self._layers):
            slots = layer.cache[:, :, self._past :]
            q = rope_and_append(F.linear(normed, layer.qkv), self._cos, self._sin, slots).transpose(1, 2)
            k, v = layer.cache.transpose(2, 3)
            with sdpa_kernel(backend):
                heads = F.scaled_dot_product_attention(q, k, v, is_causal=self._queries > 1, enable_gqa=True)
            attended = F.linear(heads.transpose(1, 2).reshape(len(x), -1), layer.output)
            x, normed = add_and_norm(x, attended, layer.mlp_norm)
            mlp = F.linear(compiled_swiglu(F.linear(normed, layer.gate_up)), layer.down)
            is_last = index + 1 == len(self._layers)
            next_norm = self._final_norm if is_last else self._layers[index + 1].attention_norm
            x, normed = add_and_norm(x, mlp, next_norm)
        logits = F.linear(normed[self._queries - 1 :: self._queries], self._head)
        torch.argmax(logits, dim=-1, out=self.next_tokens)
        return logits

    def plain_logits(self) -> torch.Tensor:
        """The last sequence's logits in f32, with nothing compiled and no fused attention."""
        x = self._embedding[self._tokens[-self._queries :]].float()
        for layer in self._layers:
            past_k, past_v = layer.cache[:, -1, : self._past].float()
            _, kv_heads, size = past_k.shape
            heads = F.linear(_norm(x, layer.attention_norm), layer.qkv.float()).unflatten(1, (-1, size))
            q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
            q = _rotate(q, self._cos, self._sin).unflatten(1, (kv_heads, -1))
            k, v = torch.cat([past_k, _rotate(k, self._cos, self._sin)]), torch.cat([past_v, v])
            scores = torch.einsum("qhgd,khd->hgqk", q, k) * size**-0.5
            hidden = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(self._past + 1)
            attended = torch.einsum("hgqk,khd->qhgd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
            x = x + F.linear(attended.flatten(1), layer.output.float())
            gated = swiglu(F.linear(_norm(x, layer.mlp_norm), layer.gate_up.float()))
            x = x + F.linear(gated, layer.down.float())
        return F.linear(_norm(x[-1], self._final_norm), self._head.float())
