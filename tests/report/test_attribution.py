"""Tables of Shapley values, against closed forms and a jackknife that runs everything again."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.stats import t

import patchimp as pi
from patchimp._cli import main
from tests.report.conftest import FEATURES, INPUTS, linear, make_table, three_classes

TABLE = make_table()
SLOPES = np.array([1, 0.5, 0])
VALUES = (TABLE[FEATURES] - TABLE[FEATURES].mean()) * SLOPES  # those of `linear()`


def column(table, name="importance"):
    return table[name].reindex(FEATURES).to_numpy()


def shapley(models, table=TABLE, target="carbon", method=None, **options):
    store = pi.from_table(table, target=target, x="east", y="north")
    return pi.importance(models, store, method or pi.Shapley(draws=3), **options)


def product(strength=1.0):
    return pi.Model(lambda rows: strength * rows["clay"] * rows["slope"] + rows["noise"], INPUTS)


@pytest.fixture(scope="module")
def weighted():
    return shapley({"a": linear(0.5), "b": linear(1.5)}, weights="area")


def test_the_ranking_is_the_weighted_mean_size(weighted):
    table = pi.summary(weighted)
    expected = np.average(VALUES.abs(), axis=0, weights=TABLE["area"])
    assert list(table.index) == FEATURES
    assert list(table) == ["ranking", "importance", "se_draws", "sd_models", "relative_error"]
    np.testing.assert_allclose(table["importance"], expected, atol=1e-7)
    np.testing.assert_allclose(table["sd_models"], [expected[0] / np.sqrt(2), 0, 0], atol=1e-7)


def test_parts_agree_however_they_are_chosen(weighted):
    east = TABLE["east"].to_numpy() > 500
    expected = np.average(VALUES[east].abs(), axis=0, weights=TABLE["area"][east])
    by = pi.summary(weighted, by=east).loc[True]
    assert (by["n_points"] == east.sum()).all()
    for part in (weighted.isel(point=east), weighted.where(weighted["x"] > 500)):
        np.testing.assert_allclose(column(pi.summary(part)), expected, atol=1e-7)
        with pytest.raises(pi.PatchimpError, match="choose the points with `by`"):
            pi.summary(part, ci=0.95)
    np.testing.assert_allclose(column(by), expected, atol=1e-7)
    one = pi.summary(weighted.sel(model="b", feature="clay", draw=0))
    assert one["importance"].item() == pytest.approx(1.5 * column(pi.summary(weighted))[0])


def test_sage_adds_up_to_the_error_explained_where_there_is_a_target():
    result, known = shapley(linear(), target="ph", method=pi.Shapley(metric="mse")), TABLE["ph"]
    predicted = TABLE[FEATURES] @ SLOPES
    explained = ((known - predicted[known.notna()].mean()) ** 2 - (known - predicted) ** 2).mean()
    table = pi.summary(result)
    assert table.attrs["metric"] == "mse"
    assert table["importance"].sum() == pytest.approx(explained)


def test_no_target_is_needed_and_any_column_may_group_the_points():
    table = TABLE.assign(sage=TABLE["fold"], metric=TABLE["fold"], importance=TABLE["fold"])
    result = pi.importance(linear(), table, pi.Shapley(draws=2)).sel(feature=FEATURES)
    expected = VALUES.abs().groupby(TABLE["fold"]).mean()
    for name in ("sage", "metric", "importance"):
        found = pi.summary(result.isel(model=0), by=name)["importance"].unstack()[FEATURES]
        np.testing.assert_allclose(found, expected, atol=1e-7)
    with pytest.raises(pi.PatchimpError, match="Unknown metric 'mse'"):
        pi.summary(result, metric="mse")


@pytest.mark.slow
def test_the_standard_error_is_the_spread_between_seeds():
    tables = [
        pi.summary(shapley([product(), product()], TABLE[:40], method=pi.Shapley(seed=seed)))
        for seed in range(30)
    ]
    values, errors = (
        [column(own, name)[0] for own in tables] for name in ("importance", "se_draws")
    )
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.35)


def test_pooling_gives_the_ensemble_or_all_the_folds():
    seeds = shapley([product(1.0), product(-0.4)], method=pi.Shapley())
    ensemble = pi.summary(shapley(product(0.3), method=pi.Shapley()))
    np.testing.assert_allclose(column(pi.summary(seeds, combine="pooled")), column(ensemble), 1e-5)
    with pytest.raises(pi.PatchimpError, match="SAGE of an ensemble"):
        pi.summary(seeds, metric="mse", combine="pooled")

    first = np.arange(len(TABLE)) < 30
    folds = shapley([linear(rows=first), linear(rows=~first)])
    for combine in ("pooled", "mean"):
        found = column(pi.summary(folds, combine=combine))
        np.testing.assert_allclose(found, VALUES.abs().mean(), atol=1e-7)


def test_classes_are_summed_unless_one_is_named():
    result = shapley(three_classes(), target="soil")
    each = [column(pi.summary(result, target=name)) for name in ("bog", "loam", "sand")]
    np.testing.assert_allclose(column(pi.summary(result)), np.sum(each, axis=0))
    np.testing.assert_allclose(column(pi.summary(result.sel(label="bog"))), each[0])
    assert pi.summary(result, metric="brier", ci=0.9)["ci_low"].iloc[0] > 0
    with pytest.raises(pi.PatchimpError, match="Unknown metric 'brier'"):
        pi.summary(result, metric="brier", target="bog")


def test_targets_and_scales_are_kept_apart():
    double = linear(link=lambda signal: np.column_stack([signal, 2 * signal]))
    table = pi.summary(shapley(double, target=["ph", "carbon"]), ci=0.9)
    np.testing.assert_allclose(column(table.loc["carbon"]), 2 * VALUES.abs().mean(), atol=1e-7)
    np.testing.assert_allclose(column(table.loc["ph"]), VALUES.abs().mean(), atol=1e-7)

    table = pi.summary(shapley([linear(transform="log"), linear(link=np.exp)]))
    assert list(table.index.unique("family")) == ["log", "no transform"]
    np.testing.assert_allclose(column(table.loc["log"]), VALUES.abs().mean(), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["attribution", "mse"])
def test_an_interval_is_that_of_running_again_without_each_cluster(metric):
    """A rare class's size depends on the background as much as on the points' own terms."""
    table = make_table(600).assign(clay=lambda own: 3.0 * (own["clay"] > 1))
    table["carbon"] = table[FEATURES] @ SLOPES
    east = table["east"] > 500

    def clay(rows, **options):
        found = pi.summary(shapley(linear(), table[rows]), metric=metric, by=east[rows], **options)
        return found.loc[(True, "clay")]

    without = [clay(table["site"] != site)["importance"] for site in table["site"].unique()]
    found = clay(table["site"] != "", ci=0.95, clusters="site")
    expected = t.ppf(0.975, 29) * np.sqrt(29 * np.var(without))
    assert found["ci_high"] - found["importance"] == pytest.approx(expected, rel=0.1)


def test_an_interval_allows_for_a_background_that_acts_through_an_interaction():
    table = make_table(400)

    def size(rows):
        clay, slope = rows["clay"], rows["slope"]
        twice = clay * slope - clay * slope.mean() + clay.mean() * slope - (clay * slope).mean()
        return twice[clay > 0].abs().mean() / 2

    without = [size(table.drop(row)) for row in table.index]
    result = shapley(product(), table, method=pi.Shapley(draws=32))
    found = pi.summary(result, by=table["clay"] > 0, ci=0.95, clusters="locations").loc[True, :]
    margin = (found["ci_high"] - found["importance"])["slope"]
    assert margin == pytest.approx(2 * np.sqrt(399 * np.var(without)), rel=0.1)


def test_compare_gives_differences_or_only_ranks(weighted):
    pair = {name: weighted.sel(model=name) for name in "ab"}
    table, alone = pi.compare(pair, ci=0.95), pi.summary(pair["a"], ci=0.95)
    np.testing.assert_allclose(
        table["difference_b"], [2 * alone["importance"].iloc[0], 0, 0], atol=1e-7
    )
    margin = table["ci_high_b"] - table["difference_b"]
    np.testing.assert_allclose(
        margin, (alone["ci_high"] - alone["importance"]) * [2, 0, 0], atol=1e-6
    )
    assert "spatial clusters" in table.attrs["clusters"]

    both = {"shares": weighted, "swaps": pi.importance(linear(), TABLE, target="ph")}
    table = pi.compare(both)
    assert table.attrs["metric"] == {"shares": "attribution", "swaps": "rmse"}
    assert table["rank_agreement_swaps"].iloc[0] == pytest.approx(1)
    with pytest.raises(pi.PatchimpError, match="compare their ranks"):
        pi.compare(both, ci=0.95)
    others = {
        str(seed): pi.importance(linear(), make_table(seed=seed), pi.Shapley()) for seed in (1, 2)
    }
    with pytest.raises(pi.PatchimpError, match="same points"):
        pi.compare(others, ci=0.95)


def test_the_noise_of_shared_draws_cancels_in_a_difference():
    result = shapley({"once": product(1), "twice": product(2)}, method=pi.Shapley(draws=2))
    pair = {name: result.sel(model=name) for name in ("once", "twice")}
    table, alone = pi.compare(pair, ci=0.95), pi.summary(pair["once"], ci=0.95)
    assert table.loc["clay", "ci_high_twice"] == pytest.approx(alone.loc["clay", "ci_high"], 1e-5)


def test_a_lazy_run_predicts_once_and_a_saved_one_is_shown(tmp_path):
    calls = []
    model = pi.Model(
        lambda rows: calls.append(len(rows)) or rows["clay"] + 0.5 * rows["slope"], INPUTS
    )
    lazy = shapley(model, compute=False)
    calls.clear()
    lazy.compute()
    once = sum(calls)
    table = pi.summary(lazy, ci=0.9)
    assert sum(calls) == 2 * once

    shapley(linear(), out=tmp_path / "out")
    files = ["--csv", str(tmp_path / "t.csv"), "--plot", str(tmp_path / "f.png")]
    shown = CliRunner().invoke(main, ["show", str(tmp_path / "out"), "--ci", "0.9", *files])
    assert "Shapley, 3 draws, ranked by attribution\n  model: 120 points" in shown.output
    saved = pd.read_csv(tmp_path / "t.csv", index_col="feature")
    np.testing.assert_allclose(saved["ci_high"], table["ci_high"], atol=1e-7)
    assert (tmp_path / "f.png").stat().st_size > 10_000
