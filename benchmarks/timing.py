"""What the benchmarks share: the command line, whole-call timing and table printing."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple

import numpy as np

import patchimp as pi

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MANY_CORES = CORES >= 16  # where some targets differ
RACE_COLUMNS = [
    "case",
    "peer",
    "peer (s)",
    "patchimp (s)",
    "ratio",
    "target",
    "route",
    "difference",
]


class Race(NamedTuple):
    """One whole call of patchimp beside its fastest peer."""

    case: str
    peer: str
    peer_seconds: float
    seconds: float
    target: float  # the least ratio that the project accepts
    route: str
    difference: float
    tolerance: float

    def report(self):
        """Print a row of `RACE_COLUMNS`, and fail if the two tools' answers differ."""
        seconds = f"{self.peer_seconds:.3g}", f"{self.seconds:.3g}"
        ratios = f"{self.peer_seconds / self.seconds:.1f}x", f"{self.target}x"
        print_row(self.case, self.peer, *seconds, *ratios, self.route, f"{self.difference:.0e}")
        if not self.difference <= self.tolerance:
            sys.exit("The answers differ from the peer's.")


def run_cases(description, cases, columns=(), *, options=None, by_default=None):
    """Run the cases that the command line names, and exit with an error if any of them fails.

    Each case runs in a new process, so that none gains from what another has compiled or loaded.

    Args:
        description: The text of `--help`.
        cases: Functions in a list, or by name in a dict. Each is called with the scale, and with
            the further options as keywords. It prints its rows, or returns a `Race`.
        columns: The header of the cases' table. Without it, each case prints a table of its own.
        options: For each further flag, such as "--device", the keywords of `add_argument`.
        by_default: The names of the cases to run when none is named, if that is not all of them.
    """
    if not isinstance(cases, dict):
        cases = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--scale", type=float, default=1, help="times the size of the data")
    parser.add_argument("--here", choices=cases, metavar="CASE", help="run one in this process")
    for flag, keywords in (options or {}).items():
        parser.add_argument(flag, **keywords)
    settings = vars(parser.parse_args())
    names, name_here, scale = settings.pop("cases"), settings.pop("here"), settings.pop("scale")
    unknown = [name for name in names if name not in cases]
    if unknown:
        parser.error(f"unknown cases: {', '.join(unknown)}. Choose from: {', '.join(cases)}")

    if name_here:
        outcome = cases[name_here](scale, **settings)
        if isinstance(outcome, Race):
            outcome.report()
        return

    if columns:
        print_header(*columns)
    failed = []
    for name in names or by_default or cases:
        if subprocess.call([sys.executable, *sys.orig_argv[1:], "--here", name]):
            failed.append(name)
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


def in_a_folder(case):
    """Give a case a temporary folder as its first argument."""

    @wraps(case)
    def with_folder(scale, **settings):
        with tempfile.TemporaryDirectory() as folder:
            return case(Path(folder), scale, **settings)

    return with_folder


@cache
def import_everything():
    """patchimp imports on first use what a peer imports before the clock starts."""
    patches = np.random.default_rng(0).random((16, 2, 1, 1))
    store = pi.from_arrays(patches, target=patches[:, 0, 0, 0])
    pi.importance(lambda batch: batch[:, 0, 0, 0], store, progress=False)


def timed(call, repeats=1):
    """The wall-clock seconds of the quickest of some calls, and what the last one returned."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        value = call()
        best = min(best, time.perf_counter() - start)
    return best, value


def print_header(*columns):
    print(f"\n{platform.machine()}, {CORES} cores, Python {platform.python_version()}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
