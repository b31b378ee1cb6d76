"""The peer for a mixture of experts: PyTorch's grouped GEMMs in bf16, with all around them compiled."""

from __future__ import annotations

from typing import Any

import torch

from decoder import compiled, compiled_swiglu, swiglu
from timing import Peer, random


def _dispatch(x: torch.Tensor, logits: torch.Tensor, top: int) -> list[torch.Tensor]:
    """The rows of `x` sorted by expert, where each expert's end, and each choice's row and weight."""
    chosen, ids = logits.topk(top, dim=-1)
    sorted_ids, order = ids.flatten().to(torch.int16).sort(stable=True)
    experts = torch.arange(logits.shape[1], device=x.device, dtype=torch.int16)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return [x[order // top], ends, rows.view_as(ids), chosen.softmax(dim=-1)]


def _combine(results: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (results[rows] * weights[..., None]).sum(dim=1).to(results.dtype)


dispatch = compiled(_dispatch)
combine = compiled(_combine)


def block(problem: dict[str, Any]) -> Peer:
    """The whole block, on the routing that `ferrofuse bench` gives the same problem."""
    experts, n, k = problem["experts"], problem["n"], problem["k"]
    choices = torch.tensor(problem["choices"], device="cuda")
    tokens, top = choices.shape
    places = torch.arange(top, device="cuda") / -4
    logits = torch.full((tokens, experts), -16.0, device="cuda").scatter(
        1, choices, places.expand(tokens, top)
    )
    x, gate_up, down = 0.02 * random(tokens, k), random(experts, 2 * n, k), random(experts, k, n)

    def run() -> torch.Tensor:
        sorted_x, ends, rows, weights = dispatch(x, logits, top)
        hidden = compiled_swiglu(torch._grouped_mm(sorted_x, gate_up.transpose(1, 2), offs=ends))
        return combine(torch._grouped_mm(hidden, down.transpose(1, 2), offs=ends), rows, weights)

    results = [down[it].float() @ swiglu(gate_up[it].float() @ x[0].float()) for it in problem["choices"][0]]
    return Peer(run, lambda out: out[0], (places.softmax(dim=0)[:, None] * torch.stack(results)).sum(dim=0))
