"""A run's results as tables, for a terminal or in Markdown."""

from __future__ import annotations

from results import Results, Row

Table = list[list[str]]

CASE_HEADER = ["shape", "ours, us", "peer, us", "peer", "ratio", "rate", "of limit", "vs flash", "memory"]


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _times(ratio: float | None) -> str:
    return _number(ratio, "{:.3f}x")


def case_cells(results: Results, row: Row) -> list[str]:
    """One case under `CASE_HEADER`."""
    rate, share = results.rate(row) or ("-", None)
    return [
        row.shape,
        _number(row.micros, "{:.1f}"),
        _number(row.peers.get(row.fastest or ""), "{:.1f}"),
        row.fastest or "-",
        _times(row.ratio()),
        rate,
        _number(share, "{:.0%}"),
        _times(row.ratio("flash")),
        _number(row.memory_ratio, "{:.1%}"),
    ]


def summary_table(results: Results) -> Table:
    """Each set's geometric mean and lowest ratio."""
    table = [["set", "cases", "geometric mean", "lowest", "mean vs flash", "lowest vs flash"]]
    for best, flash in zip(results.summaries(), results.summaries("flash"), strict=True):
        timed = len(best.ratios)
        cases = str(timed) if timed == best.cases else f"{timed} of {best.cases}"
        table.append([best.name, cases, *map(_times, (best.mean, best.worst, flash.mean, flash.worst))])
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
    return [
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
