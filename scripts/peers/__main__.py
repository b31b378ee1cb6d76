"""Times ferrofuse against PyTorch on one card, in one run, by one method, and prints a table.

Arguments other than those below go to `ferrofuse bench`: FILTER, --sweep SEED, --arch ARCH (repeatable).
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from ours import BurstError, Case, Program
from results import Results
from tables import terminal_report

HERE = Path(__file__).resolve().parent
STARTED = time.monotonic()


def _note(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def _find_program() -> str | None:
    """The program beside a bundled script, else the checkout's release build, else the one on PATH."""
    places = [HERE.parent / "ferrofuse", HERE.parent.parent / "target" / "release" / "ferrofuse"]
    return next((str(place) for place in places if place.is_file()), shutil.which("ferrofuse"))


def _gate_shapes(cases: list[Case]) -> list[tuple[int, int]]:
    return sorted({(it.problem["m"], it.problem["n"]) for it in cases if it.problem["op"] == "dual-gemm"})


def _compile_gates_elsewhere(shapes: list[tuple[int, int]]) -> list[subprocess.Popen[bytes]]:
    """Starts processes that share the shapes out, and leave their gates in Inductor's cache."""
    count = min((len(shapes) + 1) // 2, max((os.cpu_count() or 1) // 2, 1))
    shares = [[str(size) for shape in shapes[first::count] for size in shape] for first in range(count)]
    return [subprocess.Popen([sys.executable, str(HERE / "theirs.py"), *share]) for share in shares]


def _measure(program: Program, rounds: int, command: str, path: Path | None) -> Results:
    shapes = _gate_shapes(program.cases)
    program.begin_setup()
    compilers = _compile_gates_elsewhere(shapes)

    # PyTorch takes seconds to import, so the other processes are started first.
    import theirs
    from contest import contest, describe

    timer = theirs.Timer(program.method)
    _note("PyTorch is up")
    # Whatever fails while warming up fails again in its case, and is reported there.
    for case in program.cases:
        if case.problem["op"] == "attention" and not case.baseline:
            with contextlib.suppress(Exception):
                for peer in theirs.peers(case.problem).values():
                    peer.run()
    if shapes:
        with contextlib.suppress(Exception):
            theirs.compile_gate(*shapes[0])
    card = program.finish_setup()
    for compiler in compilers:
        compiler.wait()
    _note("kernels and gates are compiled")

    tflops = tbps = None
    try:
        tflops, tbps = timer.limits()
    except Exception as error:
        _note(f"the card's limits could not be measured: {describe(error)}")
    results = Results(card, theirs.versions(), command, tflops, tbps)
    for index, case in enumerate(program.cases):
        rows = contest(program, timer, index, rounds)
        results.rows += rows
        ratios = " ".join(f"{ratio:.2f}x" if (ratio := row.ratio()) else "failed" for row in rows)
        _note(f"{case.set} {case.shape}: {ratios}")
        if path:
            results.save(path)
    return results


def main() -> int:
    """The command line. The exit status is 1 if anything failed, a peer included."""
    parser = argparse.ArgumentParser(prog="peers", description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default=_find_program(), help="the ferrofuse program")
    parser.add_argument("--out", type=Path, help="write the results here as JSON, after every case")
    parser.add_argument("--rounds", type=int, help="bursts per case and side (default: as `bench`)")
    arguments, forwarded = parser.parse_known_args()
    if arguments.program is None:
        parser.error("no ferrofuse program was found: build it, or name it with --program")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    # A gate is one small kernel: a pool of compiler processes would only slow the start.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(1 << 32))

    program = Program([arguments.program, "bench", "--serve", *forwarded])
    rounds = ["--rounds", str(arguments.rounds)] if arguments.rounds else []
    command = shlex.join(["python3", "scripts/peers", *forwarded, *rounds])
    try:
        results = _measure(program, arguments.rounds or program.method.rounds, command, arguments.out)
    except (BurstError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        program.close()
    print(terminal_report(results))
    return int(any(row.errors for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
