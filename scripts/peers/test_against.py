"""`--against`, with stand-ins for the two builds of the CLI. None of it needs PyTorch or a GPU."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from results import Results

# It has a variant for each `--tune`, and case `i` takes `micros[i]` plus the variant's index.
# With `--tiring`, each burst that the process has already run adds 100.
STAND_IN = """#!{python}
import json, sys
micros = {micros}
case = dict(shape="M1", problem={{}}, flops=1, bytes=1, launches=5, baseline=None)
method = dict(rounds=2, rest_ms=0, flush_bytes=0, lead_in=0, warm_ups=0)
variants = [it.removeprefix("--tune=") for it in sys.argv if it.startswith("--tune=")] or [""]
cases = [dict(case, set=name) for name in micros]
print(json.dumps(dict(method=method, variants=variants, cases=cases)), flush=True)
bursts = 0
for request in map(json.loads, sys.stdin):
    if request == "precompile":
        reply = dict(ready=dict(device="GPU"))
    elif time := list(micros.values())[request["burst"]["case"]]:
        reply = dict(timed=dict(kernel="k", micros=[time + request["burst"]["variant"] + 100 * bursts]))
        bursts += "--tiring" in sys.argv
    else:
        reply = dict(failed=dict(message="wrong result", fatal=False))
    print(json.dumps(reply), flush=True)
"""


def run(ours: dict[str, int], other: dict[str, int], *flags: str) -> tuple[int, Results]:
    """The script's exit status and results, for builds whose sets take these times. A time of 0 fails."""
    with tempfile.TemporaryDirectory() as name:
        paths = {flag: Path(name) / flag for flag in ("program", "against", "out")}
        for flag, micros in (("program", ours), ("against", other)):
            paths[flag].write_text(STAND_IN.format(python=sys.executable, micros=micros))
            paths[flag].chmod(0o700)
        command = [
            sys.executable,
            str(Path(__file__).parent),
            *(f"--{it}={paths[it]}" for it in paths),
            *flags,
        ]
        return subprocess.run(command, capture_output=True).returncode, Results.load(paths["out"])


class AgainstTest(unittest.TestCase):
    def test_cases_are_matched_by_name(self) -> None:
        status, results = run({"new": 1, "a": 10, "b": 20}, {"b": 10, "a": 30})
        self.assertEqual(
            (status, [(row.set, row.ratio()) for row in results.rows]), (0, [("a", 3), ("b", 0.5)])
        )

    def test_tunings_apply_to_this_build_only(self) -> None:
        _, results = run({"a": 1}, {"a": 4}, "--tune", "x=1", "--tune", "x=2")
        self.assertEqual([(row.variant, row.ratio()) for row in results.rows], [("x=1", 4), ("x=2", 2)])

    def test_processes_share_the_rounds(self) -> None:
        for processes, micros in (("1", 151), ("2", 51), ("4", 1)):
            _, results = run({"a": 1}, {"a": 2}, "--tiring", "--rounds=4", f"--processes={processes}")
            self.assertEqual(
                (results.rows[0].micros, results.rows[0].peers), (micros, {"other build": micros + 1})
            )

    def test_a_failed_case_does_not_lose_the_others(self) -> None:
        status, results = run({"a": 0, "b": 2}, {"a": 1, "b": 2})
        self.assertEqual((status, [row.ratio() for row in results.rows]), (1, [None, 1]))
