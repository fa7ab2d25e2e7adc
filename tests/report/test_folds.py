"""Each scored point counts once, whichever folds and seeds scored it."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import patchimp as pi
from patchimp._metrics import kernels
from patchimp._metrics.observations import Observations
from simulations import folds
from tests.report import naive
from tests.report.conftest import binary, linear, make_table, three_classes
from tests.report.test_intervals import margin

pytestmark = pytest.mark.slow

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
    [(pi.Permutation(), np.sqrt(8.09) - 0.3), (pi.Shapley(), np.sqrt(3)), (pi.Effects(), 2)],
)
def test_spatial_folds_keep_a_regional_driver(strips, method, right):
    result = pi.importance(*strips, method)
    rain = pi.summary(result, ci=0.95).loc["rain"]
    assert rain["importance"] == pytest.approx(right, rel=0.03)
    assert rain["ci_low"] < right < rain["ci_high"]
    assert pi.compare({"strips": result}).loc["rain", "strips"] == rain["importance"]
    assert pi.plot(result, kind="bar").patches[0].get_width() == rain["importance"]


def test_a_fold_with_three_points_of_a_class_counts_for_three():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=1200), "b": rng.normal(size=1200), "use": "crop"})
    fold, few = np.arange(1200) % 3, [1, 2, 4, 5, 7, 8]
    table.loc[[*range(0, 900, 3), *few], "use"] = "forest"
    table.loc[few, "b"] = 3.0
    models = [table_model(lambda t: t["a"] + 0.5 * t["b"], "ab", train=fold != k) for k in range(3)]
    result = pi.importance(models, pi.from_table(table), pi.Shapley())
    sizes = 0.5 * (table["b"] - table["b"].mean()).abs()
    importance = pi.summary(result, by="use").loc[("forest", "b"), "importance"]
    assert importance == pytest.approx(sizes[table["use"] == "forest"].mean(), rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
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


def awkward_folds(table):
    """Return a large fold and three small ones, some of which have one class in half the area."""
    presences, absences = np.flatnonzero(table["present"]), np.flatnonzero(~table["present"])
    fold = np.zeros(len(table), int)
    fold[[*absences[:15], presences[0]]] = 1
    fold[[*absences[15:35], *presences[1:4]]] = 2
    fold[[absences[35], presences[4]]] = 3
    return fold


def boyce(observed, predicted, sample_weight):
    """The formula has tests of its own. Here only the points that it gets are in question."""
    return kernels.boyce(kernels.Fit(Observations(observed, sample_weight), predicted[None]))[0]


@pytest.mark.parametrize("target", ["carbon", "present", "soil"])
@pytest.mark.parametrize("by", [None, "half"])
def test_every_metric_is_that_of_all_the_folds_points_together(target, by):
    table = make_table().assign(half=lambda t: t["east"] > 500)
    fold = awkward_folds(table)
    of_logarithm = partial(linear, transform="log")
    make_model = {"carbon": of_logarithm, "present": binary, "soil": three_classes}
    models = [make_model[target](slope=0.7 + 0.2 * k, rows=fold == k) for k in range(4)]
    result = pi.permutation_importance(models, table, target=target, weights="area", draws=2)

    peers = naive.PEERS | {"boyce": boyce}
    before = naive.of_folds(result, "baseline_prediction")
    after = naive.of_folds(result, "prediction", feature="clay")
    observed, weights = result["observed"].values, result["weight"].values
    is_counted = table["half"].to_numpy() if by else np.ones(len(table), bool)
    for metric in result["metric"].values:
        baseline, *swapped = (
            peers[metric](observed[is_counted], case[is_counted], sample_weight=weights[is_counted])
            for case in (before, *after)
        )
        clay = pi.summary(result, metric=metric, by=by).loc[(True, "clay") if by else "clay"]
        sign = -1 if result["greater_is_better"].sel(metric=metric) else 1
        assert clay["baseline"] == pytest.approx(baseline, rel=1e-5), metric
        lost = sign * (np.mean(swapped) - baseline)
        assert clay["importance"] == pytest.approx(lost, rel=1e-5), metric


def folds_across_sites(make_model, target, slopes=(0.6, 1.0, 1.3)):
    """Return the result of three unlike folds, each of which has points at most of the sites."""
    table = make_table(60).assign(site=np.arange(60) // 3)
    models = [make_model(slope, rows={"fold": fold}) for fold, slope in enumerate(slopes)]
    return pi.permutation_importance(models, table, target=target, weights="area", draws=2)


@pytest.mark.filterwarnings("ignore:The .* lie in only")
@pytest.mark.parametrize(
    ("make_model", "target", "metric", "by_fold"),
    [
        (partial(linear, transform="log"), "carbon", "r2_transform", False),
        (binary, "present", "auc", False),
        (linear, "ph", "ccc", True),
    ],
)
def test_a_cluster_leaves_every_fold_as_recipient_and_as_donor(make_model, target, metric, by_fold):
    result = folds_across_sites(make_model, target)
    options = {"metric": metric, "clusters": "site"}
    if by_fold:
        expected = naive.error_of_folds(result, "slope", metric, result["fold"].values == 1)
        assert margin(result, (1, "slope"), by="fold", **options) == pytest.approx(
            expected.margin()
        )
    else:
        expected = naive.error_of_folds(result, "slope", metric)
        assert margin(result, **options) == pytest.approx(expected.margin(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_q_values_are_those_of_benjamini_and_hochberg_by_hand():
    result = folds_across_sites(linear, "ph")
    table = pi.summary(result, metric="ccc", ci=0.95, clusters="site")
    p_values = {}
    for feature in ("clay", "slope"):
        error = naive.error_of_folds(result, feature, "ccc")
        p_values[feature] = stats.t.sf(table["importance"][feature] / error.size, error.freedom)
    surest, second = sorted(p_values, key=p_values.get)
    expected = {"noise": 1, second: p_values[second] * 3 / 2}
    expected[surest] = min(p_values[surest] * 3, expected[second])
    assert table["q_value"].to_dict() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.filterwarnings("ignore:The .* lie in only")
@pytest.mark.parametrize(
    ("make_model", "target", "metric"), [(linear, "ph", "rmse"), (binary, "present", "auc")]
)
def test_the_difference_in_skill_has_the_interval_of_a_naive_jackknife(make_model, target, metric):
    results = {
        "good": folds_across_sites(make_model, target),
        "poor": folds_across_sites(make_model, target, slopes=(0.3, 0.1, 0.2)),
    }
    good, poor = (naive.of_folds(result, "baseline_prediction") for result in results.values())
    observed, weights, sites = (results["good"][n].values for n in ("observed", "weight", "site"))

    def difference(kept):
        skill = partial(naive.PEERS[metric], observed[kept], sample_weight=weights[kept])
        return skill(poor[kept]) - skill(good[kept])

    half = naive.standard_error([difference(sites != site) for site in np.unique(sites)]).margin()
    table = pi.compare(results, ci=0.95, clusters="site")
    for column, offset in [("difference", 0), ("ci_low", -half), ("ci_high", half)]:
        expected = difference(slice(None)) + offset
        np.testing.assert_allclose(table[f"baseline_{column}_poor"], expected, rtol=1e-5)
