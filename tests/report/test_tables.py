import csv

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import spearmanr

import patchimp as pi
from patchimp._report.files import write_csv
from tests.report.conftest import linear, make_table, near_and_far

COLUMNS = ["ranking", "importance", "sd_draws", "sd_models", "n_models_positive", "baseline"]


@pytest.mark.parametrize("metric", [None, "rmse"])
def test_summary_matches_the_long_table(result, metric):
    table = pi.summary(result, metric=metric)
    chosen = result.sel(metric=metric or "rmse")
    draws = chosen["importance"].to_series().groupby(["feature", "model"])
    of_models = draws.mean().groupby("feature")
    expected = {
        "importance": of_models.mean(),
        "sd_draws": np.sqrt(draws.var().groupby("feature").mean()),
        "sd_models": of_models.std(),
    }
    assert list(table.columns) == COLUMNS
    assert table["ranking"].to_dict() == {"clay": 1, "slope": 2, "noise": 3}
    assert list(table["n_models_positive"]) == [2, 2, 0]
    np.testing.assert_allclose(table["baseline"], chosen["baseline"].mean())
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values[table.index])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_model_and_one_draw_have_no_spread(store):
    table = pi.summary(pi.permutation_importance(linear(), store, fill="mean"))
    assert table[["sd_draws", "sd_models"]].isna().all(axis=None)


@pytest.mark.parametrize("pick", [{"model": "b"}, {"feature": "slope"}, {"draw": 1}])
def test_a_result_narrowed_with_sel(result, pick):
    kept = result.sel({name: [label] for name, label in pick.items()})
    pd.testing.assert_frame_equal(pi.summary(result.sel(pick), ci=0.9), pi.summary(kept, ci=0.9))


def test_a_result_narrowed_to_another_metric_is_ranked_by_it(result):
    found = pi.summary(result.sel(metric="mae"))
    pd.testing.assert_frame_equal(found, pi.summary(result, metric="mae"))


def test_the_order_of_dimensions_and_points_does_not_matter(result):
    found = pi.summary(result.transpose("point", ...).sortby("x"), ci=0.9)
    pd.testing.assert_frame_equal(found, pi.summary(result, ci=0.9))


def test_columns_may_share_names_with_parts_of_a_result(store):
    taken = ["donor", "target", "model", "weight", "cells", "knot_units"]
    table = make_table().assign(**dict.fromkeys(taken, np.arange(120) % 30))
    result = pi.permutation_importance(linear(), table, target="ph", fill="mean")
    expected = pi.summary(
        pi.permutation_importance(linear(), store, fill="mean"), ci=0.9, clusters="site"
    )
    for name in taken:
        pd.testing.assert_frame_equal(pi.summary(result, ci=0.9, clusters=name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["netcdf", "zarr"])
@pytest.mark.parametrize("chunks", [None, {}])
def test_reloaded_results_give_the_same_table(two_targets, tmp_path, kind, chunks):
    if kind == "netcdf":
        pytest.importorskip("netCDF4")
        two_targets.to_netcdf(tmp_path / "saved.nc")
    else:
        two_targets.to_zarr(tmp_path / "saved.zarr", consolidated=False)
    options = {} if kind == "netcdf" else {"engine": "zarr", "consolidated": False}
    with xr.open_dataset(next(tmp_path.iterdir()), chunks=chunks, **options) as saved:
        found = pi.summary(saved, ci=0.95, clusters="site")
        assert len(pi.plot_map(saved, "clay", target="carbon").collections[0].get_offsets()) == 120
    pd.testing.assert_frame_equal(found, pi.summary(two_targets, ci=0.95, clusters="site"))


def test_a_lazy_run_gives_the_same_table(store):
    lazy, eager = (pi.importance(linear(), store, compute=now) for now in (False, True))
    pd.testing.assert_frame_equal(pi.summary(lazy, ci=0.95), pi.summary(eager, ci=0.95))


def test_each_of_several_targets_is_ranked_on_its_own(two_targets):
    table = pi.summary(two_targets)
    assert table.index.names == ["target", "feature"]
    for target in ("ph", "carbon"):
        one = pi.summary(two_targets, target=target)
        expected = (
            two_targets["importance"].sel(metric="rmse", target=target, feature="clay").mean()
        )
        assert one.loc["clay", "importance"] == pytest.approx(expected.item())
        pd.testing.assert_frame_equal(table.loc[target], one)
        pd.testing.assert_frame_equal(pi.summary(two_targets.sel(target=target)), one)


def test_in_sample_scores_are_flagged(result, in_sample):
    count = in_sample["n_in_sample"].item()
    assert count > 0
    assert set(pi.summary(in_sample)["n_in_sample"]) == {count}
    table = pi.compare({"fair": result, "leaky": in_sample})
    assert table.filter(like="n_in_sample").iloc[0].to_dict() == {"n_in_sample_leaky": count}


def test_context_rows_have_their_cells(patch_store):
    table = pi.summary(pi.importance(near_and_far, patch_store, pi.Context()))
    assert table["cells"].to_dict() == {
        "centre": 1,
        "ring 1": 8,
        "ring 2": 16,
        "all but centre": 24,
    }


def test_compare_gives_rankings_and_their_agreement(store, result):
    other = pi.permutation_importance(linear(0.1), store, metric="rmse")
    part = pi.importance(linear(), store, features=["slope", "noise"])
    table = pi.compare({"first": result, "other": other, "part": part})
    assert list(table.index) == ["clay", "slope", "noise"]
    in_first_metric = pi.summary(other, metric="rmse").loc[table.index]
    np.testing.assert_array_equal(table["other"], in_first_metric["importance"])
    assert list(table["ranking_other"]) == [2, 1, 3]
    assert table["ranking_part"].tolist() == [pd.NA, 1, 2]
    agreement = spearmanr(table["first"], table["other"]).statistic
    np.testing.assert_allclose(table.filter(like="rank_agreement").iloc[0], [agreement, 1])


def test_compare_of_several_targets(result, two_targets):
    table = pi.compare({"a": two_targets, "b": two_targets})
    assert table["a"].to_dict() == pi.summary(two_targets)["importance"].to_dict()
    assert list(pi.compare({"a": result, "b": two_targets}, target="ph")["ranking_b"]) == [1, 2, 3]
    with pytest.raises(pi.PatchimpError, match="different targets"):
        pi.compare({"a": result, "b": two_targets})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: pi.summary(r, metric="RMSE"), "Did you mean 'rmse'"),
        (lambda r: pi.summary(r, target="pH"), "Did you mean 'ph'"),
        (lambda r: pi.summary("result.zarr"), "open_result"),
        (lambda r: pi.summary(r.drop_attrs()), "lost attributes"),
        (lambda r: pi.summary(r.assign_attrs(patchimp_format=2)), "Upgrade"),
        (lambda r: pi.summary(r.isel(feature=[])), "empty"),
        (lambda r: pi.compare(r), "in a mapping"),
        (lambda r: pi.compare({}), "empty"),
        (lambda r: pi.compare({"a": r, "b": r.sel(metric=["mae"])}, metric="r2"), "'b' has no"),
        (lambda r: pi.compare({"a": r, "ranking_a": r}), "Rename"),
    ],
)
def test_refusals(result, call, message):
    with pytest.raises(pi.PatchimpError, match=message):
        call(result)


def test_names_stay_text_in_a_csv_and_numbers_stay_numbers(tmp_path):
    names = ["=1+1", "-slope", "@a", "pH (H₂O), wet", "a\r=2"]
    table = pd.DataFrame({"+b": -1 / 3, "gap": np.nan}, pd.Index(names, name="feature"))
    write_csv(table, tmp_path / "new" / "table.csv")
    with (tmp_path / "new" / "table.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["feature", "'+b", "gap"]
    assert [row[0] for row in rows] == ["'=1+1", "'-slope", "'@a", *names[3:]]
    assert {(float(row[1]), row[2]) for row in rows} == {(-1 / 3, "")}
    with pytest.raises(pi.PatchimpError, match="Cannot write"):
        write_csv(table, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
