"""Turns the JSON of a peers run into Markdown tables, on standard output, and an SVG chart."""

from __future__ import annotations

import argparse
import math
from html import escape
from pathlib import Path

from results import Results
from tables import markdown_report

WIDTH, LABELS, MARGIN, LINE = 860, 330, 60, 16
TICKS = [0.25, 0.35, 0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 16.0]
FASTER, SLOWER, INK, GRID = "#2166ac", "#d6604d", "#24292f", "#d8dee4"


def _text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def chart(results: Results) -> str:
    """A bar for each case, from 1x to its ratio, on a logarithmic axis."""
    ratios = [ratio for row in results.rows if (ratio := row.ratio())]
    low, high = min([0.85, *ratios]), max([1.2, *ratios])

    def x_of(ratio: float) -> float:
        return LABELS + MARGIN + (WIDTH - LABELS - 2 * MARGIN) * math.log(ratio / low, high / low)

    top = y = 4 * LINE
    bars = []
    for summary, rows in zip(results.summaries(), results.groups().values(), strict=False):
        y += LINE + LINE // 2
        mean = f": {summary.mean:.2f}x {', '.join(summary.peers)}" if summary.mean else ""
        bars.append(_text(12, y, summary.name + mean, weight="bold"))
        for row in rows:
            y += LINE
            bars.append(_text(LABELS, y, row.shape, "end"))
            ratio = row.ratio()
            if ratio is None:
                bars.append(_text(x_of(1) + 4, y, "failed"))
                continue
            left, right = sorted((x_of(1), x_of(ratio)))
            size = f'width="{max(right - left, 1):.1f}" height="{LINE - 4}"'
            colour = FASTER if ratio >= 1 else SLOWER
            bars.append(f'<rect x="{left:.1f}" y="{y - 10}" {size} fill="{colour}"/>')
            label = f"{ratio:.2f}"
            bars.append(_text(right + 4, y, label) if ratio >= 1 else _text(left - 4, y, label, "end"))

    height = y + LINE
    axis = [_text(12, 24, f"The fastest peer's time over ours, on an {results.card}", weight="bold")]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        colour = INK if tick == 1 else GRID
        axis.append(f'<path d="M{x_of(tick):.1f} {top}V{height - 8}" stroke="{colour}"/>')
        axis.append(_text(x_of(tick), top - 6, f"{tick:g}x", "middle"))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *axis, *bars, "</svg>\n"])


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that the peers script wrote")
    parser.add_argument("--svg", type=Path, help="where to write the chart")
    parser.add_argument("--only", default="", help="comma-separated parts of the sets' names to keep")
    parser.add_argument("--without", help="comma-separated parts of the sets' names to leave out")
    arguments = parser.parse_args()
    results = Results.load(arguments.results)
    only, without = arguments.only.split(","), arguments.without.split(",") if arguments.without else []
    results.rows = [
        row
        for row in results.rows
        if any(part in row.group for part in only) and not any(part in row.group for part in without)
    ]
    if not results.rows:
        parser.error("no set is left")
    print(markdown_report(results))
    if arguments.svg:
        arguments.svg.write_text(chart(results))


if __name__ == "__main__":
    main()
