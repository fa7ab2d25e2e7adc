"""Processes help by themselves, from a script with no `__main__` guard."""

import subprocess
import sys

import pytest

from tests.engine.support import ROOT

SCRIPT = """
import os, sys, threading, time
import dask, psutil, xarray as xr
import patchimp as pi
from patchimp._engine import processes
from tests.reference import driver, field

print("the script runs")
processes._SECONDS_WORTH_STARTING = 0
kind, log, here = sys.argv[1], sys.argv[2], os.getpid()
lock = threading.Lock() if kind == "cannot be sent" else None

def model(x):
    with open(log, "a") as file:
        print(os.getpid(), lock is None, file=file)
    time.sleep(0.02)
    if kind == "killed" and os.getpid() != here:
        psutil.Process(here).kill()
        time.sleep(600)
    return driver(x) + (kind == "differs elsewhere" and os.getpid() != here)

store = field(1000)
with dask.config.set(num_workers=2, scheduler="threads" if kind == "threads" else None):
    result = pi.importance(model, store, out=log + ".zarr")
xr.testing.assert_allclose(result, pi.importance(driver, store))
helpers = {int(line.split()[0]) for line in open(log)} - {here}
assert not any(map(psutil.pid_exists, helpers))
print(len(helpers))
"""


def run_script(kind, folder):
    script = folder / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}")
    command = [sys.executable, "-u", script, kind, folder / "calls"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_no_process_outlives_a_caller_that_is_killed(tmp_path):
    """Its pipes would stay open."""
    assert run_script("killed", tmp_path).stdout == "the script runs\n"


@pytest.mark.parametrize(
    ("kind", "helpers"),
    [("plain", 1), ("cannot be sent", 0), ("differs elsewhere", 1), ("threads", 0)],
)
def test_the_result_is_the_same_wherever_the_model_runs(kind, helpers, tmp_path):
    run = run_script(kind, tmp_path)
    assert (run.stdout, run.stderr) == (f"the script runs\n{helpers}\n", "")
