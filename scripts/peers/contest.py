"""Times one case: every entrant in turn, round after round."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import theirs
from ours import Program
from results import Row


def describe(error: Exception) -> str:
    """An exception in one line."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@dataclass
class Entrant:
    """One side of a comparison. After a failure it takes no more turns."""

    burst: Callable[[], tuple[str, list[float]]]
    kernel: str = ""
    micros: list[float] = field(default_factory=list)
    error: str | None = None

    def take_turn(self) -> None:
        """Runs one burst."""
        if self.error is None:
            try:
                self.kernel, micros = self.burst()
                self.micros += micros
            except Exception as error:
                self.error = describe(error)


def _peer_entrant(timer: theirs.Timer, peer: theirs.Peer, launches: int) -> Entrant:
    captured = cache(partial(theirs.Captured, peer.run))
    return Entrant(lambda: ("", timer.checked_burst(peer, captured(), launches)))


def contest(program: Program, timer: theirs.Timer, index: int, rounds: int) -> list[Row]:
    """A row for each of our variants."""
    case = program.cases[index]
    variants = range(len(program.variants))
    ours = [Entrant(partial(program.burst, index, variant, False)) for variant in variants]
    if case.baseline:
        others = [Entrant(partial(program.burst, index, variant, True)) for variant in variants]
        rivals = [{case.baseline: entrant} for entrant in others]
    else:
        try:
            peers = theirs.peers(case.problem)
            named = {name: _peer_entrant(timer, peer, case.launches) for name, peer in peers.items()}
        except Exception as error:
            named = {"peers": Entrant(lambda: ("", []), error=describe(error))}
        others, rivals = list(named.values()), [named for _ in variants]

    order = ours + others
    for _ in range(rounds):
        for entrant in order:
            entrant.take_turn()
        order.reverse()

    rows = []
    for variant, entrant, its_rivals in zip(program.variants, ours, rivals, strict=True):
        row = Row(case.set, case.shape, variant, case.flops, case.bytes, entrant.kernel)
        row.micros = None if entrant.error else statistics.median(entrant.micros)
        row.peers = {name: statistics.median(it.micros) for name, it in its_rivals.items() if not it.error}
        row.errors = {name: it.error for name, it in {"ours": entrant, **its_rivals}.items() if it.error}
        rows.append(row)
    return rows
