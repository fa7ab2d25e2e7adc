"""Stores and results follow the same rules on what may be deleted, and by whom."""

import errno
import itertools
import json
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._folders.folder import Folder
from patchimp._folders.location import Location
from patchimp._folders.lock import Lock
from tests.folders.support import (
    contents,
    first_format,
    write_result,
    write_store,
    write_unfinished,
)
from tests.reference import driver, field

both_kinds = pytest.mark.parametrize(
    ("write", "read"), [(write_store, pi.open_store), (write_result, pi.open_result)]
)


def put(file, content="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content)


def assert_refused(write, folder, message):
    before = contents(folder)
    with pytest.raises(pi.PatchimpError, match=message):
        write(folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("start", "write"),
    [(write_store, write_store), (write_result, write_result), (write_unfinished, write_result)],
)
def test_nothing_that_was_put_in_the_folder_is_deleted(tmp_path, start, write):
    start(tmp_path)
    theirs = ["thesis.partial", "notes/1", "point/notes", "_run/log", "_patchimp/log"]
    for name in (*theirs, "mine/.zarray", "mine/zarr.json"):
        put(tmp_path / name)
        assert_refused(write, tmp_path, f"also holds '{name}'")
        (tmp_path / name).unlink()
    write_store(tmp_path / "store")
    assert_refused(write, tmp_path, "also holds 'store/")


@both_kinds
def test_a_folder_that_only_looks_like_ours_is_left_alone(tmp_path, write, read):
    for number, name in enumerate(["_run/log", "_run/manifest.json", "_patchimp/log", "a/0"]):
        put(tmp_path / str(number) / name, "{}")
        assert_refused(write, tmp_path / str(number), "never replaced")
    write(tmp_path / "ours")
    read(tmp_path / "ours").to_zarr(tmp_path / "copy", zarr_format=2)
    assert_refused(write, tmp_path / "copy", "never replaced")
    other = write_store if write is write_result else write_result
    assert_refused(other, tmp_path / "ours", "never replaced")


@both_kinds
def test_what_file_managers_leave_is_neither_in_the_way_nor_deleted(tmp_path, write, read, recwarn):
    litter = ["desktop.ini", "._point", ".DS_Store", "point/._0", "gone/Thumbs.db"]
    for name in litter[:3]:
        put(tmp_path / name)
    write(tmp_path)
    for name in litter[3:]:
        put(tmp_path / name)
    write(tmp_path, overwrite=True)
    assert read(tmp_path).sizes["point"] == 60
    assert all((tmp_path / name).exists() for name in litter)
    assert not [warning for warning in recwarn if "not recognized" in str(warning.message)]


def test_an_array_that_is_a_link_opens_and_is_not_deleted_through(tmp_path):
    write_store(tmp_path / "s")
    (tmp_path / "s" / "patches").rename(tmp_path / "elsewhere")
    (tmp_path / "s" / "patches").symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    assert_refused(write_store, tmp_path / "s", "also holds 'patches'")
    xr.testing.assert_identical(pi.open_store(tmp_path / "s"), field())


def test_an_unfinished_run_of_the_first_release_can_be_replaced(tmp_path):
    out, run = first_format(tmp_path) / "result.zarr", "0" * 32
    for name in (".zgroup", ".zmetadata", ".zattrs"):
        (out / name).unlink()
    put(out / "_run" / "manifest.json", json.dumps({"patchimp_format": 1, "id": run}))
    put(out / "_run" / f"blocks-{run}" / "0-0")
    put(out / "_run" / f"rows-{run}" / "visible")
    write_result(out, overwrite=True)
    write_result(tmp_path / "new")
    assert {file.name for file in out.iterdir()} == {f.name for f in (tmp_path / "new").iterdir()}


@pytest.mark.slow
@both_kinds
def test_a_path_is_not_a_pattern(tmp_path, write, read):
    files, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    write(f"{root}/fold1")
    before = files.cat(files.find(f"{root}/fold1"))
    write(f"{root}/fold[1]")
    write(f"{root}/fold[1]", overwrite=True)
    assert files.cat(files.find(f"{root}/fold1")) == before
    assert len(files.find(f"{root}/fold[1]")) == len(before)
    xr.testing.assert_identical(read(f"{root}/fold[1]"), read(f"{root}/fold1"))


def test_a_store_replaced_in_object_storage_is_seen_afresh(bucket):
    for store in (field(old=1.0), field(seed=1, new=2.0)):
        pi.save_store(store, f"{bucket}/s[1]", overwrite=True)
        xr.testing.assert_identical(pi.open_store(f"{bucket}/s[1]"), store)


@both_kinds
def test_a_second_writer_is_refused(tmp_path, write, read):
    with Folder(Location(tmp_path), "store").held(""):
        with pytest.raises(pi.PatchimpError, match="in use by another run"):
            write(tmp_path, overwrite=True)
        assert (tmp_path / "_run" / "lock").exists()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "answer", ["PreconditionFailed", "412", "409", "ConditionalRequestConflict", "SlowDown"]
)
def test_the_loser_of_a_race_leaves_the_winners_lock(monkeypatch, answer):
    errors = pytest.importorskip("s3fs.errors")
    botocore = pytest.importorskip("botocore.exceptions")
    file = Location(f"memory://{answer}/lock")
    pipe_file = file.fs.pipe_file

    def beaten(path, content, mode):
        pipe_file(path, b'{"host": "node-7", "id": "winner"}')
        raise errors.translate_boto_error(botocore.ClientError({"Error": {"Code": answer}}, "Put"))

    monkeypatch.setattr(file.fs, "pipe_file", beaten)
    with pytest.raises(pi.PatchimpError, match=r"in use.*node-7"):
        Lock(file).acquire(file)
    assert file.read_json()["id"] == "winner"
    file.remove()


def test_a_lock_made_after_the_last_look_is_not_written_over(tmp_path, monkeypatch):
    file, read_json = Location(tmp_path / "lock"), Location.read_json

    def beaten(location):
        holder = read_json(location)
        if holder is None:
            put(tmp_path / "lock", '{"host": "node-7", "id": "winner"}')
        return holder

    monkeypatch.setattr(Location, "read_json", beaten)
    monkeypatch.setattr(file.fs, "exists", lambda path: False)
    with pytest.raises(pi.PatchimpError, match=r"in use.*node-7"):
        Lock(file).acquire(file)
    assert file.read_json()["id"] == "winner"


def test_one_of_many_takes_over_from_a_dead_run(tmp_path):
    file, together = Location(tmp_path / "lock"), threading.Barrier(6)

    def contend(lock):
        together.wait()
        try:
            lock.acquire(file)
        except pi.PatchimpError:
            return None
        return lock

    for _ in range(10):
        dead = {"host": socket.gethostname(), "pid": 1, "started": 0}
        file.write(json.dumps(dead).encode(), durable=False)
        with ThreadPoolExecutor(6) as pool:
            (winner,) = filter(None, pool.map(contend, [Lock(file) for _ in range(6)]))
        assert file.read_json()["id"] == winner.this_process["id"]
        winner.release()


def test_a_failed_first_write_leaves_nothing(tmp_path):
    def fail(block):
        raise OSError(errno.ENOSPC, "No space left on device")

    patches = field()["patches"].chunk().data
    with pytest.raises(pi.PatchimpError, match="disk is full"):
        pi.save_store(pi.from_arrays(patches.map_blocks(fail, meta=patches._meta)), tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_an_interrupt_while_stores_change_places_loses_nothing(tmp_path, monkeypatch):
    hand_over, calls = Location.hand_over, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        hand_over(*arguments)

    write_store(tmp_path)
    monkeypatch.setattr(Location, "hand_over", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pi.save_store(pi.open_store(tmp_path).assign(fold=1), tmp_path, overwrite=True)
    xr.testing.assert_identical(pi.open_store(tmp_path), field().assign(fold=1))


def test_large_arrays_of_any_name_and_type_stay_on_disk(tmp_path):
    arrays = {
        "attribution": (("feature", "y", "x"), np.full((2, 5, 3), np.nan, "float32")),
        "dominant": (("y", "x"), np.arange(15, dtype="int16").reshape(5, 3) // 12),
    }
    expected = xr.Dataset(arrays, {"feature": ["a", "b"]}, {"patchimp_format": 1})
    folder = ResultFolder(tmp_path, overwrite=False)
    with folder.held():
        folder.start({"id": "new"})
        for name, array in expected.items():
            folder.create_array(name, array.sizes, (*array.shape[:-2], 4, 3), array.dtype)
            for rows in (slice(0, 4), slice(4, 5)):
                region, files = (..., rows, slice(None)), folder.run_files("new")
                pickle.loads(pickle.dumps(files)).write_chunk(name, region, array.values[region])
        with pytest.raises(pi.PatchimpError, match="taken over"):
            folder.run_files("old").write_chunk("dominant", (slice(0, 4),), np.ones((4, 3)))
        folder.finish(expected.drop_vars(arrays), {})
    result = pi.open_result(tmp_path)
    assert [(v.dtype, bool(v.chunks)) for v in result.values()] == [("f4", True), ("i2", True)]
    xr.testing.assert_identical(result, expected)


def test_names_differ_on_every_disk_and_none_is_lost(tmp_path):
    names = [
        "X",
        "Weight",
        "depth:cm",
        "depth?cm",
        "pH",
        "PH",
        "aux",
        "end.",
        "desktop.ini",
        "_run",
    ]
    store = field(**{name: np.arange(60.0) + n for n, name in enumerate(names)})
    store = store.assign_coords({"a:b": [1, 2], "Point": [3], "two words": ("point", store.x.data)})
    pi.save_store(store, tmp_path / "s")
    xr.testing.assert_identical(pi.open_store(tmp_path / "s"), store)
    result = pi.importance(driver, store, out=tmp_path / "r")
    first = {v.attrs.get("column", name): v.values.flat[0] for name, v in result.items()}
    assert [first[name] for name in names] == list(range(len(names)))
    for folder in ("s", "r"):
        files = [entry.name.casefold() for entry in (tmp_path / folder).iterdir()]
        assert len(set(files)) == len(files)
        assert not {"aux", "end.", "desktop.ini", "_run"} & set(files)
        assert not set(':?"') & set("".join(files))


def test_a_copy_of_a_result_that_xarray_made_is_the_users(tmp_path):
    write_result(tmp_path / "ours")
    copy = xr.open_zarr(tmp_path / "ours").assign(mine=("note", [1.5, 2.5])).drop_encoding()
    copy.to_zarr(tmp_path / "copy", zarr_format=2)
    assert_refused(write_result, tmp_path / "copy", "never replaced")
    assert pi.open_result(tmp_path / "copy")["mine"].values.tolist() == [1.5, 2.5]
