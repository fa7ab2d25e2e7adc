"""Files of format 1, which release 0.1 made from synthetic data, open whole."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchimp as pi

ARCHIVE = Path(__file__).parent / "1.zip"
ROWS, COLS = np.divmod(np.arange(24), 6)


def sources():
    """What the files were made from. A cell's height is 100 * row + col."""
    row, col = np.mgrid[:6, :8]
    layers = {"height": 100.0 * row + col, "rock": 10 + 10 * (col % 2)}
    rasters = xr.Dataset(
        {name: (("y", "x"), values) for name, values in layers.items()},
        {"x": 5.0 + 10 * np.arange(8), "y": 55.0 - 10 * np.arange(6)},
    )
    points = pd.DataFrame(
        {
            "x": [*(15.0 + 10 * COLS), -500],
            "y": [*(45.0 - 10 * ROWS), 0],
            "C/N": [*(10 + 2 * ROWS + COLS % 2 + COLS / 10), 1],
            "id": [f"{number:03d}" for number in range(25)],
            "use": pd.Categorical(["crop", "wood", None, "crop", "bog"] * 5),
            "wet": [True, False, False, True, True] * 5,
        }
    )
    return rasters.rio.write_crs("EPSG:32632"), points


def measured(store, inputs, **options):
    model = pi.Model(lambda x: 13.2 + 2.2 * x[:, 0, 1, 1] + x[:, 1, 1, 1], inputs)
    return pi.permutation_importance(model, store, draws=2, **options)


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


def test_the_store(folder):
    store = pi.open_store(folder / "store.zarr")
    assert store.rio.crs == "EPSG:32632"
    assert list(store["channel"]) == ["height", "rock_10", "rock_20"]
    assert list(store["feature"]) == ["height", "rock", "rock"]
    assert list(store["dropped_point"]) == [24]
    np.testing.assert_array_equal(store["patches"][:, 0, 0, 2], 100 * ROWS + COLS + 2)
    np.testing.assert_array_equal(store["patches"][:, 1, 1, 1], COLS % 2)
    for name, values in sources()[1][:24].items():
        pd.testing.assert_series_equal(pd.Series(store[name].data, name=name), values)


def test_the_inputs(folder):
    inputs = pi.Inputs.load(folder / "inputs.json")
    (patches,) = inputs.arrays(folder / "store.zarr")
    height = 100 * ROWS + COLS
    np.testing.assert_allclose(
        patches[:, 0, 1, 1], (height - height.mean()) / height.std(), atol=1e-6
    )


@pytest.mark.parametrize("name", ["result.zarr", "result.nc"])
def test_the_result_and_the_donors_that_its_seed_gives(folder, name):
    result = pi.open_result(folder / name)
    again = measured(folder / "store.zarr", pi.Inputs.load(folder / "inputs.json"))
    xr.testing.assert_allclose(result, again[list(result.data_vars)].sel(metric=result["metric"]))
    saved, anew = pi.summary(result, ci=0.9), pi.summary(again, ci=0.9, metric="ccc")
    pd.testing.assert_frame_equal(saved, anew, atol=1e-6)
