"""Processes help by themselves, from a script with no `__main__` guard."""

import subprocess
import sys

import pytest

from tests.engine.support import ROOT

SCRIPT = """
import os, sys, threading, time
import dask, numpy as np, psutil, xarray as xr
import patchimp as pi
from patchimp._engine import processes
from tests.reference import driver, field

print("the script runs")
processes._SECONDS_WORTH_STARTING = 0
kind, log, here = sys.argv[1], sys.argv[2], os.getpid()
greeted = []
lock = threading.Lock() if kind == "cannot be sent" else None

def model(x):
    if kind == "through a file":
        np.save(log + ".npy", x)
    time.sleep(0.02 * (lock is None or not lock.locked()))
    if kind == "through a file":
        x = np.load(log + ".npy")
    if os.getpid() != here and not greeted:
        greeted.append(print("helped", flush=True))
    if kind == "killed" and os.getpid() != here:
        psutil.Process(here).kill()
        time.sleep(600)
    return driver(x) + (kind == "differs elsewhere" and os.getpid() != here)

store = field(1000)
with dask.config.set(num_workers=2, scheduler="threads" if kind == "threads" else None):
    result = pi.importance(model, store, out=log + ".zarr")
xr.testing.assert_allclose(result, pi.importance(driver, store))
assert not any("LokyProcess" in " ".join(own.cmdline()) for own in psutil.Process().children())
"""


def run_script(kind, folder):
    script = folder / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}")
    command = [sys.executable, "-u", script, kind, folder / "calls"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_no_process_outlives_a_caller_that_is_killed(tmp_path):
    """Its pipes would stay open."""
    assert run_script("killed", tmp_path).stdout == "the script runs\nhelped\n"


@pytest.mark.parametrize(
    ("kind", "helpers"),
    [
        ("plain", 1),
        ("cannot be sent", 0),
        ("differs elsewhere", 1),
        ("through a file", 0),
        ("threads", 0),
    ],
)
def test_the_result_is_the_same_wherever_the_model_runs(kind, helpers, tmp_path):
    run = run_script(kind, tmp_path)
    assert (run.stdout, run.stderr) == ("the script runs\n" + "helped\n" * helpers, "")
