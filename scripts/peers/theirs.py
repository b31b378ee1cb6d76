"""The peers: cuBLAS, with a compiled gate where there is one; SDPA on cuDNN and on flash; and a decoder.

Run by itself with a JSON list of problems, it compiles their functions into Inductor's cache and ends.
"""

from __future__ import annotations

import gc
import json
import sys
import traceback
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from decoder import Decoder, compiled_swiglu, swiglu
from timing import Peer, random

SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _dual_gemm(problem: dict[str, Any]) -> dict[str, Peer]:
    m, n, k, offsets = problem["m"], problem["n"], problem["k"], problem["offsets"]
    a = random(m, k)
    if offsets is None:
        name, weights = "cublas", random(2 * n, k)
        first = weights
        multiply = partial(F.linear, a, weights)
    else:
        name, weights = "grouped_mm", random(len(offsets) - 1, 2 * n, k)
        first = weights[next(group for group, end in enumerate(offsets[1:]) if end > 0)]
        ends = torch.tensor(offsets[1:], device="cuda", dtype=torch.int32)
        multiply = partial(torch._grouped_mm, a, weights.transpose(1, 2), offs=ends)
    expected = swiglu((first.float() * a[0].float()).sum(dim=1))
    return {name: Peer(lambda: compiled_swiglu(multiply()), lambda c: c[0], expected)}


def _attention(problem: dict[str, Any]) -> dict[str, Peer]:
    batch, size = problem["batch"], problem["head_size"]
    q = random(batch, problem["queries"], problem["q_heads"], size).transpose(1, 2)
    k, v = (random(batch, problem["keys"], problem["kv_heads"], size).transpose(1, 2) for _ in range(2))
    # The last query sees every key, causal or not.
    scores = (k[-1, -1].float() * q[-1, -1, -1].float()).sum(dim=1) * size**-0.5
    expected = (scores.softmax(dim=0)[:, None] * v[-1, -1].float()).sum(dim=0)
    grouped = problem["q_heads"] != problem["kv_heads"]

    def run(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=problem["causal"], enable_gqa=grouped)

    return {
        name: Peer(partial(run, backend), lambda out: out[-1, -1, -1], expected)
        for name, backend in SDPA_BACKENDS.items()
    }


def _linear(problem: dict[str, Any]) -> dict[str, Peer]:
    a, weights = random(problem["m"], problem["k"]), random(problem["n"], problem["k"])
    expected = (weights.float() * a[0].float()).sum(dim=1)
    return {"cublas": Peer(partial(F.linear, a, weights), lambda c: c[0], expected)}


def _model(problem: dict[str, Any]) -> dict[str, Peer]:
    decoder = Decoder(problem)
    # Roundings add up through the layers. Logits that have nothing to do with the right ones are off by 1.4.
    peer = Peer(
        decoder.forward, lambda logits: logits[-1], decoder.plain_logits(), largest_relative_error=0.25
    )
    return {"pytorch": peer}


def peers(problem: dict[str, Any]) -> dict[str, Peer]:
    """The peers of a problem by name, on fresh random data. NVFP4 cases get bf16 operands."""
    if problem["op"] == "model":
        # The model before this one may be held by a reference cycle, and two may not fit.
        gc.collect()
    # Earlier graphs' memory is only given back on request.
    torch.cuda.empty_cache()
    makers = {"dual-gemm": _dual_gemm, "linear": _linear, "attention": _attention, "model": _model}
    return makers[problem["op"]](problem)


def versions() -> str:
    """The peers' versions, in words."""
    cudnn = torch.backends.cudnn.version() or 0
    return f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def compile_for(problem: dict[str, Any]) -> None:
    """Compiles the functions that a dual GEMM's or a model's peer calls."""
    if problem["op"] == "model":
        Decoder({**problem, "model": {**problem["model"], "layers": 1}}).forward()
    else:
        compiled_swiglu(random(problem["m"], 2 * problem["n"]))
    torch.cuda.synchronize()


if __name__ == "__main__":
    for one in json.loads(sys.argv[1]):
        try:
            compile_for(one)
        except Exception:
            # The case will report its failure in one line. This says where it comes from.
            traceback.print_exc()
