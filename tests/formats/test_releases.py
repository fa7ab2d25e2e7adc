"""What each release wrote opens whole, and is reported as that release reported it."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import rasterio
from matplotlib import pyplot

import patchimp as pi
from tests.formats.freeze import contents

ARCHIVES = sorted(Path(__file__).parent.glob("release_*.zip"))


def files_ending(suffix):
    """List (archive, name) for the files at the top of each archive that have this suffix."""
    pairs = []
    for archive in ARCHIVES:
        with ZipFile(archive) as opened:
            names = sorted({name.split("/")[0] for name in opened.namelist()})
        pairs += [(archive.stem, name) for name in names if name.endswith(suffix)]
    return pairs


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for archive in ARCHIVES:
        shutil.unpack_archive(archive, folder / archive.stem)
    return folder


@pytest.mark.parametrize(("release", "name"), files_ending((".zarr", ".nc")))
def test_every_variable_and_attribute_comes_back(unpacked, release, name):
    open_file = pi.open_store if name == "store.zarr" else pi.open_result
    as_written = json.loads((unpacked / release / "contents.json").read_text())[name]
    assert contents(open_file(unpacked / release / name)) == as_written


@pytest.mark.parametrize(("release", "name"), files_ending("_inputs.json"))
def test_saved_inputs_make_the_same_arrays(unpacked, release, name):
    folder = unpacked / release
    (array,) = pi.Inputs.load(folder / name).arrays(folder / "store.zarr")
    np.testing.assert_array_equal(array, np.load(folder / "arrays.npz")[Path(name).stem])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), files_ending(".csv"))
def test_a_result_gives_its_table_and_a_figure(unpacked, release, name):
    path = unpacked / release / name
    result = pi.open_result(path.with_suffix(".zarr"))
    as_written, table = pd.read_csv(path), pi.summary(result).reset_index()
    names = as_written.columns[0]
    assert set(table[names].astype(str)) == set(as_written[names].astype(str))
    # Release 0.2 averaged the folds' own tables, where each point now counts once.
    if not (release == "release_0.2" and "folds" in name):
        np.testing.assert_allclose(table["importance"], as_written["importance"], rtol=1e-6)
    pi.plot(result)
    assert pyplot.gcf().axes[0].has_data()
    pyplot.close("all")


@pytest.mark.parametrize("release", [archive.stem for archive in ARCHIVES])
def test_a_map_is_summed_up_drawn_and_exported(unpacked, release, tmp_path):
    maps = pi.open_result(unpacked / release / "map.zarr")
    mean_sizes = np.abs(maps["attribution"]).mean(["y", "x"]).to_series()
    table = pi.summary(maps)
    np.testing.assert_allclose(table["importance"], mean_sizes[table.index], rtol=1e-4)

    pi.plot_map(maps)
    assert pyplot.gcf().axes[0].has_data()
    pyplot.close("all")

    pi.to_geotiff(maps, tmp_path)
    with rasterio.open(tmp_path / "prediction.tif") as geotiff:
        np.testing.assert_array_equal(geotiff.read(1), maps["prediction"])
