"""A run's results as tables, for a terminal or in Markdown."""

from __future__ import annotations

from results import Results, Row

Table = list[list[str]]

CASE_HEADER = ["shape", "ours, us", "peer, us", "peer", "ratio", "rate", "of limit", "other peers", "memory"]


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _times(ratio: float | None) -> str:
    return _number(ratio, "{:.3f}x")


def case_cells(results: Results, row: Row) -> list[str]:
    """One case under `CASE_HEADER`."""
    rate, share = results.rate(row) or ("-", None)
    others = sorted(row.peers, key=row.peers.__getitem__)[1:]
    return [
        row.shape,
        _number(row.micros, "{:.1f}"),
        _number(row.peers.get(row.fastest or ""), "{:.1f}"),
        row.fastest or "-",
        _times(row.ratio()),
        rate,
        _number(share, "{:.0%}"),
        ", ".join(f"{peer} {_times(row.ratio(peer))}" for peer in others) or "-",
        _number(row.memory_ratio, "{:.1%}"),
    ]


def summary_table(results: Results) -> Table:
    """Each set's geometric mean and lowest ratio: against each case's fastest peer, then against each."""
    names = sorted({peer for row in results.rows for peer in row.peers})
    table = [["set", "cases", "geometric mean", "lowest", "strongest peer", "mean (lowest) against each"]]
    for best, *each in zip(results.summaries(), *map(results.summaries, names), strict=True):
        timed = len(best.ratios)
        cases = str(timed) if timed == best.cases else f"{timed} of {best.cases}"
        apart = [f"{it.peers[0]} {_times(it.mean)} ({_times(it.worst)})" for it in each if it.ratios]
        against = [", ".join(best.peers) or "-", ", ".join(apart) if len(apart) > 1 else "-"]
        table.append([best.name, cases, _times(best.mean), _times(best.worst), *against])
    return table


def heading(results: Results) -> str:
    """The GPU, the software and the measured limits."""
    if results.peak_tflops is None and results.peak_tbps is None:
        return f"{results.card}; {results.software}"
    tflops, tbps = _number(results.peak_tflops, "{:.0f}"), _number(results.peak_tbps, "{:.2f}")
    return f"{results.card}; {results.software}; measured limits {tflops} TFLOP/s and {tbps} TB/s"


def _filled_columns(table: Table) -> Table:
    keep = [index for index in range(len(table[0])) if any(line[index] != "-" for line in table[1:])]
    return [[line[index] for index in keep] for line in table]


def plain(table: Table) -> str:
    """Aligned columns."""
    table = _filled_columns(table)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(" ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def markdown(table: Table) -> str:
    """A Markdown table."""
    header, *body = _filled_columns(table)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])


def _failures(results: Results) -> list[str]:
    return [f"NOT RUN {peer}: {why}" for peer, why in results.missing.items()] + [
        f"FAILED {row.group} {row.shape}: {who}: {why}"
        for row in results.rows
        for who, why in row.errors.items()
    ]


def terminal_report(results: Results) -> str:
    """Every case, then the sets' figures, then what failed."""
    cases = [["set", *CASE_HEADER, "kernel"]]
    for group, rows in results.groups().items():
        cases += [[group, *case_cells(results, row), row.kernel or "-"] for row in rows]
    return "\n".join([plain(cases), "", heading(results), plain(summary_table(results)), *_failures(results)])


def markdown_report(results: Results) -> str:
    """The sets' figures, then a table for each set."""
    parts = [f"{heading(results)}. Command: `{results.command}`.", markdown(summary_table(results))]
    for group, rows in results.groups().items():
        parts += [f"### {group}", markdown([CASE_HEADER, *(case_cells(results, row) for row in rows)])]
    return "\n\n".join(parts + _failures(results))
