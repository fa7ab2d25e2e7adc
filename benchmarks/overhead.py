"""Measure the direct route's time outside the model, on the network `mid`.

    python -m benchmarks.overhead [CASE ...] [--scale 0.1]

The run takes one thread, so that every second of the whole call is either in the model's own
predict call or outside it.
"""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import onnxruntime
import torch

from benchmarks import architectures as nets
from benchmarks.networks import Job, exported
from benchmarks.timing import print_row, run_cases

DESIGN = nets.DESIGNS["mid"]
POINTS = 2_000
MOST_OUTSIDE = 0.1


@contextmanager
def stopwatch(owner, method):
    """Collect the seconds of each call of a method."""
    original, seconds = getattr(owner, method), []

    def timed(*args, **kwargs):
        start = time.perf_counter()
        result = original(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, method, timed):
        yield seconds


def measure(name, predictor, job, owner, method, target):
    with stopwatch(owner, method) as inside, dask.config.set(scheduler="synchronous"):
        seconds, result = job.run(predictor, target.ravel(), accelerate=False)
    assert result["route"].item() == "direct"
    print_row(name, f"{seconds:.1f}", f"{1 - sum(inside) / seconds:.1%}", f"{MOST_OUTSIDE:.0%}")


class NumPyCallable:
    def __init__(self):
        self.net = nets.built(nets.TwoWindows, DESIGN)

    def __call__(self, *arrays):
        with torch.no_grad():
            return self.net(*map(torch.from_numpy, arrays)).numpy()


def numpy_callable(scale=1):
    job, model = Job.of(POINTS, DESIGN.channels, DESIGN.windows, scale), NumPyCallable()
    measure("NumPy callable", model, job, NumPyCallable, "__call__", model(*job.arrays()))


def keras_model(scale=1):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    from patchimp._models.adapters.keras import Compiled

    job = Job.of(POINTS, DESIGN.channels, DESIGN.windows, scale, "channels_last")
    model = nets.two_windows_in_keras(DESIGN)
    measure("Keras", model, job, Compiled, "__call__", model.predict_on_batch(job.arrays()))


def onnx_file(scale=1):
    job, model = Job.of(POINTS, DESIGN.channels, DESIGN.windows, scale), NumPyCallable()
    target = model(*job.arrays())
    with tempfile.TemporaryDirectory() as folder:
        path = exported(model.net, job, Path(folder, "mid.onnx"))
        measure("ONNX", path, job, onnxruntime.InferenceSession, "run", target)


if __name__ == "__main__":
    columns = "model", "whole call (s)", "outside the model", "at most"
    run_cases(__doc__, [numpy_callable, keras_model, onnx_file], columns)
