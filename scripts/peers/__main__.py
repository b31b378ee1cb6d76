"""Times ferrofuse against PyTorch, or against another build of itself, on one GPU in one run.

Arguments other than those below go to `ferrofuse bench`: FILTER, --sweep SEED, --arch ARCH (repeatable).
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from contest import Rivals, baselines, contest, describe, other_build
from ours import BurstError, Case, Server
from results import Results
from tables import terminal_report

HERE = Path(__file__).resolve().parent
STARTED = time.monotonic()

# An empty table of results, the indices of the cases to time, and a function that gives a case's rivals.
Setup = tuple[Results, Iterable[int], Callable[[int], Rivals]]


def _note(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def _find_cli() -> str | None:
    """The CLI beside a bundled script, else the checkout's release build, else the one on PATH."""
    places = [HERE.parent / "ferrofuse", HERE.parent.parent / "target" / "release" / "ferrofuse"]
    return next((str(place) for place in places if place.is_file()), shutil.which("ferrofuse"))


def _compile_elsewhere(cases: list[Case]) -> list[subprocess.Popen[bytes]]:
    """Starts processes that share out the cases' compiled functions, and leave them in Inductor's cache."""
    gates = {
        (it.problem["m"], it.problem["n"]): it.problem for it in cases if it.problem["op"] == "dual-gemm"
    }
    models = [it.problem for it in cases if it.problem["op"] == "model"]
    count = min(len(models) + (len(gates) + 1) // 2, max((os.cpu_count() or 1) // 2, 1))
    shares = [json.dumps([*models, *gates.values()][first::count]) for first in range(count)]
    return [subprocess.Popen([sys.executable, str(HERE / "theirs.py"), share]) for share in shares]


def _against_pytorch(server: Server, command: str) -> Setup:
    # The compiled functions are small: a pool of compiler processes would only slow the start.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    server.begin_setup()
    compilers = _compile_elsewhere(server.cases)

    # PyTorch takes seconds to import, so the other processes are started first.
    import theirs
    from timing import Timer

    timer = Timer(server.method)
    _note("PyTorch is up")
    # Whatever fails while warming up fails again in its case, and is reported there.
    for case in server.cases:
        if case.problem["op"] == "attention" and not case.baseline:
            with contextlib.suppress(Exception):
                for peer in theirs.peers(case.problem).values():
                    peer.run()
    if compilers:
        # This loads the compiler itself, while the other processes work.
        with contextlib.suppress(Exception):
            theirs.compile_for({"op": "dual-gemm", "m": 8, "n": 64})
    gpu = server.finish_setup()
    for compiler in compilers:
        compiler.wait()
    _note("both sides' kernels are compiled")

    tflops = tbps = None
    try:
        tflops, tbps = timer.limits()
    except Exception as error:
        _note(f"the GPU's limits could not be measured: {describe(error)}")

    def rivals(index: int) -> Rivals:
        case = server.cases[index]
        if case.baseline:
            return baselines(server, index, case.baseline)
        return [timer.entrants(partial(theirs.peers, case.problem), case.launches)] * len(server.variants)

    return Results(gpu, theirs.versions(), command, tflops, tbps), range(len(server.cases)), rivals


def _against_build(server: Server, other: Server, command: str) -> Setup:
    server.begin_setup()
    other.begin_setup()
    gpu = server.finish_setup()
    other.finish_setup()
    _note("both builds' kernels are compiled")
    known = {case.name for case in other.cases}
    if unknown := sorted({case.set for case in server.cases if case.name not in known}):
        _note(f"leaving out the cases that the other build lacks, in {', '.join(unknown)}")
    indices = [index for index, case in enumerate(server.cases) if case.name in known]
    results = Results(gpu, f"against {other.path}", command, None, None)
    return results, indices, lambda index: other_build(server, index, other)


def _measure(server: Server, setup: Setup, rounds: int, path: Path | None) -> Results:
    results, indices, rivals = setup
    for index in indices:
        rows = contest(server, index, rivals(index), rounds)
        results.rows += rows
        ratios = " ".join(
            f"{ratio:.3f}x" if (ratio := row.ratio()) else f"failed: {row.errors}" for row in rows
        )
        _note(f"{server.cases[index].name}: {ratios}")
        if path:
            results.save(path)
    return results


def main() -> int:
    """The command line. The exit status is 1 if anything failed, a peer included."""
    parser = argparse.ArgumentParser(prog="peers", description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default=_find_cli(), help="the ferrofuse CLI")
    parser.add_argument(
        "--against", metavar="PATH", help="another build of the CLI, to time in PyTorch's place"
    )
    parser.add_argument("--out", type=Path, help="write the results here as JSON, after every case")
    parser.add_argument("--rounds", type=int, help="bursts per case and side (default: as `bench`)")
    parser.add_argument(
        "--tune", action="append", default=[], help="as `bench`; not given to the other build"
    )
    arguments, forwarded = parser.parse_known_args()
    if arguments.program is None:
        parser.error("no ferrofuse CLI was found: build it, or name it with --program")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(1 << 32))

    tunings = [f"--tune={tune}" for tune in arguments.tune]
    options = [f"--{name}={value}" for name in ("against", "rounds") if (value := getattr(arguments, name))]
    command = shlex.join(["python3", "scripts/peers", *forwarded, *tunings, *options])
    try:
        with contextlib.ExitStack() as servers:
            server = servers.enter_context(contextlib.closing(Server(arguments.program, forwarded + tunings)))
            if arguments.against:
                other = servers.enter_context(contextlib.closing(Server(arguments.against, forwarded)))
                setup = _against_build(server, other, command)
            else:
                setup = _against_pytorch(server, command)
            results = _measure(server, setup, arguments.rounds or server.method.rounds, arguments.out)
    except (BurstError, ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(terminal_report(results))
    return int(any(row.errors for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
