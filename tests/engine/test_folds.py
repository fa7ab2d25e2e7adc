"""The folds of a family share their donors."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from tests.reference import driver, field, naive_loop


def scaled_driver(factor):
    return lambda patches: factor * driver(patches)


def fold_models(folds, **options):
    return [
        pi.Model(scaled_driver(1 + fold / 20), rows={"fold": fold}, **options) for fold in folds
    ]


@pytest.mark.parametrize("way", ["memory", "lazy store", "out", "lazy result"])
def test_each_fold_s_model_predicts_its_own_rows_with_donors_from_all(way, tmp_path):
    store = field(120, fold=np.random.default_rng(0).choice(4, 120, p=[0.6, 0.25, 0.1, 0.05]))
    data = store.chunk(point=25) if way == "lazy store" else store
    options = {"out": {"out": tmp_path / "out"}, "lazy result": {"compute": False}}.get(way, {})
    result = pi.importance(fold_models(range(4)), data, **options).compute()

    donors = pi.donors(store).values
    for fold in range(4):
        is_scored = store["fold"].values == fold
        predict = scaled_driver(1 + fold / 20)
        looped = naive_loop(
            lambda rows, predict=predict: predict(rows["patches"].values), store, "abc", donors
        )
        of_fold = result.isel(model=fold, point=is_scored)
        np.testing.assert_array_equal(of_fold["donor"], donors[:, is_scored])
        np.testing.assert_allclose(of_fold["prediction"], looped[..., is_scored], atol=1e-5)


def test_families_keep_to_their_own_points():
    store = field(120, fold=np.arange(120) % 4)
    both = pi.importance({"west": fold_models([0, 1]), "east": fold_models([2, 3])}, store)
    east = pi.importance({"east": fold_models([2, 3])}, store)
    assert set(store["fold"].values[east["donor"].values[east["donor"].values >= 0]]) == {2, 3}
    in_both = both.sel(model=east["model"], point=east["point"])
    xr.testing.assert_allclose(in_both["prediction"], east["prediction"])


def test_folds_within_which_the_target_hardly_varies_are_judged_together():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"region": np.arange(300) % 3, "noise": random.normal(size=300)})
    table["carbon"] = 10 * table["region"] + random.normal(size=300)

    def folds_of(predict):
        return [pi.Model(predict, rows={"region": region}) for region in range(3)]

    result = pi.importance(folds_of(lambda rows: 10.0 * rows["region"]), table, target="carbon")
    assert (result["baseline"].sel(metric="r2") < 0.05).all()
    with pytest.warns(pi.PatchimpWarning, match="folds 'model_0', 'model_1', 'model_2' shows no"):
        pi.importance(folds_of(lambda rows: rows["noise"]), table, target="carbon")
