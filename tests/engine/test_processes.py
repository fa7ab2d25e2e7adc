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
    return driver(x) + (kind == "differs elsewhere" and os.getpid() != here)

store = field(1000)
with dask.config.set(num_workers=2, scheduler="threads" if kind == "threads" else None):
    result = pi.importance(model, store, out=log + ".zarr")
xr.testing.assert_allclose(result, pi.importance(driver, store))
helpers = {int(line.split()[0]) for line in open(log)} - {here}
assert not any(map(psutil.pid_exists, helpers))
print(len(helpers))
"""


@pytest.mark.parametrize(
    ("kind", "helpers"),
    [("plain", 1), ("cannot be sent", 0), ("differs elsewhere", 1), ("threads", 0)],
)
def test_the_result_is_the_same_wherever_the_model_runs(kind, helpers, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}")
    command = [sys.executable, script, kind, tmp_path / "calls"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == (f"the script runs\n{helpers}\n", "")
