"""Partial dependence, against scikit-learn and a plain loop."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from scipy.special import softmax
from scipy.stats import t
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.inspection import partial_dependence
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import patchimp as pi
from patchimp._cli import main
from patchimp._methods.effects import partial
from tests.methods.test_effects import correlated, curve, network
from tests.reference import driver, field

PARTIAL = pi.Effects(kind="partial", bins=6)


def by_sklearn(model, table, name, edges, **options):
    options |= {"custom_values": {name: edges}, "method": "brute"}
    return partial_dependence(model, table, [name], **options)["average"].T.squeeze()


@pytest.mark.parametrize("accelerate", [False, "always"])
def test_a_forest_on_numbers_and_classes_equals_sklearn(accelerate):
    soil = np.resize(["sand", "clay", "loam", "sand"], 150)
    table = correlated(150).assign(c=lambda rows: rows["c"].round(), soil=soil)
    encoder = make_column_transformer((OneHotEncoder(), ["soil"]), remainder="passthrough")
    model = make_pipeline(encoder, RandomForestRegressor(5, random_state=0))
    model.fit(table, table["a"] * table["b"] + table["c"] + (soil == "clay"))
    weights = np.random.default_rng(0).random(150)
    result = pi.importance(model, table, PARTIAL, weights=weights, accelerate=accelerate)
    assert result["route"].item() == ("forest" if accelerate else "direct")
    for name in table:
        edges, effect = curve(result, name)
        values = edges if name != "soil" else ["clay", "loam", "sand"]
        expected = by_sklearn(model, table, name, values, sample_weight=weights)
        assert len(edges) > 2
        np.testing.assert_allclose(effect, expected, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_equal_sklearn_s_where_an_array_has_gaps(classes):
    table = correlated(150).to_numpy(copy=True)
    labels = np.digitize(table[:, 0] + table[:, 1], [0, 1][: classes - 1])
    table[::7, 0] = np.nan
    model = HistGradientBoostingClassifier(max_iter=5).fit(table, labels)
    edges, effect = curve(pi.importance(model, table, PARTIAL), "x0")
    np.testing.assert_allclose(effect, by_sklearn(model, table, 0, edges), atol=1e-7)


@pytest.mark.parametrize("accelerate", [False, "always"])
def test_patches_are_shifted_whole_and_back_transformed_before_the_mean(accelerate, monkeypatch):
    monkeypatch.setattr(partial, "TASK_BYTES", 100_000)  # a few edges at a time
    store = field(60, channels=list("abcdefgh")).drop_vars("soc").drop_attrs(deep=False)
    net, predict = network(store)
    model = pi.Model(net, transform="log")
    result = pi.importance(model, store, PARTIAL, accelerate=accelerate)
    edges, effect = curve(result, "b")
    for edge, mean in zip(edges, effect, strict=True):
        moved = store["patches"].values.copy()
        moved[:, 1] += edge - moved[:, 1, 2:3, 2:3]
        np.testing.assert_allclose(mean, np.exp(predict(moved)).mean(axis=0), rtol=1e-5)


def test_logits_become_probabilities_and_scores_stay():
    table = correlated(50)
    logits = pi.Model(lambda rows: rows.to_numpy(), transform="logits")
    edges, effect = curve(pi.importance(logits, table, PARTIAL), "a")
    expected = [softmax(table.assign(a=edge).to_numpy(), axis=1).mean(axis=0) for edge in edges]
    np.testing.assert_allclose(effect, expected)
    scores = pi.Model(lambda rows: 9 * rows["a"], transform="scores")
    np.testing.assert_allclose(curve(pi.importance(scores, table, PARTIAL), "a")[1], 9 * edges)


def test_the_error_the_table_and_its_interval_meet_their_closed_forms():
    table = correlated(200).assign(a=np.resize([0.0, 1, 2, 5], 200), b=lambda rows: rows["b"] + 2)
    result = pi.importance(lambda rows: rows["a"] * rows["b"], table, PARTIAL)
    edges, errors = curve(result, "a", "effect_se")
    np.testing.assert_allclose(errors, edges * table["b"].sem())

    def spread(rows):
        return rows["a"].std(ddof=0) * rows["b"].mean()

    ranking = pi.summary(result, ci=0.95)
    assert ranking.loc["a", "importance"] == pytest.approx(spread(table))
    assert ranking.loc["c", "importance"] == pytest.approx(0, abs=1e-12)
    without = [spread(table.drop(row)) for row in table.index]
    margin = t.ppf(0.975, 199) * np.sqrt(199 * np.var(without))
    assert ranking.loc["a", "ci_high"] - spread(table) == pytest.approx(margin, rel=0.05)
    is_high = table["b"] > 2
    of_parts = pi.summary(result, by=is_high)["importance"]
    assert of_parts[True, "a"] == pytest.approx(spread(table[is_high]))
    one_feature = pi.summary(result.sel(feature="a").isel(model=0))
    assert one_feature["importance"].item() == pytest.approx(spread(table))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["accumulated", "partial"])
@pytest.mark.parametrize("way", ["memory", "lazy", "out"])
def test_the_pooled_curve_spans_all_folds_each_by_its_own_model(kind, way, tmp_path):
    table = correlated(120).assign(soil=pd.Categorical(np.resize(["sand", "clay", "loam"], 120)))
    table["fold"] = np.digitize(table["a"], [-0.8, 0.2])
    table.loc[::11, "b"] = np.nan

    def formula(rows, fold):
        return (1 + fold) * rows["a"] * rows["c"] + (rows["soil"] == "clay") * rows["b"].fillna(1)

    inputs = pi.Inputs(["a", "b", "c", "soil", "fold"], layout="table")
    folds = [
        pi.Model(lambda rows, fold=fold: formula(rows, fold), inputs, rows={"fold": fold})
        for fold in range(3)
    ]
    as_one = pi.Model(lambda rows: formula(rows, rows["fold"]), inputs)
    method, features = pi.Effects(kind=kind, bins=5), ["a", "b", "soil"]
    options = {"out": {"out": tmp_path / "out"}, "lazy": {"compute": False}}.get(way, {})
    result = pi.importance(folds, table, method, features=features, **options).compute()
    whole = pi.importance(as_one, table, method, features=features)
    for fold in range(3):
        np.testing.assert_allclose(result["pooled_effect"][fold], whole["effect"][0], atol=1e-9)
    columns = ["importance", "ci_low", "ci_high", "q_value"]
    pd.testing.assert_frame_equal(*(pi.summary(one, ci=0.9)[columns] for one in (result, whole)))


def test_the_figure_shows_the_mean_prediction_and_needs_no_zero():
    store = field(80)
    result = pi.importance(lambda patches: 100 + driver(patches), store, PARTIAL)
    ax = pi.plot(result.sel(feature=["a"]))
    edges, effect = curve(result, "a")
    assert any(np.array_equal(line.get_xydata(), np.c_[edges, effect]) for line in ax.lines)
    assert ax.get_ylim()[0] > 80
    assert ax.figure.get_supylabel() == "Mean predicted soc"


def test_it_is_saved_shown_and_estimated(tmp_path):
    store = field(80)
    saved = pi.importance(driver, store, PARTIAL, out=tmp_path / "out")
    xr.testing.assert_allclose(saved, pi.importance(driver, store, PARTIAL))
    shown = CliRunner().invoke(main, ["show", str(tmp_path / "out")])
    assert "Partial dependence, 6 bins" in shown.output
    assert pi.estimate(driver, store, PARTIAL).predictions == 80 * (1 + 3 * 7)
    with pytest.raises(pi.PatchimpError, match="Unknown kind 'pdp'"):
        pi.Effects(kind="pdp")
