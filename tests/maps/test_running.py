"""Where a map's work runs, what it writes, and how it resumes."""

import contextlib
import os
import threading
from collections import Counter

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine.checkpoint.run_files import RunFiles
from tests.maps.support import cell_store, grid_of, noise

pytestmark = pytest.mark.slow

QUICK = pi.Shapley(draws=2)


def total(patches):
    return patches.sum(axis=(1, 2, 3))


def test_each_tile_is_written_once(tmp_path, monkeypatch):
    rasters = grid_of(a=noise(0, 40, 40), b=noise(1, 40, 40))
    writes, write_chunk = Counter(), RunFiles.write_chunk

    def counted(files, name, index, values):
        rows, cols = (range(40)[cut] for cut in index[-2:])
        writes.update((name, row, col) for row in rows for col in cols)
        write_chunk(files, name, index, values)

    monkeypatch.setattr(RunFiles, "write_chunk", counted)
    maps = pi.map_attribution(total, cell_store(rasters), rasters, QUICK, out=tmp_path / "map")
    by_cell = [name for name in maps.data_vars if "x" in maps[name].dims]
    assert len(maps["prediction"].chunks[0]) > 1
    assert len(writes) == 1600 * len(by_cell)
    assert set(writes.values()) == {1}
    np.testing.assert_allclose(maps["prediction"], rasters["a"] + rasters["b"], atol=1e-6)


def test_on_a_cluster_the_workers_predict_the_background(cluster):
    rasters = grid_of(a=noise(0, 30, 30), b=noise(1, 30, 30))
    store = cell_store(rasters, count=600, extent=30)
    client_process, seen_by_client = os.getpid(), set()

    def predict(patches):
        if os.getpid() == client_process:
            seen_by_client.update(patches[:, 0, 0, 0].tolist())
        return patches[:, 0, 0, 0] * patches[:, 1, 0, 0]

    with dask.config.set(scheduler=cluster):
        maps = pi.map_attribution(predict, store, rasters)
    assert 0 < len(seen_by_client) <= 64  # the rows on which any model is first tried
    xr.testing.assert_identical(maps, pi.map_attribution(predict, store, rasters))


@pytest.mark.parametrize("scheduler", [None, "synchronous"])
def test_a_function_stays_on_the_callers_thread(scheduler):
    rasters, threads = grid_of(a=noise(0, 30, 30)), set()

    def predict(patches):
        threads.add(threading.current_thread())
        return total(patches)

    with dask.config.set(scheduler=scheduler):
        pi.map_attribution(predict, cell_store(rasters), rasters)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("beyond_the_points", [6.0, np.nan])
def test_a_model_that_changed_beyond_the_points_does_not_resume(
    tmp_path, monkeypatch, is_finished, beyond_the_points
):
    height = noise(0, 30, 30)
    height[::5, 29] = 12
    rasters, peak = grid_of(height=height), {"value": 12.0}

    def capped(patches):
        return np.where(total(patches) > 10, peak["value"], total(patches))

    def run():
        return pi.map_attribution(capped, cell_store(rasters), rasters, QUICK, out=tmp_path / "map")

    with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
        if not is_finished:
            patch.setattr("patchimp._maps.job.MapJob.result", lambda *_: 1 / 0)
        run()
    peak["value"] = beyond_the_points
    with pytest.raises(pi.PatchimpError, match="What changed: the predictions of model 'model'"):
        run()
    peak["value"] = 12.0
    np.testing.assert_allclose(run()["prediction"], height, atol=1e-6)


def refusing(is_refused, calls):
    """Make a model that adds up its layers, and raises if any row of a batch is to be refused."""

    def predict(rows):
        calls.append(len(rows))
        if np.any(is_refused(rows)):
            raise RuntimeError("refused")
        return rows.sum(axis=1) if isinstance(rows, pd.DataFrame) else total(rows)

    return predict


@pytest.mark.filterwarnings("ignore:.*cells are blank")
@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.filterwarnings("ignore:At the store.s own points")
def test_cells_of_a_refused_class_cost_hardly_a_call(as_table):
    soil = np.random.default_rng(0).choice([1.0, 2.0], (60, 60))
    rasters = grid_of(**{f"l{n}": noise(n, 60, 60) for n in range(12)}, soil=soil)
    store = cell_store(rasters)
    if as_table:
        store = pi.from_table(pi.Inputs([1], layout="table").arrays(store)[0])

    def is_new(rows):
        return (rows["soil"] if as_table else rows[:, -1]) == 9

    usual_calls, calls = [], []
    whole = pi.map_attribution(refusing(is_new, usual_calls), store, rasters, QUICK)
    rasters["soil"] = rasters["soil"].where(noise(20, 60, 60) > 0, 9)
    maps = pi.map_attribution(refusing(is_new, calls), store, rasters, QUICK)
    is_refused = rasters["soil"].values == 9
    np.testing.assert_array_equal(maps["unpredicted"], is_refused)
    for name in ("prediction", "attribution"):
        np.testing.assert_allclose(maps[name], whole[name].where(~is_refused), atol=1e-5)
    assert len(calls) < 3 * len(usual_calls)


def test_a_gap_is_refused_only_where_the_model_looks():
    heights = noise(0, 30, 30)
    rasters = grid_of(height=np.pad(heights, 1))
    store = pi.extract(
        rasters, pd.DataFrame({"x": [55.0, 65, 75], "y": [-55.0, -85, -65]}), window=3
    )

    def northern_neighbour(patches):
        if np.isnan(patches[:, 0, 0, 1]).any():
            raise KeyError("refused")
        return patches[:, 0, 0, 1]

    maps = pi.map_attribution(northern_neighbour, store, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], rasters["height"].shift(y=1), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_cells_that_cannot_be_attributed_are_blank(tmp_path, seed):
    """One layer is refused below a limit, and another only in some mixtures with a donor."""
    random = np.random.default_rng(seed)
    a, b, c = random.uniform(1, 2, (3, 20, 20))
    a[15:][random.random((5, 20)) < 0.3] -= 3
    is_far = np.zeros((20, 20), bool)
    is_far[15:] = random.random((5, 20)) < 0.1
    rasters = grid_of(a=a, b=b + 9 * is_far, c=c + 9 * is_far)
    model = refusing(lambda x: (x[:, 0] < 0) | (abs(x[:, 1] - x[:, 2]) > 5), [])
    is_blank = (a < 0) | is_far
    for _ in range(2):  # the second call checks the kept map
        with pytest.warns(pi.PatchimpWarning, match=f"{is_blank.sum()} of the map's 400 cells"):
            maps = pi.map_attribution(model, cell_store(rasters), rasters, out=tmp_path / "map")
    expected = rasters.to_dataarray().sum("variable").where(~is_blank)
    np.testing.assert_allclose(maps["prediction"], expected, atol=1e-5)
    np.testing.assert_array_equal(maps["attribution"].isnull().all("feature"), is_blank)


def test_a_model_that_breaks_down_ends_the_map():
    height = noise(0, 30, 30)
    height[29, 29] = 50
    rasters, server = grid_of(height=height), {"is_up": True}

    def remote(patches):
        server["is_up"] &= not (patches == 50).any()
        if not server["is_up"]:
            raise ConnectionError("the server has gone")
        return total(patches)

    with pytest.raises(ConnectionError, match="the server has gone"):
        pi.map_attribution(remote, cell_store(rasters), rasters, QUICK)
