import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from tests.reference import driver, field

COLUMNS = {
    "C/N": np.linspace(8, 14, 60),
    "pH (H₂O)": pd.array([None, *range(59)], "Int64"),
    "model": pd.Categorical(["x", None, "z"] * 20),
    "importance": [True, False] * 30,
    "note": ["=1+1", None, "é"] * 20,
    "when": pd.date_range("2020-01-01", periods=60),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("how", ["zarr", "netcdf4", "scipy", "out"])
def test_a_saved_result_gives_the_same_table(tmp_path, how):
    store, path = field(**COLUMNS), tmp_path / "saved"
    result = pi.importance([driver, driver], store, out=path if how == "out" else None)
    if how == "zarr":
        result.to_zarr(path)
    elif how != "out":
        result.to_netcdf(path, engine=how)
    reopened = pi.open_result(path)
    xr.testing.assert_equal(reopened, pi.importance([driver, driver], store))
    options = {"ci": 0.9, "clusters": "C/N"}
    pd.testing.assert_frame_equal(pi.summary(reopened, **options), pi.summary(result, **options))
    reopened.to_netcdf(tmp_path / "again.nc")


def test_the_long_table_has_a_row_for_each_feature_and_draw():
    result = pi.permutation_importance(driver, field(), draws=4)
    table = result["importance"].to_dataframe()
    assert table.index.names == ["metric", "model", "feature", "draw"]
    assert len(table.loc["rmse"]) == 3 * 4


def test_what_is_not_a_result_of_this_format(tmp_path):
    pi.save_store(field(), tmp_path / "store")
    pi.importance(driver, field()).assign_attrs(patchimp_format=2).to_netcdf(tmp_path / "new.nc")
    for name, message in [("store", "open_store"), ("new.nc", "Upgrade"), ("none", "no result")]:
        with pytest.raises(pi.PatchimpError, match=message):
            pi.open_result(tmp_path / name)


def test_an_estimate_counts_what_the_run_predicts():
    estimate = pi.estimate([driver, driver], field(), pi.Permutation(draws=4), rows=range(50))
    assert estimate.predictions == 2 * 50 * (3 * 4 + 1)
    assert estimate.input_bytes == 50 * 3 * 25 * 4
    assert "1,300" in str(estimate)
