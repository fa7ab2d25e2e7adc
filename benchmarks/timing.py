"""What the benchmarks share: whole-call timing and table printing."""

import os
import platform
import time
from functools import cache
from typing import NamedTuple

import numpy as np

import patchimp as pi

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MANY_CORES = CORES >= 16  # where some targets differ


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
