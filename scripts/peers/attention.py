"""The peers for attention: SDPA on cuDNN and on flash, FlashAttention-3 and 4, and FlashMLA."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import optional
from timing import Makers, Peer, random

# FlashAttention-3 rounds Q and the probabilities to FP8 when the cache is FP8.
FP8_RELATIVE_ERROR = 0.1

Run = Callable[[], torch.Tensor]


class Tensors:
    """A problem's Q, K and V. K and V are `[B, S, H, D]`, or shuffled pages. Sequences are equally long."""

    def __init__(self, problem: dict[str, Any]) -> None:
        batch, keys, heads, size = (problem[it] for it in ("batch", "keys", "kv_heads", "head_size"))
        self.problem, self.scale = problem, size**-0.5
        outer, inner = batch, keys
        self.table: torch.Tensor | None = None
        # vLLM builds FlashAttention-3 only for calls that give lengths.
        self.lengths = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
        if problem["paged"]:
            outer, inner = batch * keys // problem["page"], problem["page"]
            self.table = torch.randperm(outer, device="cuda", dtype=torch.int32).view(batch, -1)
        dtype = torch.float8_e4m3fn if problem["fp8"] else torch.bfloat16
        self.q = random(batch, problem["queries"], problem["q_heads"], size).to(dtype)
        self.k = random(outer, inner, heads, size).to(dtype)
        v_size = problem["v_head_size"]
        self.v = self.k[..., :v_size] if problem["v_in_k"] else random(outer, inner, heads, v_size).to(dtype)

    def peer(self, run: Run) -> Peer:
        """`run` gives `[B, S, H, D]`. The check is of the last query, which sees every key, causal or not."""
        k, v = (
            it[-1, :, -1].float()
            if self.table is None
            else it[:, :, -1].float()[self.table[-1]].flatten(0, 1)
            for it in (self.k, self.v)
        )
        scores = (k * self.q[-1, -1, -1].float()).sum(dim=1) * self.scale
        expected = (scores.softmax(dim=0)[:, None] * v).sum(dim=0)
        limit = {"largest_relative_error": FP8_RELATIVE_ERROR} if self.problem["fp8"] else {}
        return Peer(run, lambda out: out[-1, -1, -1], expected, **limit)


def _sdpa(backend: SDPBackend, tensors: Tensors) -> Run:
    q, k, v = (it.transpose(1, 2) for it in (tensors.q, tensors.k, tensors.v))
    queries, keys, causal = (tensors.problem[it] for it in ("queries", "keys", "causal"))
    # `is_causal` aligns the first query with the first key, and a cache needs the last with the last.
    mask = (
        {"attn_mask": causal_lower_right(queries, keys)}
        if causal and queries < keys
        else {"is_causal": causal}
    )

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **mask)
        return out.transpose(1, 2)

    return run


def _flash3(tensors: Tensors) -> Run:
    problem, forward = tensors.problem, optional.load("flash3").fwd.default
    arguments: dict[str, Any] = {argument.name: None for argument in forward._schema.arguments}
    arguments.update(
        q=tensors.q, k=tensors.k, v=tensors.v, page_table=tensors.table, seqused_k=tensors.lengths
    )
    arguments.update(softmax_scale=tensors.scale, is_causal=problem["causal"], softcap=0.0)
    arguments.update(window_size_left=-1, window_size_right=-1, is_rotary_interleaved=True)
    # With 0 splits it chooses their number itself.
    arguments.update(num_splits=0, sm_margin=0, cp_world_size=1, cp_rank=0)
    if problem["v_in_k"]:
        # It takes the latent share of Q apart from the rest, and multiplies that by V.
        split = problem["v_head_size"]
        arguments.update(q=tensors.q[..., split:], k=tensors.k[..., split:], q_v=tensors.q[..., :split])
    if problem["fp8"]:
        ones = torch.ones(problem["batch"], problem["kv_heads"], device="cuda")
        arguments.update(q_descale=ones, k_descale=ones, v_descale=ones)
    return lambda: forward(*arguments.values())[0]


def _flash4(tensors: Tensors) -> Run:
    forward, causal = optional.load("flash4").flash_attn_func, tensors.problem["causal"]
    return lambda: forward(tensors.q, tensors.k, tensors.v, causal=causal, num_splits=0)[0]


def _flashmla(tensors: Tensors) -> Run:
    v_size, decode = tensors.problem["v_head_size"], optional.load("flashmla").dense_decode_fwd
    forward = partial(
        decode, tensors.q, tensors.k, v_size, tensors.lengths, tensors.table, tensors.scale, False
    )
    # A server plans once for all its layers, so the plan is not timed.
    _, _, schedule, splits = forward(None, None, None)
    return lambda: forward(schedule, splits, None)[0]


def makers(problem: dict[str, Any]) -> Makers:
    """The peers that offer the problem. Where none does, the case has a baseline of ours."""
    runs: dict[str, Callable[[Tensors], Run]] = {}
    if problem["v_in_k"]:
        runs = {"flash3": _flash3, "flashmla": _flashmla}
    elif problem["fp8"]:
        runs = {"flash3": _flash3}
    elif not problem["paged"] and problem["window"] is None:
        runs = {"flash3": _flash3, "flash4": _flash4}
        if not problem["causal"] or problem["queries"] == problem["keys"]:
            runs["cudnn"] = partial(_sdpa, SDPBackend.CUDNN_ATTENTION)
        if problem["v_head_size"] == problem["head_size"]:
            runs["flash"] = partial(_sdpa, SDPBackend.FLASH_ATTENTION)
    tensors = cache(partial(Tensors, problem))

    def make(run: Callable[[Tensors], Run]) -> Peer:
        return tensors().peer(run(tensors()))

    return {name: partial(make, run) for name, run in runs.items()}
