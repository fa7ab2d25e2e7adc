"""Whichever file is damaged, the answer is whole or there is a clear error.

Set PATCHIMP_DAMAGE_CASES=1000 to try every file with every kind of damage.
"""

import os
import random
import shutil
from collections import defaultdict

import numpy as np
import pytest
import xarray as xr

import patchimp as pi
from tests.folders.support import (
    contents,
    first_format,
    write_result,
    write_store,
    write_unfinished,
)
from tests.reference import driver, field

pytestmark = pytest.mark.slow

# Each gives what is left of a file's content, from a place drawn in it. None is no file at all.
DAMAGE = {
    "lost": lambda content, place: None,
    "emptied": lambda content, place: b"",
    "cut": lambda content, place: content[:place],
    "zeroed": lambda content, place: bytes(len(content)),
    "end zeroed": lambda content, place: content[:place].ljust(len(content), b"\0"),
}
SEED = int(os.environ.get("PATCHIMP_DAMAGE_SEED", 0))
CASES = int(os.environ.get("PATCHIMP_DAMAGE_CASES", 25))


def kind_of_file(name):
    """Return a key that files share if the same code would find their damage."""
    file_name = name.rpartition("/")[2]
    is_chunk = file_name[0] in "c0123456789"
    is_in_subfolder = "/" in name
    is_bookkeeping = name.startswith("_")
    may_be_lazy = name.startswith("p")  # patches and predictions
    return is_in_subfolder, is_bookkeeping, "chunk" if is_chunk else file_name, may_be_lazy


def damaged_copies(folder, count, damages=tuple(DAMAGE), keep=lambda name, how: True):
    """Yield copies with one damaged file each. Every kind of file comes before any comes again."""
    rng = random.Random(SEED)
    cases_by_kind = defaultdict(list)
    for file in contents(folder):
        name = file.relative_to(folder).as_posix()
        cases_by_kind[kind_of_file(name)] += [(name, how) for how in damages if keep(name, how)]
    cases_with_turns = []
    for cases in cases_by_kind.values():
        cases_with_turns += enumerate(rng.sample(cases, len(cases)))
    for number, (_, (name, how)) in enumerate(sorted(cases_with_turns)[:count]):
        copy = shutil.copytree(folder, folder.with_name(f"{number} {how} {name.replace('/', ' ')}"))
        content = (copy / name).read_bytes()
        what_is_left = DAMAGE[how](content, rng.randrange(len(content)))
        if what_is_left is None:
            (copy / name).unlink()
        else:
            (copy / name).write_bytes(what_is_left)
        yield copy


def refusals(read, copies, expected):
    """Return the copies that give a clear error. The others must give the whole answer."""
    refused = []
    for copy in copies:
        try:
            opened = read(copy).load()
        except pi.PatchimpError as error:
            refused.append((copy, str(error)))
        else:
            xr.testing.assert_identical(opened, expected)
    assert [message for _, message in refused if "is damaged" not in message] == []
    return [copy for copy, _ in refused]


def test_a_store(tmp_path):
    store = field(site=["a", None, "b"] * 20, fold=np.zeros(60, int))
    pi.save_store(store, tmp_path / "s")
    expected = pi.open_store(tmp_path / "s").load()
    refused = refusals(pi.open_store, damaged_copies(tmp_path / "s", CASES), expected)
    assert len(refused) > 15
    for copy in refused[: CASES // 4]:
        write_store(copy, overwrite=True)
        xr.testing.assert_identical(pi.open_store(copy), field())


def test_a_result(tmp_path):
    expected = write_result(tmp_path / "r").load()
    refused = refusals(pi.open_result, damaged_copies(tmp_path / "r", CASES), expected)
    assert len(refused) > 10
    for copy in refused[: CASES // 4]:
        assert refusals(write_result, [copy], expected) == [copy]
        xr.testing.assert_identical(write_result(copy, overwrite=True), expected)


def test_an_unfinished_run_does_the_damaged_part_again(tmp_path):
    write_unfinished(tmp_path / "r")
    expected = pi.importance(driver, field())
    for copy in damaged_copies(tmp_path / "r", CASES // 2):
        with pytest.raises(pi.PatchimpError, match="has not finished"):
            pi.open_result(copy)
        xr.testing.assert_allclose(write_result(copy), expected)


@pytest.mark.parametrize(
    ("name", "read", "write"),
    [("store.zarr", pi.open_store, write_store), ("result.zarr", pi.open_result, write_result)],
)
def test_folders_without_checksums(tmp_path, name, read, write):
    def can_be_told(file, how):  # such a result has no file for a chunk of zeros or NaN either
        may_be_blank = ("C_N", "id", "use", "wet", "x", "y", "draw", "greater_is_better")
        array, _, chunk = file.partition("/")
        is_blank = array in (*may_be_blank, "n_in_sample", "donor_distance") and chunk == "0"
        return not (is_blank and how == "lost")

    folder = first_format(tmp_path) / name
    copies = damaged_copies(folder, CASES // 2, tuple(DAMAGE)[:4], can_be_told)
    refused = refusals(read, copies, read(folder).load())
    assert len(refused) > 4
    write(tmp_path / "new")
    for place in (folder, *refused[: CASES // 12]):
        write(place, overwrite=True)
        xr.testing.assert_identical(read(place), read(tmp_path / "new"))


def test_a_chunk_that_is_lost_after_opening(tmp_path):
    write_store(tmp_path / "s")
    opened = pi.open_store(tmp_path / "s")
    (tmp_path / "s" / "patches" / "c.1.0.0.0").unlink()
    with pytest.raises(pi.PatchimpError, match=r"damaged.*patches/c\.1\.0\.0\.0 is lost"):
        opened.load()
