"""A scheduler and two workers as separate processes on loopback."""

import os
import signal
import sys
import types
import warnings

import dask
import numpy as np
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine.points import supply
from tests.engine.support import (
    PREDICTIONS,
    assert_undisturbed,
    rows_predicted,
    saved_answers,
    start,
    wait_until,
)
from tests.reference import driver, field

PROBES = 1500  # at most, by the client and the workers


@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize("held", ["in memory", "on disk", "persisted"])
def test_the_same_call_gives_the_same_result(cluster, tmp_path, monkeypatch, held, spilled):
    store = data = field(200, depth=np.arange(200.0)).isel(point=slice(20, None))
    model = pi.Model(lambda x, depth: driver(x) + depth[:, 0] / 900, pi.Inputs([5, "depth"]))
    expected = pi.importance(model, store)
    if spilled:
        monkeypatch.setattr(supply, "PROCESS_BYTES", 1000)
    if held == "on disk":
        pi.save_store(store, data := tmp_path / "store.zarr")
    with dask.config.set(scheduler=cluster), cluster.as_current():
        if held == "persisted":
            data = store.chunk(point=50).persist()
        xr.testing.assert_allclose(pi.importance(model, data), expected)
        xr.testing.assert_allclose(pi.importance(model, data, out=tmp_path / "out"), expected)
        xr.testing.assert_allclose(pi.importance(model, data, compute=False).compute(), expected)
    plugins = cluster.run(lambda dask_worker: list(dask_worker.plugins))
    assert not any(name.startswith("patchimp") for names in plugins.values() for name in names)


def test_a_large_model_reaches_each_worker_once_outside_the_graph(cluster, tmp_path, capsys):
    class Large:
        def __init__(self):
            self.weights = np.ones(3_000_000)

        def __setstate__(self, state):
            self.__dict__.update(state)
            with (tmp_path / "arrivals").open("a") as log:
                print(os.getpid(), file=log)

        def __call__(self, x):
            return driver(x) * self.weights[-1]

    with dask.config.set(scheduler=cluster), warnings.catch_warnings(action="error"):
        pi.importance(Large(), field(320), out=tmp_path / "out", progress=True)
    arrivals = (tmp_path / "arrivals").read_text().split()
    assert len(arrivals) == len(set(arrivals)) == 2
    assert "5120/5120" in capsys.readouterr().err


def test_each_kind_of_model_runs_on_the_workers(cluster):
    import keras
    import onnx
    import onnxruntime
    import torch
    from sklearn.ensemble import RandomForestRegressor

    store = field(channels=["a", "b"], window=3)
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)]
    net, example = torch.nn.Sequential(*layers).eval(), (torch.zeros(4, 2, 3, 3),)
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13]> mean (float[n,2,3,3] x) => (float[n] y) {
            y = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x) }"""
    )
    (centres,) = pi.Inputs(1, layout="table").arrays(store)
    layers = [keras.Input((3, 3, 2)), keras.layers.Conv2D(1, 3), keras.layers.Flatten()]
    models = {
        "eager": net,
        "exported": torch.export.export(net, example),
        "onnx": onnxruntime.InferenceSession(graph.SerializeToString()),
        "keras": keras.Sequential(layers),
        "forest": RandomForestRegressor(5, random_state=0).fit(centres, store["soc"]),
    }
    if hasattr(torch.jit, "trace"):
        models["scripted"] = torch.jit.trace(net, example)
    with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
        expected = pi.importance(models, store, accelerate=False)
        with dask.config.set(scheduler=cluster):
            on_workers = pi.importance(models, store, accelerate="always")
    assert {"first_layer", "forest"} <= set(on_workers["route"].values)
    xr.testing.assert_allclose(on_workers["prediction"], expected["prediction"], atol=1e-5)


def test_workers_that_cannot_do_the_work_fail_the_run_at_its_start(cluster, tmp_path, monkeypatch):
    module = types.ModuleType("only_on_the_client")
    exec("def predict(x): return x[:, 0].mean(axis=(1, 2))", module.__dict__)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # A path that leads each process to its own working folder.
    monkeypatch.chdir(tmp_path)
    pi.save_store(field(), "store.zarr")
    unshared = "/proc/self/cwd"
    with dask.config.set(scheduler=cluster):
        with pytest.raises(pi.PatchimpError, match=r"lacks a module.*only_on_the_client"):
            pi.importance(module.predict, field())
        if sys.platform == "linux":
            with pytest.raises(pi.PatchimpError, match="cannot see the store"):
                pi.importance(driver, f"{unshared}/store.zarr")
            with pytest.raises(pi.PatchimpError, match=r"cannot see .*out\.zarr"):
                pi.importance(driver, field(), out=f"{unshared}/out.zarr")


def test_killing_the_client_and_running_again(cluster, job):
    out, arguments = job.parent / "out.zarr", ("run", job, "--scheduler", cluster.scheduler.address)
    first = start(*arguments)
    wait_until(lambda: len(saved_answers(out)) >= 8)
    first.kill()
    first.communicate()
    (job.parent / "hurry").touch()
    second = start(*arguments)
    assert "The result is in" in second.communicate()[0]
    assert_undisturbed(job)
    assert rows_predicted(job) < PREDICTIONS + 2 * 320 + PROBES


def test_killing_a_worker_mid_run(cluster, job):
    run = start("run", job, "--scheduler", cluster.scheduler.address)
    wait_until(lambda: len(saved_answers(job.parent / "out.zarr")) >= 6)
    for pid in cluster.run(os.getpid).values():  # their replacements need the model again
        os.kill(pid, signal.SIGKILL)
    assert "The result is in" in run.communicate()[0]
    assert_undisturbed(job)
    assert rows_predicted(job) < PREDICTIONS + 2 * 320 + PROBES


def test_shapley_values_and_sage_are_the_same(cluster, tmp_path):
    call = driver, field(96, channels=list("abcde")), pi.Shapley(draws=3)
    with dask.config.set(scheduler=cluster), cluster.as_current():
        on_workers = pi.importance(*call, out=tmp_path / "out")
    xr.testing.assert_allclose(on_workers, pi.importance(*call), atol=1e-6)
