import subprocess
import sys
import time
from pathlib import Path

import xarray as xr

import patchimp as pi
from tests.reference import driver

ROOT = Path(__file__).parents[2]
PREDICTIONS = 320 * 16

NET = """
import os, time
import numpy as np

FOLDER = {folder!r}

def build():
    def predict(x):
        with open(FOLDER + "/calls.log", "a") as log:
            print(len(x), file=log)
        if not os.path.exists(FOLDER + "/hurry"):
            time.sleep(0.02)
        return 5 * x[:, 0].mean(axis=(1, 2)) + np.tanh(x[:, 1, 2, 2])
    return predict
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(*arguments, **options):
    command = [sys.executable, "-m", "patchimp", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def saved_answers(out):
    """Return the file of each answer that a run has saved, and when it was written."""
    return {
        file: file.stat().st_mtime_ns
        for file in Path(out).glob("_run/blocks-*/*")
        if file.suffix != ".partial"
    }


def rows_predicted(job):
    return sum(map(int, (job.parent / "calls.log").read_text().split()))


def assert_undisturbed(job):
    expected = pi.importance(driver, job.parent / "store.zarr")
    xr.testing.assert_allclose(pi.open_result(job.parent / "out.zarr"), expected)
    assert not (job.parent / "out.zarr" / "_run").exists()
