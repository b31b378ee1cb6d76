"""Our side of the comparison: `ferrofuse bench --serve`, asked for one burst at a time."""

from __future__ import annotations

import json
import subprocess
from collections import Counter
from dataclasses import dataclass
from typing import Any


class BurstError(Exception):
    """A burst gave no timings."""


@dataclass(frozen=True)
class Method:
    """How a burst is run. The CLI states it, so that the peers cannot drift from it."""

    rounds: int
    rest_ms: int
    flush_bytes: int
    lead_in: int
    warm_ups: int
    load_ms: int = 0


@dataclass(frozen=True)
class Case:
    """One problem of the benchmark."""

    set: str
    shape: str
    problem: dict[str, Any]
    flops: float
    bytes: float
    launches: int
    # The name of a plainer problem of ours that it is compared with, besides any peers.
    baseline: str | None

    @property
    def name(self) -> str:
        """The set and the shape, which name the same problem in every build."""
        return f"{self.set} {self.shape}"


@dataclass(frozen=True)
class Burst:
    """What one burst measured."""

    kernel: str
    # Each launch's time.
    micros: list[float]
    # For a whole model: the bytes `in_use` on the GPU, and those `needed` by weights, cache and activations.
    memory: dict[str, int] | None = None


class _Process:
    """The coprocess. A kernel that faults or hangs ends it, and the next request starts another."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process, self.lineup = self._start()

    def _start(self) -> tuple[subprocess.Popen[str], dict[str, Any]]:
        process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert process.stdout is not None
        line = process.stdout.readline()
        if not line:
            raise SystemExit(process.wait() or 1)
        return process, json.loads(line)

    def send(self, request: object) -> None:
        """Makes a request, without waiting for its reply."""
        if self._process.poll() is not None:
            self._process, _ = self._start()
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(request) + "\n")
        self._process.stdin.flush()

    def receive(self) -> dict[str, Any]:
        """Waits for a reply, and raises if it reports a failure."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise BurstError(f"the CLI ended with status {self._process.wait()}")
        reply: dict[str, Any] = json.loads(line)
        if "failed" in reply:
            if reply["failed"]["fatal"]:
                self._process.wait()
            raise BurstError(reply["failed"]["message"])
        if "skipped" in reply:
            raise BurstError(reply["skipped"]["message"])
        return reply

    def close(self) -> None:
        """Lets the CLI end."""
        if self._process.poll() is None:
            self._process.communicate()


class Server:
    """One build of the CLI. If it runs as several processes, they take each entrant's bursts in turn."""

    def __init__(self, path: str, arguments: list[str], processes: int = 1) -> None:
        self.path = path
        self._processes = [_Process([path, "bench", "--serve", *arguments]) for _ in range(processes)]
        self._bursts: Counter[tuple[int, int, bool]] = Counter()
        lineup = self._processes[0].lineup
        self.method = Method(**lineup["method"])
        self.cases = [Case(**case) for case in lineup["cases"]]
        self.variants: list[str] = lineup["variants"]

    def begin_setup(self) -> None:
        """Has the CLI make its data and compile its kernels, without waiting for it."""
        self._processes[0].send("precompile")

    def finish_setup(self) -> str:
        """Waits for `begin_setup`, and returns the GPU's name."""
        first, *others = self._processes
        device = str(first.receive()["ready"]["device"])
        # These find the kernels in the driver's cache.
        for process in others:
            process.send("precompile")
        for process in others:
            process.receive()
        return device

    def burst(self, case: int, variant: int, baseline: bool) -> Burst:
        """Times one burst."""
        process = self._processes[self._bursts[case, variant, baseline] % len(self._processes)]
        self._bursts[case, variant, baseline] += 1
        process.send({"burst": {"case": case, "variant": variant, "baseline": baseline}})
        timed = process.receive()["timed"]
        return Burst(timed["kernel"], timed["micros"], timed.get("memory"))

    def close(self) -> None:
        """Lets the CLI end."""
        for process in self._processes:
            process.close()
