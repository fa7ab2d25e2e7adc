"""Targets with nodata codes, and tables of other libraries than pandas."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from sklearn.linear_model import Ridge

import patchimp as pi
from tests.rasters.synthetic import at

PLOTS = pd.DataFrame(np.random.default_rng(0).random((40, 3)), columns=["clay", "slope", "noise"])
CARBON = 2 * PLOTS["clay"] + PLOTS["slope"]
CODED = PLOTS.assign(carbon=CARBON.mask(PLOTS.index < 3, -9999))
RIDGE = Ridge().fit(PLOTS + 1e-3, CARBON)


def ranked(data, **options):
    return pi.importance(RIDGE, data, **options)


def from_file(folder):
    CODED.to_csv(folder / "plots.csv", index=False)
    return ranked(pi.from_table(folder / "plots.csv", target="carbon"))


def from_patches(folder):
    patches, values = PLOTS.to_numpy()[..., None, None], CODED["carbon"].to_numpy("f4")
    return ranked(pi.from_arrays(patches, channels=list(PLOTS), target=values))


@pytest.mark.parametrize(
    "run",
    [
        from_file,
        from_patches,
        lambda _: ranked(pi.from_table(CODED, target="carbon"), target="carbon"),
        lambda _: ranked(pi.from_table(CODED), target="carbon"),
        lambda _: ranked(CODED, target="carbon"),
        lambda _: ranked(PLOTS, target=CODED["carbon"].tolist()),
    ],
)
def test_a_nodata_code_in_a_target_is_missing_and_said_once(run, tmp_path):
    with pytest.warns(pi.PatchimpWarning, match=r"-9999.* in 3 row") as caught:
        result = run(tmp_path)
    assert len(caught) == 1
    clean = ranked(CODED.replace(-9999, np.nan), target="carbon")
    assert result["n_points"].item() == 37
    pd.testing.assert_frame_equal(pi.summary(result), pi.summary(clean), rtol=1e-3)


@pytest.mark.parametrize(
    ("nodata", "kept"), [(None, 40), ({"carbon": None}, 40), (-9999, 37), ([-1, -9999], 37)]
)
def test_the_user_s_codes_overrule_the_usual_ones(tmp_path, nodata, kept):
    pi.save_store(pi.from_table(CODED, target="carbon", nodata=nodata), tmp_path / "plots.zarr")
    assert pi.donors(tmp_path / "plots.zarr").sizes["point"] == kept


def test_extract_takes_a_target_s_codes_by_its_name(raster):
    points = at((5, 7), (5, 9), (10, 10)).assign(carbon=[1.5, -9999, 2.5])
    with pytest.warns(pi.PatchimpWarning, match="target 'carbon' holds -9999"):
        store = pi.extract(raster, points, window=1, target="carbon", nodata=None)
    np.testing.assert_array_equal(store["carbon"], [1.5, np.nan, 2.5])
    nodata = {"carbon": None, raster.stem: 507}
    store = pi.extract(raster, points, window=1, target="carbon", nodata=nodata)
    assert store["carbon"].values.tolist() == [1.5, -9999, 2.5]
    np.testing.assert_array_equal(store["patches"].values.ravel(), [np.nan, 509, 1010])


def test_a_code_among_presences_leaves_two_classes():
    with pytest.warns(pi.PatchimpWarning, match="-99"):
        store = pi.from_table(pd.DataFrame({"seen": [0, 1, -99, 1]}), target="seen")
    np.testing.assert_array_equal(store["seen"], [0, 1, np.nan, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodata": -1}, "Name one with `target`"),
        ({"target": "carbon", "nodata": {"carbn": -1}}, "Did you mean 'carbon'"),
        ({"target": "carbon", "nodata": "NA"}, "must be a number"),
    ],
)
def test_bad_nodata(options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.from_table(CODED, **options)


def test_a_target_named_in_the_run_is_checked_for_stray_text():
    with pytest.raises(pi.PatchimpError, match=r"'<0\.5' in row 0"):
        ranked(PLOTS, target=["<0.5", *CARBON[1:].round(2).astype(str)])


@pytest.mark.parametrize("kind", ["polars", "lazy", "table", "batch"])
def test_other_libraries_tables_go_by_their_column_names(kind):
    polars = pytest.importorskip("polars")
    make = {"polars": polars.DataFrame, "lazy": polars.LazyFrame, "table": pa.table}
    frame = PLOTS.assign(carbon=CARBON).iloc[:, ::-1]
    table = make.get(kind, pa.record_batch)(frame.to_dict("list"))
    xr.testing.assert_equal(ranked(table, target="carbon"), ranked(frame, target="carbon"))
    xr.testing.assert_identical(pi.from_table(table), pi.from_table(frame))


def test_polars_columns_serve_as_targets_weights_and_rows():
    frame = pytest.importorskip("polars").from_pandas(PLOTS.assign(carbon=CARBON))
    in_polars = {"target": frame["carbon"], "weights": frame["noise"], "rows": frame["clay"] > 0.2}
    in_pandas = {name: values.to_pandas() for name, values in in_polars.items()}
    xr.testing.assert_equal(ranked(PLOTS, **in_polars), ranked(PLOTS, **in_pandas))
    assert pi.from_table(PLOTS, target=frame[["slope", "carbon"]]).default_target == [
        "slope",
        "carbon",
    ]


def test_infinity_may_be_given_as_a_code():
    store = pi.from_table(pd.DataFrame({"log": [0.5, -np.inf]}), target="log", nodata=-np.inf)
    np.testing.assert_array_equal(store["log"], [0.5, np.nan])


def test_codes_for_a_name_that_a_target_and_a_layer_share_are_refused(raster):
    points = at((5, 7), (5, 9)).assign(clay=[12.0, 507.0])
    with pytest.raises(pi.PatchimpError, match="'clay', which is both a target and a layer"):
        pi.extract({"clay": raster}, points, window=1, target="clay", nodata={"clay": 507})
    store = pi.extract({"clay": raster}, points, window=1, target="clay", nodata=507)
    assert store["clay"].values.tolist() == [12, 507]
    np.testing.assert_array_equal(store["patches"].values.ravel(), [np.nan, 509])


def test_a_database_s_decimals_are_a_target_of_numbers():
    table = pa.table({"carbon": [Decimal("1.5"), None, Decimal("2.0")]})
    for plots in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        store = pi.from_table(plots, target="carbon")
        np.testing.assert_array_equal(store["carbon"], [1.5, np.nan, 2])
