"""What a run measured, as saved in JSON, and the figures that follow from it."""

from __future__ import annotations

import json
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

# Sets whose names begin so are also summed up as one.
UNIONS = {"gemm-": "gemm, all"}


@dataclass
class Row:
    """One case, as one variant of ours (an architecture, a tuning) ran it."""

    set: str
    shape: str
    variant: str
    flops: float
    bytes: float
    kernel: str = ""
    micros: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    memory: dict[str, int] | None = None
    # Whether both operands are FP8, which tensor cores multiply at twice the rate of bf16.
    fp8: bool = False

    @property
    def group(self) -> str:
        """The set, with the variant if there is one."""
        return f"{self.set} [{self.variant}]" if self.variant else self.set

    @property
    def fastest(self) -> str | None:
        """The name of the fastest peer."""
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def memory_ratio(self) -> float | None:
        """For a whole model: the GPU memory in use, over its weights, cache and activations together."""
        return self.memory["in_use"] / self.memory["needed"] if self.memory else None

    def ratio(self, peer: str | None = None) -> float | None:
        """A peer's time over ours; by default the fastest peer's."""
        peer = peer or self.fastest
        return self.peers[peer] / self.micros if self.micros and peer in self.peers else None


@dataclass(frozen=True)
class Summary:
    """The ratios of one set."""

    name: str
    cases: int
    ratios: list[float]
    # The peers that those are against, the most frequent first.
    peers: list[str]

    @property
    def mean(self) -> float | None:
        """The geometric mean."""
        return statistics.geometric_mean(self.ratios) if self.ratios else None

    @property
    def worst(self) -> float | None:
        """The lowest ratio."""
        return min(self.ratios, default=None)


@dataclass
class Results:
    """A whole run."""

    # The GPU's name.
    card: str
    software: str
    command: str
    peak_tflops: float | None
    peak_tbps: float | None
    rows: list[Row] = field(default_factory=list)
    # The peers that could not be loaded, each with the reason.
    missing: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Writes the run as JSON."""
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        """Reads what `save` wrote."""
        saved = json.loads(path.read_text())
        return cls(**{**saved, "rows": [Row(**row) for row in saved["rows"]]})

    def groups(self) -> dict[str, list[Row]]:
        """The rows of each set and variant."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups

    def summaries(self, peer: str | None = None) -> list[Summary]:
        """Each set against one peer; by default against each case's fastest."""
        groups = self.groups()
        for row in self.rows:
            for prefix, name in UNIONS.items():
                if row.set.startswith(prefix):
                    groups.setdefault(row.group.replace(row.set, name), []).append(row)

        def summary(name: str, rows: list[Row]) -> Summary:
            ratios = [ratio for row in rows if (ratio := row.ratio(peer))]
            wins = Counter(peer or row.fastest or "" for row in rows if row.ratio(peer))
            return Summary(name, len(rows), ratios, [winner for winner, _ in wins.most_common()])

        return [summary(name, rows) for name, rows in groups.items()]

    def rate(self, row: Row) -> tuple[str, float] | None:
        """A row's rate in the unit that limits it, and its share of the GPU's measured limit."""
        if not (row.micros and self.peak_tflops and self.peak_tbps):
            return None
        tflops, tbps = row.flops / row.micros / 1e6, row.bytes / row.micros / 1e6
        share = tflops / self.peak_tflops / (2 if row.fp8 else 1)
        if share >= tbps / self.peak_tbps:
            return f"{tflops:.0f} TFLOP/s", share
        return f"{tbps:.2f} TB/s", tbps / self.peak_tbps
