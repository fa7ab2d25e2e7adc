"""Whichever file is damaged, the answer is whole or there is a clear error.

Set PATCHIMP_DAMAGE_CASES=1000 to try every file with every kind of damage.
"""

import os
import random
import shutil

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

DAMAGE = {
    "lost": lambda content, at: None,
    "emptied": lambda content, at: b"",
    "cut": lambda content, at: content[:at],
    "zeroed": lambda content, at: bytes(len(content)),
    "end zeroed": lambda content, at: content[:at].ljust(len(content), b"\0"),
}
SEED = int(os.environ.get("PATCHIMP_DAMAGE_SEED", 0))
CASES = int(os.environ.get("PATCHIMP_DAMAGE_CASES", 25))


def damaged_copies(folder, cases, kinds=tuple(DAMAGE), keep=lambda name, how: True):
    """Copies with one damaged file each. Every kind of file is drawn before any comes again."""
    draw, by_kind = random.Random(SEED), {}
    for file in contents(folder):
        name = file.relative_to(folder).as_posix()
        is_chunk = file.name[0] in "c0123456789"
        kind = ("/" in name, name.startswith("_"), is_chunk or file.name, name.startswith("p"))
        by_kind.setdefault(kind, []).extend((name, how) for how in kinds if keep(name, how))
    rounds = [
        (n, case) for own in by_kind.values() for n, case in enumerate(draw.sample(own, len(own)))
    ]
    for number, (_, (name, how)) in enumerate(sorted(rounds)[:cases]):
        copy = shutil.copytree(folder, folder.with_name(f"{number} {how} {name.replace('/', ' ')}"))
        content = (copy / name).read_bytes()
        content = DAMAGE[how](content, draw.randrange(len(content)))
        (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
        yield copy


def refusals(read, copies, expected):
    """The copies that give a clear error. The others must give the whole answer."""
    refused = []
    for copy in copies:
        try:
            found = read(copy).load()
        except pi.PatchimpError as error:
            refused.append((copy, str(error)))
        else:
            xr.testing.assert_identical(found, expected)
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
