"""Times ferrofuse against other libraries, or against another build of itself, on one GPU in one run.

Other arguments go to `ferrofuse bench`: FILTER, --sweep SEED, --steady, --arch ARCH (repeatable).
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
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from contest import Rivals, baselines, contest, describe, other_build, peer_of
from ours import BurstError, Case, Server
from quack_tiles import QUACK_TILES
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


def _compile_jobs(cases: list[Case], without: list[str]) -> list[tuple[dict[str, Any], str]]:
    """A problem and an entrant's name for each thing that has to be compiled, the slowest first."""
    slow: dict[object, tuple[dict[str, Any], str]] = {}
    gates = {}
    for case in cases:
        problem, op = case.problem, case.problem["op"]
        if op == "experts" or (op == "model" and not case.baseline):
            slow[case.name] = (problem, "inductor")
        elif op == "attention" and not (case.baseline or problem["paged"]):
            sizes = (problem["head_size"], problem["q_heads"] // problem["kv_heads"], problem["causal"])
            slow[sizes, min(problem["queries"], 1024)] = (problem, "flash4")
        elif op == "dual-gemm":
            gates[problem["m"], problem["n"]] = (problem, "inductor")
            if problem["format"] == "bf16" and not problem["offsets"]:
                slow |= {tile: (problem, f"quack:{tile}") for tile in QUACK_TILES}
    return [job for job in [*slow.values(), *gates.values()] if peer_of(job[1]) not in without]


def _compile_elsewhere(cases: list[Case], without: list[str]) -> list[subprocess.Popen[bytes]]:
    """Starts processes that share out the peers' compilation, and leave it in their caches on disk."""
    jobs = _compile_jobs(cases, without)
    count = min(len(jobs), max((os.cpu_count() or 1) * 3 // 4, 1))
    compilers = []
    for first in range(count):
        with tempfile.TemporaryFile("w+") as share:
            json.dump(jobs[first::count], share)
            share.seek(0)
            compilers.append(subprocess.Popen([sys.executable, str(HERE / "theirs.py")], stdin=share))
    return compilers


def _against_peers(server: Server, without: list[str], command: str) -> Setup:
    # The compiled functions are small: a pool of compiler processes would only slow the start.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    server.begin_setup()
    compilers = _compile_elsewhere(server.cases, without)

    # PyTorch takes seconds to import, so the other processes are started first.
    import optional
    import theirs
    from timing import Timer

    timer = Timer(server.method)
    _note("PyTorch is up")
    # This loads the peers and Inductor, and has cuDNN make its plans, while the other processes work.
    # Whatever fails here fails again in its case, and is reported there.
    for case in server.cases:
        if make := theirs.makers(case.problem, without).get("cudnn"):
            with contextlib.suppress(Exception):
                make().run()
    if any(case.problem["op"] != "attention" for case in server.cases):
        with contextlib.suppress(Exception):
            theirs.compile_for({"op": "dual-gemm", "m": 8, "n": 64}, "inductor")
    for peer, why in optional.missing.items():
        _note(f"{peer} cannot be loaded, and is left out: {why}")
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
        makers = theirs.makers(case.problem, without)
        peers = {name: timer.entrant(make, case.launches) for name, make in makers.items()}
        if case.baseline:
            return [own | peers for own in baselines(server, index, case.baseline)]
        return [peers] * len(server.variants)

    results = Results(gpu, theirs.versions(), command, tflops, tbps, missing=optional.missing)
    return results, range(len(server.cases)), rivals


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
            f"{ratio:.3f}x {row.fastest}" if (ratio := row.ratio()) else f"failed: {row.errors}"
            for row in rows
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
        "--against", metavar="PATH", help="another build of the CLI, to time in the peers' place"
    )
    parser.add_argument("--out", type=Path, help="write the results here as JSON, after every case")
    parser.add_argument("--without", default="", metavar="PEERS", help="comma-separated peers to leave out")
    parser.add_argument("--rounds", type=int, help="bursts per case and side (default: as `bench`)")
    parser.add_argument(
        "--processes", type=int, help="processes of each build, which take turns at the rounds (default: 1)"
    )
    parser.add_argument(
        "--tune", action="append", default=[], help="as `bench`; not given to the other build"
    )
    arguments, forwarded = parser.parse_known_args()
    if arguments.program is None:
        parser.error("no ferrofuse CLI was found: build it, or name it with --program")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.processes is not None and not 1 <= arguments.processes <= (arguments.rounds or 1):
        parser.error("--processes N must be at least 1, and needs --rounds of N or more")
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(1 << 32))

    tunings = [f"--tune={tune}" for tune in arguments.tune]
    names = ("against", "without", "rounds", "processes")
    options = [f"--{name}={value}" for name in names if (value := getattr(arguments, name))]
    command = shlex.join(["python3", "scripts/peers", *forwarded, *tunings, *options])
    try:
        with contextlib.ExitStack() as servers:

            def start(path: str, flags: list[str]) -> Server:
                return servers.enter_context(
                    contextlib.closing(Server(path, flags, arguments.processes or 1))
                )

            server = start(arguments.program, forwarded + tunings)
            if arguments.against:
                setup = _against_build(server, start(arguments.against, forwarded), command)
            else:
                setup = _against_peers(server, arguments.without.split(","), command)
            results = _measure(server, setup, arguments.rounds or server.method.rounds, arguments.out)
    except (BurstError, ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(terminal_report(results))
    return int(any(row.errors for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
