"""The peers: cuBLAS with a compiled gate, and SDPA on its cuDNN and flash back ends.

Run as a program with pairs of `ROWS WIDTH`, it compiles those shapes' gates into Inductor's cache and ends.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ours import BurstError, Method

SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
# Far above bf16's rounding, far below a wrong result.
LARGEST_RELATIVE_ERROR = 0.03


@dataclass(frozen=True)
class Peer:
    """A way to compute a case, with one row of its result worked out in f32."""

    run: Callable[[], torch.Tensor]
    pick: Callable[[torch.Tensor], torch.Tensor]
    expected: torch.Tensor


def _gate(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


# Each shape gets its own kernel: one compiled for dynamic shapes would be slower.
compiled_gate = torch.compile(_gate, dynamic=False, fullgraph=True)
torch._dynamo.config.recompile_limit = 256


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _dual_gemm(problem: dict[str, Any]) -> dict[str, Peer]:
    m, n, k, offsets = problem["m"], problem["n"], problem["k"], problem["offsets"]
    a = _random(m, k)
    if offsets is None:
        name, weights = "cublas", _random(2 * n, k)
        first = weights
        multiply = partial(F.linear, a, weights)
    else:
        name, weights = "grouped_mm", _random(len(offsets) - 1, 2 * n, k)
        first = weights[next(group for group, end in enumerate(offsets[1:]) if end > 0)]
        ends = torch.tensor(offsets[1:], device="cuda", dtype=torch.int32)
        multiply = partial(torch._grouped_mm, a, weights.transpose(1, 2), offs=ends)
    expected = _gate((first.float() * a[0].float()).sum(dim=1))
    return {name: Peer(lambda: compiled_gate(multiply()), lambda c: c[0], expected)}


def _attention(problem: dict[str, Any]) -> dict[str, Peer]:
    batch, size = problem["batch"], problem["head_size"]
    q = _random(batch, problem["queries"], problem["q_heads"], size).transpose(1, 2)
    k, v = (_random(batch, problem["keys"], problem["kv_heads"], size).transpose(1, 2) for _ in range(2))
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


def peers(problem: dict[str, Any]) -> dict[str, Peer]:
    """The peers of a problem by name, on fresh random data. NVFP4 cases get bf16 operands."""
    # Earlier graphs' memory is only given back on request.
    torch.cuda.empty_cache()
    return _dual_gemm(problem) if problem["op"] == "dual-gemm" else _attention(problem)


class Captured:
    """A function's launches as a CUDA graph, with the tensor that they write."""

    def __init__(self, run: Callable[[], torch.Tensor]) -> None:
        self._run = run  # It owns the inputs.
        run()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        try:
            self.output = run()
        finally:
            self.graph.capture_end()


class Timer:
    """Runs bursts step for step as `ferrofuse bench` does."""

    def __init__(self, method: Method) -> None:
        self._method = method
        # The default stream cannot be captured.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._flush = Captured(torch.zeros(method.flush_bytes // 4, device="cuda").amax)
        self._events: list[torch.cuda.Event] = []

    def burst(self, work: Captured, launches: int) -> list[float]:
        """Each launch's microseconds."""
        total = self._method.warm_ups + launches
        while len(self._events) < 2 * total:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(self._stream)  # An event is only created by its first use.
        pairs = list(zip(self._events[0 : 2 * total : 2], self._events[1 : 2 * total : 2], strict=True))
        torch.cuda.synchronize()
        time.sleep(self._method.rest_ms / 1000)
        for _ in range(self._method.lead_in):
            self._flush.graph.replay()
        for start, end in pairs:
            self._flush.graph.replay()
            start.record(self._stream)
            work.graph.replay()
            end.record(self._stream)
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in pairs[self._method.warm_ups :]]

    def checked_burst(self, peer: Peer, work: Captured, launches: int) -> list[float]:
        """A burst whose result is compared with the peer's expected row."""
        peer.pick(work.output).fill_(float("nan"))
        micros = self.burst(work, launches)
        error = float((peer.pick(work.output).float() - peer.expected).norm() / peer.expected.norm())
        if not error <= LARGEST_RELATIVE_ERROR:
            raise BurstError(f"wrong result: relative error {error:.3g}")
        return micros

    def limits(self) -> tuple[float, float]:
        """The card's TFLOP/s in a large bf16 GEMM, and its TB/s in a large read or copy."""

        def best_micros(run: Callable[[], torch.Tensor]) -> float:
            return min(self.burst(Captured(run), 5))

        side = 8192
        tflops = 2 * side**3 / best_micros(partial(F.linear, _random(side, side), _random(side, side))) / 1e6
        source = torch.randn(1 << 29, device="cuda")
        read = source.nbytes / best_micros(source.amax)
        copy = 2 * source.nbytes / best_micros(partial(torch.empty_like(source).copy_, source))
        return tflops, max(read, copy) / 1e6


def versions() -> str:
    """The peers' versions, in words."""
    cudnn = torch.backends.cudnn.version() or 0
    return f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def compile_gate(rows: int, width: int) -> None:
    """Compiles the gate for `[rows, width]` results."""
    compiled_gate(_random(rows, 2 * width))
    torch.cuda.synchronize()


if __name__ == "__main__":
    sizes = [int(size) for size in sys.argv[1:]]
    for shape in zip(sizes[::2], sizes[1::2], strict=True):
        compile_gate(*shape)
