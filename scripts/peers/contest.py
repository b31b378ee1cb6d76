"""Times one case: every entrant in turn, round after round. None of it needs PyTorch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ours import Burst, Server
from results import Row


def describe(error: Exception) -> str:
    """An exception in one line."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def peer_of(entrant: str) -> str:
    """A peer may enter in several configurations, as `quack:TILE`. The fastest of them counts."""
    return entrant.partition(":")[0]


@dataclass
class Entrant:
    """One side of a comparison. After a failure it runs no more bursts."""

    burst: Callable[[], Burst]
    bursts: list[Burst] = field(default_factory=list)
    error: str | None = None

    def run_burst(self) -> None:
        """Runs one burst, and keeps its result or its failure."""
        if self.error is None:
            try:
                self.bursts.append(self.burst())
            except Exception as error:
                self.error = describe(error)

    def median(self) -> float:
        """The median time of all its launches."""
        return statistics.median(micros for burst in self.bursts for micros in burst.micros)


# For each of our variants, what it is compared with, by name. Variants may share entrants.
Rivals = list[dict[str, Entrant]]


def baselines(server: Server, index: int, name: str) -> Rivals:
    """The plainer problem of ours that a case is compared with."""
    variants = range(len(server.variants))
    return [{name: Entrant(partial(server.burst, index, variant, True))} for variant in variants]


def other_build(server: Server, index: int, other: Server) -> Rivals:
    """The same case in another build, for the same architecture. Tunings apply to this build only."""
    its_index = [case.name for case in other.cases].index(server.cases[index].name)
    variants = range(len(other.variants))
    entrants = [Entrant(partial(other.burst, its_index, variant, False)) for variant in variants]
    tunings = len(server.variants) // len(other.variants)
    return [{"other build": entrant} for entrant in entrants for _ in range(tunings)]


def contest(server: Server, index: int, rivals: Rivals, rounds: int) -> list[Row]:
    """A row for each of our variants."""
    case = server.cases[index]
    ours = [Entrant(partial(server.burst, index, variant, False)) for variant in range(len(server.variants))]
    others = {id(entrant): entrant for named in rivals for entrant in named.values()}
    order = [*ours, *others.values()]
    for _ in range(rounds):
        for entrant in order:
            entrant.run_burst()
        order.reverse()

    rows = []
    for variant, entrant, its_rivals in zip(server.variants, ours, rivals, strict=True):
        row = Row(case.set, case.shape, variant, case.flops, case.bytes)
        row.fp8 = (case.problem.get("format"), case.problem.get("quantised")) == ("fp8", "all")
        if entrant.bursts:
            row.kernel, row.memory = entrant.bursts[0].kernel, entrant.bursts[0].memory
        row.micros = None if entrant.error else entrant.median()
        for name, rival in its_rivals.items():
            if not rival.error:
                row.peers[peer_of(name)] = min(rival.median(), row.peers.get(peer_of(name), math.inf))
        row.errors = {name: it.error for name, it in {"ours": entrant, **its_rivals}.items() if it.error}
        rows.append(row)
    return rows
