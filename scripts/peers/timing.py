"""Runs a peer's bursts by the method of `ferrofuse bench`, and checks its result."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from contest import Entrant, describe
from ours import Burst, BurstError, Method


@dataclass(frozen=True)
class Peer:
    """A way to compute a case, with one row of its result worked out in f32."""

    run: Callable[[], torch.Tensor]
    pick: Callable[[torch.Tensor], torch.Tensor]
    expected: torch.Tensor
    # Far above bf16's rounding, far below a wrong result.
    largest_relative_error: float = 0.03


# For each of a case's entrants, a function that makes it.
Makers = dict[str, Callable[[], Peer]]


def random(*shape: int) -> torch.Tensor:
    """Standard normal bf16 values on the GPU."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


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
        load_ends = time.monotonic() + self._method.load_ms / 1000
        while time.monotonic() < load_ends:
            for _ in range(launches):
                work.graph.replay()
            torch.cuda.synchronize()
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
        if not error <= peer.largest_relative_error:
            raise BurstError(f"wrong result: relative error {error:.3g}")
        return micros

    def entrant(self, make: Callable[[], Peer], launches: int) -> Entrant:
        """A peer that is ready for its bursts, or one that has failed if it cannot be made."""
        try:
            peer = make()
            # This also waits for its expected row, which would share the GPU with our first burst.
            work = Captured(peer.run)
        except Exception as error:
            return Entrant(lambda: Burst("", []), error=describe(error))
        return Entrant(lambda: Burst("", self.checked_burst(peer, work, launches)))

    def limits(self) -> tuple[float, float]:
        """The GPU's TFLOP/s in a large bf16 GEMM, and its TB/s in a large read or copy."""

        def best_micros(run: Callable[[], torch.Tensor]) -> float:
            return min(self.burst(Captured(run), 5))

        side = 8192
        tflops = 2 * side**3 / best_micros(partial(F.linear, random(side, side), random(side, side))) / 1e6
        source = torch.randn(1 << 29, device="cuda")
        read = source.nbytes / best_micros(source.amax)
        copy = 2 * source.nbytes / best_micros(partial(torch.empty_like(source).copy_, source))
        return tflops, max(read, copy) / 1e6
