"""Stores on disk and in object storage."""

import errno
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from decimal import Decimal

import dask
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from distributed import Client

import patchimp as pi
from patchimp._core.columns import column
from patchimp._extraction import cutting
from patchimp._store import storage
from tests.rasters.synthetic import at, field, write


@pytest.fixture
def store():
    patches = np.random.default_rng(0).normal(size=(10, 2, 3, 3)).astype("float32")
    return pi.from_arrays(patches, channels=["a/b", "é"], target=np.arange(10.0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(cutting, "TASK_BYTES", 4000)
    monkeypatch.setattr(storage, "CHUNK_BYTES", 6000)


def test_an_open_store_never_pairs_its_table_with_the_patches_that_replaced_it(store, path):
    pi.save_store(store, path)
    opened = pi.open_store(path)
    pi.save_store(opened.isel(point=slice(None, None, -1)), path, overwrite=True)
    with pytest.raises(pi.PatchimpError, match="replaced"):
        opened["patches"][0].load()
    np.testing.assert_array_equal(pi.open_store(path)["patches"], store["patches"][::-1])


def test_any_name_and_dtype_survives(path):
    times = pd.DatetimeIndex(np.array(["2020-01-01", "NaT", "1500-06-01"], "datetime64[us]"))
    table = pd.DataFrame(
        {
            "C/N": [1.5, np.nan, 2],
            "C_N": np.array([1, 2, 3], "uint8"),
            "pH (H₂O)": ["007", None, ""],
            "ph": [True, False, True],
            "PH": pd.array([True, None, False]),
            "../up": pd.array([2**62 + 1, None, 3]),
            "zarr.json": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
            "_patchimp": pd.Categorical([20, 10, 20]),
            "": pd.cut([1, 2, 3], 2),
            "with space": times,
            "zoned": pd.date_range("2020-01-01", periods=3, tz="Europe/Berlin"),
            "lag": pd.to_timedelta([1, None, 2], "D"),
            "mixed": [1, "a", None],
            "channel": [7, 8, 9],
        }
    )
    saved = pi.from_arrays(np.zeros((3, 1, 1, 1)), points=table)
    saved["rain/month"] = (("point", "month"), np.arange(6).reshape(3, 2))
    pi.save_store(saved, path)
    opened = pi.open_store(path)
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
    assert list(opened.data_vars) == list(saved.data_vars)
    for name, values in table.items():
        pd.testing.assert_series_equal(column(opened, name), values, check_names=False)
    assert {name for name, v in opened.variables.items() if v.chunks} == {"patches", "rain/month"}
    assert opened["rain/month"].equals(saved["rain/month"])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("zarr_format", "encoding", "chunks"),
    [
        (2, {"chunks": (3, 1, 2, 3)}, (3, 1, 2, 3)),
        (3, {"chunks": (4, 2, 3, 3)}, (4, 2, 3, 3)),
        (3, {"chunks": (2, 1, 3, 3), "shards": (6, 2, 3, 3)}, (6, 2, 3, 3)),
    ],
)
def test_any_chunking_and_format_opens_and_saves(store, path, zarr_format, encoding, chunks):
    store.to_zarr(path, zarr_format=zarr_format, encoding={"patches": encoding})
    opened = pi.open_store(path)
    assert opened["patches"].data.chunksize == chunks
    subset = {"point": [7, 1, 2]}
    pi.save_store(opened.isel(subset), path.with_name("again"))
    xr.testing.assert_equal(pi.open_store(path.with_name("again")), store.isel(subset))


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["sync", "threads", "cluster"])
def test_extracting_to_disk_equals_extracting_to_memory(land, path, small_tasks, scheduler):
    options = {"window": 5, "target": "carbon", "categorical": "geology"}
    expected = pi.extract(*land, **options)
    with ExitStack() as stack:
        if scheduler == "cluster":
            loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            stack.enter_context(Client(n_workers=1, threads_per_worker=2, **loopback))
        else:
            stack.enter_context(dask.config.set(scheduler=scheduler))
        written = pi.extract(*land, **options, out=path)
        xr.testing.assert_identical(pi.extract(*land, **options), expected)
    assert written["patches"].data.npartitions > 10
    xr.testing.assert_identical(written, expected)
    assert [entry.name for entry in (path / "_patchimp").iterdir()] == ["zarr.json"]


@pytest.mark.slow
def test_extracting_to_disk_holds_a_fraction_of_the_store(tmp_path, path, monkeypatch, capsys):
    monkeypatch.setattr(cutting, "TASK_BYTES", 1 << 20)
    monkeypatch.setattr(storage, "CHUNK_BYTES", 1 << 20)
    raster = write(tmp_path / "a.tif", field(100, 100))
    points = at(*np.random.default_rng(0).integers(0, 100, (4000, 2)))
    pi.extract(raster, points[:2], window=1, out=tmp_path / "imports.zarr")
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        store = pi.extract(raster, points, window=64, out=path, progress=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < store["patches"].nbytes / 4
    assert "Writing: 100%" in capsys.readouterr().err


def test_a_store_is_replaced_only_when_asked_even_by_a_subset_of_itself(store, path):
    pi.save_store(store.assign(old=store["target"]), path)
    with pytest.raises(pi.PatchimpError, match="overwrite=True"):
        pi.save_store(store, path)
    pi.save_store(pi.open_store(path).drop_vars("old").isel(point=[3, 1]), path, overwrite=True)
    xr.testing.assert_identical(pi.open_store(path), store.isel(point=[3, 1]))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["folder", "file", "zarr", "inside", "deep inside"])
def test_overwrite_never_deletes_what_patchimp_did_not_write(store, path, raster, kind):
    if kind == "zarr":
        store.to_zarr(path, consolidated=False)
    elif "inside" in kind:
        pi.save_store(store, path)
    places = {"file": path, "zarr": path / "zarr.json", "deep inside": path / "patches" / "notes"}
    users_file = places.get(kind, path / "thesis.tex")
    users_file.parent.mkdir(exist_ok=True)
    users_file.touch()
    with pytest.raises(pi.PatchimpError, match=r"patchimp (wrote|did not write)"):
        pi.save_store(store, path, overwrite=True)
    with pytest.raises(pi.PatchimpError, match=r"patchimp (wrote|did not write)"):
        pi.extract(raster, at((5, 7)), window=1, out=path, overwrite=True)
    assert users_file.exists()


def test_a_full_disk_leaves_the_old_store(store, path):
    def fail(block):
        raise OSError(errno.ENOSPC, "No space left on device")

    pi.save_store(store, path)
    patches = store["patches"].chunk().data
    failing = pi.from_arrays(patches.map_blocks(fail, meta=patches._meta))
    with pytest.raises(pi.PatchimpError, match="disk is full"):
        pi.save_store(failing, path, overwrite=True)
    xr.testing.assert_identical(pi.open_store(path), store)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_killed_extraction_does_not_open_and_can_be_redone(land, path):
    code = (
        "import os, sys, patchimp as pi; from patchimp._extraction import filling;"
        "filling._fill_chunks = lambda *_: os._exit(9);"
        "pi.extract(*sys.argv[1:3], window=3, out=sys.argv[3])"
    )
    assert subprocess.run([sys.executable, "-c", code, *land, path], check=False).returncode == 9
    with pytest.raises(pi.PatchimpError, match="unfinished"):
        pi.open_store(path)
    assert pi.extract(*land, window=3, out=path, overwrite=True)["patches"].notnull().all()


def test_a_store_that_lost_a_chunk_does_not_open(store, path):
    pi.save_store(store, path)
    (path / "patches" / "c.0.0.0.0").unlink()
    with pytest.raises(pi.PatchimpError, match="lost files of 'patches'"):
        pi.open_store(path)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [({"ranked_by": "rmse"}, "open_result"), ({"patchimp_format": 2}, "Upgrade")],
)
def test_what_is_not_a_store_is_named(store, path, attrs, message):
    with pytest.raises(pi.PatchimpError, match="no store at"):
        pi.open_store(path)
    store.assign_attrs(attrs).to_zarr(path, consolidated=False)
    with pytest.raises(pi.PatchimpError, match=message):
        pi.open_store(path)


def test_object_storage(bucket, raster, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 72)
    points, url = at((5, 7), (0, 0), (9, 9)), f"{bucket}/store.zarr"
    expected = pi.extract(raster, points, window=3)
    written = pi.extract(raster, points, window=3, out=url)
    xr.testing.assert_identical(written, expected)
    pi.save_store(written.isel(point=[2]), url, overwrite=True)
    xr.testing.assert_identical(pi.open_store(url), expected.isel(point=[2]))
    files = fsspec.filesystem("s3")
    assert files.ls(bucket, refresh=True) == [url.removeprefix("s3://")]
    files.pipe(f"{bucket}/theirs/thesis.tex", b"mine")
    with pytest.raises(pi.PatchimpError, match="never replaced"):
        pi.save_store(expected, f"{bucket}/theirs", overwrite=True)


def test_a_chunk_for_each_point_does_not_make_a_task_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MANY_CHUNKS", 10)
    store = pi.from_arrays(np.arange(40, dtype="float32").reshape(40, 1, 1, 1))
    encoding = {"patches": {"chunks": (1, 1, 1, 1)}}
    store.to_zarr(tmp_path / "fine.zarr", consolidated=False, encoding=encoding)
    opened = pi.open_store(tmp_path / "fine.zarr")
    assert opened["patches"].data.npartitions == 1
    xr.testing.assert_equal(opened, store)


DAYS = pd.to_datetime(["2020-01-01", None, "2021-07-04"])
SPECTRA = [list(range(2000)), None, [1]]


def arrow(values):
    return pd.arrays.ArrowExtensionArray(pa.array(values))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (arrow([True, None, False]), [True, False]),
        (arrow([Decimal("1.5"), None, Decimal("2.5")]), ["1.5", "2.5"]),
        (arrow(SPECTRA), SPECTRA[::2]),
        (pa.array(SPECTRA).to_pandas(), SPECTRA[::2]),
        (DAYS.tz_localize("dateutil/Europe/Paris"), None),
        (pd.cut(DAYS, 2), None),
        (pd.cut(DAYS.tz_localize("Europe/Paris"), 2), None),
        (pd.cut(DAYS - DAYS[0], 2), None),
    ],
)
def test_a_store_with_a_rare_kind_of_column_opens_again(path, values, expected):
    table = pd.DataFrame({"rare": values})
    pi.save_store(pi.from_table(table), path)
    reopened = column(pi.open_store(path), "rare")
    assert reopened.isna().tolist() == [False, True, False]
    assert reopened.dropna().tolist() == (expected or table["rare"].dropna().tolist())
