"""The peers of each kind of problem.

Run by itself with a JSON list of jobs, it compiles those peers into their caches on disk, and ends.
"""

from __future__ import annotations

import gc
import json
import sys
import traceback
from functools import partial
from typing import Any

import torch

import attention
import experts
import gemm
import optional
from contest import peer_of
from decoder import Decoder, compiled_swiglu
from timing import Makers, Peer, random


def _model(problem: dict[str, Any]) -> Peer:
    decoder = Decoder(problem)
    # Roundings add up through the layers. Logits that have nothing to do with the right ones are off by 1.4.
    return Peer(
        decoder.forward, lambda logits: logits[-1], decoder.plain_logits(), largest_relative_error=0.25
    )


def makers(problem: dict[str, Any], without: list[str]) -> Makers:
    """A problem's peers by name, less those that are named in `without` or cannot be loaded."""
    if problem["op"] == "model":
        # The model before this one may be held by a reference cycle, and two may not fit.
        gc.collect()
    # Earlier graphs' memory is only given back on request.
    torch.cuda.empty_cache()
    found: Makers
    if problem["op"] == "attention":
        found = attention.makers(problem)
    elif problem["op"] == "experts":
        found = {"grouped_mm": partial(experts.block, problem)}
    elif problem["op"] == "model":
        found = {"pytorch": partial(_model, problem)} if problem["format"] == "bf16" else {}
    else:
        found = gemm.makers(problem)
    return {
        name: make
        for name, make in found.items()
        if peer_of(name) not in without and optional.is_available(peer_of(name))
    }


def versions() -> str:
    """The peers' versions, in words."""
    cudnn = torch.backends.cudnn.version() or 0
    return f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def compile_for(problem: dict[str, Any], name: str) -> None:
    """Compiles what one entrant calls. `inductor` stands for the compiled functions that several share."""
    if name != "inductor":
        if make := makers(problem, []).get(name):
            make().run()
    elif problem["op"] == "model":
        Decoder({**problem, "model": {**problem["model"], "layers": 1}}).forward()
    elif problem["op"] == "experts":
        experts.block(problem).run()
    else:
        compiled_swiglu(random(problem["m"], 2 * problem["n"]))
    torch.cuda.synchronize()


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        try:
            compile_for(*job)
        except Exception:
            # The case will report its failure in one line. This says where it comes from.
            traceback.print_exc()
