"""Each scored point counts once, whichever folds and seeds scored it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import patchimp as pi
from benchmarks import folds
from tests.report.conftest import linear, make_table
from tests.report.test_intervals import margin

METHODS = [pi.Permutation(), pi.Shapley(), pi.Effects(bins=5)]


def table_model(function, columns, **options):
    return pi.Model(function, pi.Inputs(list(columns), layout="table"), **options)


def caption(result, **options):
    texts = pi.plot(result, kind="bar", **options).texts
    return " ".join(" ".join(text.get_text() for text in texts).split())


@pytest.fixture(scope="module")
def strips():
    """The true model in each of five folds that run north to south, across which rain rises."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 1e5, (2, 1000)).T, columns=["x", "y"])
    table["slope"], table["rain"] = rng.normal(size=1000), stats.zscore(table["x"])
    table["carbon"] = 2 * table["rain"] + table["slope"] + rng.normal(0, 0.3, 1000)
    table["strip"] = table["x"] // 2e4
    models = [
        table_model(lambda t: 2 * t["rain"] + t["slope"], ["rain", "slope"], rows={"strip": strip})
        for strip in range(5)
    ]
    return models, pi.from_table(table, target="carbon", x="x", y="y")


@pytest.mark.parametrize(
    ("method", "right"),
    [(pi.Permutation(), np.sqrt(8.09) - 0.3), (pi.Effects(), 2)],
)
def test_spatial_folds_keep_a_regional_driver(strips, method, right):
    result = pi.importance(*strips, method)
    rain = pi.summary(result, ci=0.95).loc["rain"]
    assert rain["importance"] == pytest.approx(right, rel=0.03)
    assert rain["ci_low"] < right < rain["ci_high"]
    assert pi.compare({"strips": result}).loc["rain", "strips"] == rain["importance"]
    assert pi.plot(result, kind="bar").patches[0].get_width() == rain["importance"]


@pytest.mark.parametrize("method", [pi.Permutation(), pi.Effects(bins=5)])
@pytest.mark.parametrize("by", [None, "present"])
@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_uneven_folds_of_one_function_report_as_that_function(store, method, by):
    is_few = np.arange(120) < 15
    in_folds = pi.importance([linear(rows=is_few), linear(rows=~is_few)], store, method)
    whole = pi.importance(linear(), store, method)
    columns = ["importance", "ci_low", "ci_high", "q_value"]
    tables = [pi.summary(result, by=by, ci=0.95)[columns] for result in (in_folds, whole)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_seeds_of_folds_give_the_mean_of_their_cross_validations(store, method):
    def importance(slopes):
        models = [linear(slope, rows={"fold": fold}) for fold in range(3) for slope in slopes]
        return pi.summary(pi.importance(models, store, method))["importance"]["clay"]

    assert importance([0.7, 1.2]) == pytest.approx((importance([0.7]) + importance([1.2])) / 2)


def test_folds_are_weighted_by_their_points_in_a_metric_of_your_own(store):
    def mean_miss(observed, predicted):
        return np.abs(observed - predicted).mean()

    is_few = np.arange(120) < 15
    models = [linear(0.6, rows=is_few), linear(rows=~is_few)]
    result = pi.permutation_importance(models, store, metric=mean_miss)
    own, built_in = (pi.summary(result, metric=name) for name in ("mean_miss", "mae"))
    columns = ["importance", "baseline"]
    pd.testing.assert_frame_equal(own[columns], built_in[columns], rtol=1e-5)


def test_a_caption_says_where_the_donors_came_from(strips):
    result, of_others = pi.importance(*strips), "Some donors are points that are not counted here."
    assert "Donors come from any fold." in caption(result)
    assert "all folds, with each point counted once" in caption(result)
    assert "95% interval for the sampled area" in caption(result, ci=0.95)
    assert of_others not in caption(result)
    assert of_others in caption(result.isel(model=0))
    assert of_others in caption(result, by=result["y"] < 5e4)

    within_folds = pi.permutation_importance(*strips, within="strip")
    assert "Donors come from each point's own fold." in caption(within_folds)
    assert "onors" not in caption(within_folds, by="strip")
    assert "onors" not in caption(pi.permutation_importance(linear(), make_table(), target="ph"))


def test_a_caption_is_true_of_a_result_of_an_early_release(strips):
    """Their fold models had donors of their own, and they named no kind."""
    early = pi.permutation_importance(*strips, within="strip")
    early.attrs["method"] = "permutation, 5 draws, ranked by rmse"
    del early.attrs["kind"]
    assert caption(early, metric="mae", ci=0.95).startswith(
        "Permutation, 5 draws. 5 models, 1,000 points. Donors come from each point's own fold."
    )


@pytest.mark.parametrize("method", METHODS)
def test_an_early_result_is_known_by_its_variables(store, method):
    result = pi.importance(linear(), store, method)
    early = result.copy()
    del early.attrs["kind"]
    pd.testing.assert_frame_equal(pi.summary(early), pi.summary(result))


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_one_fold_has_an_interval_while_the_result_holds_its_donors(strips):
    result = pi.importance(*strips)
    by_strip = pi.summary(result, by="strip", ci=0.95).loc[(2.0, "rain")]
    expected = by_strip["ci_high"] - by_strip["importance"]
    assert margin(result.isel(model=2), "rain") == pytest.approx(expected)
    with pytest.raises(pi.PatchimpError, match="their points were dropped"):
        margin(result.isel(model=2, point=result["strip"].values == 2), "rain")


@pytest.mark.filterwarnings("ignore::patchimp.PatchimpWarning")
def test_fitted_fold_models_find_a_regional_layer():
    outcome = folds.regional_outcome("5 regions", samples=10)
    assert outcome.share > 0.95
    assert outcome.share_within_folds < 0.6
    assert outcome.coverage.mean() >= 0.9
