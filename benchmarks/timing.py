"""What the benchmarks share: whole-call timing, the real data's folder and table printing."""

import os
import platform
import time
from pathlib import Path
from typing import NamedTuple

DATA = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared" / "data"))
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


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
    tuned_seconds: float | None = None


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
