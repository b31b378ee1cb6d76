"""The peers for GEMMs: cuBLAS, its block-scaled FP8 and Marlin, each with a compiled gate; and quack."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import marlin
import optional
from decoder import compiled_swiglu, swiglu
from quack_tiles import QUACK_TILES
from timing import Makers, Peer, random

FP8_BLOCK = 128

# A function that multiplies, and the first row of its result in f32.
Product = tuple[Callable[[], torch.Tensor], torch.Tensor]


def _first_row(a: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (weights.float() * a[0].float()).sum(dim=1)


def _cublas(m: int, n: int, k: int) -> Product:
    a, weights = random(m, k), random(n, k)
    return partial(F.linear, a, weights), _first_row(a, weights)


def _grouped(offsets: list[int], m: int, n: int, k: int) -> Product:
    a, weights = random(m, k), random(len(offsets) - 1, n, k)
    first = weights[next(group for group, end in enumerate(offsets[1:]) if end > 0)]
    ends = torch.tensor(offsets[1:], device="cuda", dtype=torch.int32)
    return partial(torch._grouped_mm, a, weights.transpose(1, 2), offs=ends), _first_row(a, first)


def _block_scaled(m: int, n: int, k: int) -> Product:
    a, weights = (random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    # cuBLAS takes A's scales with the tokens adjacent.
    a_scales = (torch.rand(k // FP8_BLOCK, m, device="cuda") + 0.5).t()
    scales = torch.rand(n // FP8_BLOCK, k // FP8_BLOCK, device="cuda") + 0.5
    products = (weights.float() * a[0].float()).view(n, -1, FP8_BLOCK).sum(dim=2)
    first_row = (products * a_scales[0] * scales.repeat_interleave(FP8_BLOCK, dim=0)).sum(dim=1)
    return partial(
        torch._scaled_mm, a, weights.t(), a_scales, scales.t(), out_dtype=torch.bfloat16
    ), first_row


def _marlin(format_name: str, m: int, n: int, k: int) -> Product:
    return marlin.linear(random(m, k), n, format_name)


def _with_epilogue(problem: dict[str, Any], product: Callable[[int, int, int], Product]) -> Peer:
    if problem["op"] == "linear":
        multiply, first_row = product(problem["m"], problem["n"], problem["k"])
        return Peer(multiply, lambda c: c[0], first_row)
    multiply, first_row = product(problem["m"], 2 * problem["n"], problem["k"])
    return Peer(lambda: compiled_swiglu(multiply()), lambda c: c[0], swiglu(first_row))


def _quack(operands: Callable[[], list[torch.Tensor]], tile: dict[str, int]) -> Peer:
    quack, (a, weights) = optional.load("quack"), operands()
    config = quack.GemmConfig(**tile, is_dynamic_persistent=False)
    multiply = partial(quack.gemm_act, a, weights.t(), activation="swiglu", store_preact=False, config=config)
    # Its even rows are the gate.
    expected = swiglu(_first_row(a, weights).view(-1, 2).t().flatten())
    return Peer(lambda: multiply()[1], lambda c: c[0], expected)


def makers(problem: dict[str, Any]) -> Makers:
    """The peers of a dual GEMM or a linear layer. cuBLAS and quack get bf16 operands, whatever the format."""
    format_name, weights_only = problem["format"], problem["quantised"] == "weights"
    products: dict[str, Callable[[int, int, int], Product]] = {"cublas": _cublas}
    if problem["offsets"]:
        products = {"grouped_mm": partial(_grouped, problem["offsets"])}
    elif format_name == "fp8" and not weights_only:
        products = {"cublas_fp8": _block_scaled}
    elif format_name in marlin.GROUPS and weights_only:
        products["marlin"] = partial(_marlin, format_name)
    found: Makers = {name: partial(_with_epilogue, problem, it) for name, it in products.items()}

    if problem["op"] == "dual-gemm" and format_name == "bf16" and not problem["offsets"]:
        operands = cache(lambda: [random(rows, problem["k"]) for rows in (problem["m"], 2 * problem["n"])])
        found |= {f"quack:{name}": partial(_quack, operands, tile) for name, tile in QUACK_TILES.items()}
    return found
