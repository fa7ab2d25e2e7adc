import json
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine.points import shuffle, sizing
from patchimp._folders import lock
from tests.engine.support import saved_answers
from tests.reference import driver, field


class Breaking:
    """`driver`, until it has predicted so many rows."""

    def __init__(self, after=np.inf, idle_weight=0.0):
        self.after, self.idle_weight, self.rows = after, idle_weight, 0

    def __call__(self, x):
        self.rows += len(x)
        if self.rows > self.after:
            raise KeyboardInterrupt
        return driver(x) + self.idle_weight * x[:, 2, 0, 0]


def sparse_field():
    """Its third channel is 0 in the rows that a model is first tried on."""
    store = field(320)
    store["patches"].values[:100, 2] = 0
    return store


@pytest.fixture
def stopped(tmp_path):
    out = tmp_path / "out.zarr"
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(Breaking(after=4000), sparse_field(), out=out)
    return out


def test_a_resumed_run_predicts_only_what_is_left_whatever_its_chunks_and_batches(stopped):
    with pytest.raises(pi.PatchimpError, match="has not finished"):
        pi.open_result(stopped)
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(stopped)
    left = (16 - len(saved_answers(stopped))) * 20 * 16
    model = Breaking()
    result = pi.importance(
        model, sparse_field().chunk(point=33, channel=1), out=stopped, batch_size=7
    )
    assert 0 < left <= model.rows < left + 700 < 320 * 16
    xr.testing.assert_allclose(result, pi.importance(driver, sparse_field()))
    xr.testing.assert_equal(xr.open_zarr(stopped)["prediction"], result["prediction"])

    again = Breaking(after=700)
    xr.testing.assert_identical(pi.importance(again, sparse_field(), out=stopped), result)


def edited(name, index):
    store = sparse_field().copy(deep=True)
    store[name].values[index] += 0.5
    return store


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_a_different_run_is_refused_by_name_and_loses_nothing(stopped, finished):
    same = {"models": driver, "data": sparse_field(), "out": stopped}
    if finished:
        pi.importance(**same)
    before = sorted(stopped.rglob("*"))
    for change, message in [
        ({"models": Breaking(idle_weight=0.1)}, "the predictions of model 'model'"),
        ({"models": pi.Model(driver, pi.Inputs(fill=1))}, "the inputs of model"),
        ({"models": pi.Model(driver, clip=(-9, 9))}, "clip of model"),
        ({"models": [driver, driver]}, "the list of models"),
        ({"data": edited("patches", (300, 2, 4, 4))}, r"the store's values \(patches\)"),
        ({"data": edited("patches", (0, 0, 0, 0))}, r"the store's values \(patches\)"),
        ({"data": edited("soc", 300)}, "the target's values"),
        ({"rows": range(300)}, "the scored rows"),
        ({"weights": np.arange(320)}, "the rows' weights"),
        ({"method": pi.Permutation(seed=1)}, "the setting `seed`"),
        ({"features": ["a", "b"]}, "the setting `features`"),
    ]:
        with pytest.raises(pi.PatchimpError, match=f"What changed: [^.]*{message}.*overwrite"):
            pi.importance(**same | change)
    assert sorted(stopped.rglob("*")) == before
    other = pi.Permutation(draws=2)
    replaced = pi.importance(**same, method=other, overwrite=True)
    xr.testing.assert_allclose(replaced, pi.importance(driver, sparse_field(), other))


def test_an_answer_cut_short_is_predicted_again(stopped):
    os.truncate(next(iter(saved_answers(stopped))), 100)
    result = pi.importance(driver, sparse_field(), out=stopped)
    xr.testing.assert_allclose(result, pi.importance(driver, sparse_field()))


def test_overwrite_deletes_nothing_that_is_not_a_result(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "chapter.tex").write_text("mine")
    pi.save_store(field(), tmp_path / "store.zarr")
    pi.importance(driver, field(), out=tmp_path / "result")
    (tmp_path / "result" / "figure.png").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for name in ("thesis", "thesis/chapter.tex", "store.zarr", "result"):
        with pytest.raises(pi.PatchimpError, match="another `out`"):
            pi.importance(driver, field(), out=tmp_path / name, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_second_live_run_is_refused(tmp_path):
    out, inside, go_on = tmp_path / "out", threading.Event(), threading.Event()

    def waiting(x):
        if saved_answers(out):
            inside.set()
            go_on.wait(60)
        return driver(x)

    first = threading.Thread(target=pi.importance, args=(waiting, field()), kwargs={"out": out})
    first.start()
    assert inside.wait(60)
    try:
        with pytest.raises(pi.PatchimpError, match="in use by another run"):
            pi.importance(driver, field(), out=out, overwrite=True)
    finally:
        go_on.set()
        first.join()
    xr.testing.assert_allclose(pi.open_result(out), pi.importance(driver, field()))


def test_a_lock_from_another_host_holds_only_while_it_beats(stopped, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    file, dead = stopped / "_run" / "lock", threading.Event()

    def beat():
        for count in range(10_000):
            file.write_text(json.dumps({"host": "node-7", "pid": 1, "beat": count}))
            if dead.wait(0.05):
                return

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        with pytest.raises(pi.PatchimpError, match="in use by another run"):
            pi.importance(driver, sparse_field(), out=stopped)
    finally:
        dead.set()
        heart.join()
    assert pi.importance(driver, sparse_field(), out=stopped).sizes["point"] == 320


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(20, 3, 5, 5), (320, 1, 5, 5)])
def test_each_chunk_is_read_at_most_twice_however_large_the_grid(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(shuffle, "TASK_BYTES", 15_000)
    monkeypatch.setattr(sizing, "BATCH_BYTES", 1000)
    store, reads = field(320, fold=np.arange(320) % 4), Counter()

    def counted(block, block_id=None):
        reads[block_id] += 1
        return block

    lazy = da.from_array(store["patches"].values, chunks).map_blocks(
        counted, meta=np.empty((0,) * 4, "f4")
    )
    data = store.assign(patches=store["patches"].copy(data=lazy))
    models = [pi.Model(driver, rows={"fold": [n, (n + 1) % 4]}) for n in range(4)]
    method = pi.Permutation(draws=12)
    result = pi.importance(models, data, method, out=tmp_path / "out")
    assert max(reads.values()) == 2
    xr.testing.assert_allclose(result, pi.importance(models, store, method))


def test_a_run_from_and_to_object_storage(bucket):
    pi.save_store(field(), f"{bucket}/store.zarr")
    call = {"data": f"{bucket}/store.zarr", "out": f"{bucket}/importance.zarr"}
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(Breaking(after=1000), **call)
    with pytest.raises(pi.PatchimpError, match="has not finished"):
        pi.open_result(call["out"])
    xr.testing.assert_allclose(pi.importance(driver, **call), pi.importance(driver, field()))
    assert pi.importance(driver, **call, features="a", overwrite=True).sizes["feature"] == 1


def test_an_open_result_never_reads_the_predictions_that_replaced_it(tmp_path):
    old = pi.importance(driver, field(), out=tmp_path / "out.zarr")
    pi.permutation_importance(driver, field(), seed=1, out=tmp_path / "out.zarr", overwrite=True)
    with pytest.raises(pi.PatchimpError, match="replaced"):
        old["prediction"].load()


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
def test_a_result_on_disk_can_be_saved_again(tmp_path):
    result = pi.importance(driver, field(**{"zarr.json": 1}), out=tmp_path / "out.zarr")
    result.to_zarr(tmp_path / "copy.zarr")
    xr.testing.assert_identical(pi.open_result(tmp_path / "copy.zarr"), result)


def test_a_function_that_changed_for_one_row_is_refused(tmp_path):
    store = field(320)
    store["patches"].values[311, 2] = 99

    def with_bonus(bonus):
        return lambda x: driver(x) + bonus * (x[:, 2, 0, 0] > 50)

    pi.importance(with_bonus(0.0), store, out=tmp_path / "out")
    with pytest.raises(pi.PatchimpError, match="the predictions of model"):
        pi.importance(with_bonus(0.1), store, out=tmp_path / "out")


def test_a_function_that_differs_only_under_swaps_never_gets_old_predictions(tmp_path):
    store, out = field(320), tmp_path / "out"
    store["patches"].values[:, 2] = store["patches"].values[:, 0]

    def edited_driver(x):
        return driver(x) + (np.abs(x[:, 2, 0, 0] - x[:, 0, 0, 0]) > 1)

    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(Breaking(after=4000), store, out=out)
    for _ in ("unfinished", "finished"):
        with pytest.raises(pi.PatchimpError, match="the predictions of model"):
            pi.importance(edited_driver, store, out=out)
        resumed = pi.importance(driver, store, out=out)
    xr.testing.assert_allclose(resumed, pi.importance(driver, store))


def test_an_unfinished_run_of_the_first_release_is_left_alone(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("unfinished_0.1.zip"), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(pi.PatchimpError, match="unfinished run from another release"):
        pi.importance(driver, field(), out=tmp_path / "out.zarr")
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
    replaced = pi.importance(driver, field(), out=tmp_path / "out.zarr", overwrite=True)
    xr.testing.assert_allclose(replaced, pi.importance(driver, field()))


@pytest.mark.slow
def test_kept_work_is_predicted_again_whatever_the_model(tmp_path):
    """A network's weights are hashed, but its code could still change for a single row."""
    torch = pytest.importorskip("torch")
    store, out = field(320), tmp_path / "out"
    store["patches"].values[:, 2] = 0
    store["patches"].values[311, 2] = 99

    class Network(torch.nn.Module):
        def __init__(self, bonus):
            super().__init__()
            self.bonus = bonus

        def forward(self, patches):
            return 5 * patches[:, 0].mean((1, 2)) + self.bonus * (patches[:, 2, 0, 0] > 50)

    first = pi.importance(Network(0.0), store, out=out, accelerate=False)
    with pytest.raises(pi.PatchimpError, match="the predictions of model"):
        pi.importance(Network(0.1), store, out=out, accelerate=False)
    xr.testing.assert_identical(pi.importance(Network(0.0), store, out=out), first)


def test_an_unfinished_run_is_refused_if_any_kept_row_has_changed(tmp_path):
    store, out = field(320), tmp_path / "out"
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(Breaking(after=4000), store, out=out)
    marks = store["patches"].values[:, 2, 0, 0]

    def changed_beyond_the_first_rows(x):
        return driver(x) + np.float32(0.1) * np.isin(x[:, 2, 0, 0], marks[32:])

    with pytest.raises(pi.PatchimpError, match="the predictions of model"):
        pi.importance(changed_beyond_the_first_rows, store, out=out)
