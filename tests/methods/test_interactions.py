"""Interactions, against closed forms and a loop, and their tables and figures."""

from itertools import combinations

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from matplotlib import pyplot
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import patchimp as pi
from patchimp._cli import main
from tests.engine.support import saved_answers
from tests.reference import field, naive_loop

STORE = field(90, channels=list("abcdef"), window=3)
PATCHES = STORE["patches"].values
CENTRES = PATCHES[:, :, 1, 1]
QUICK = pi.Interactions(top=4, draws=2)


def normal_table(rows, columns="abcd", seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, len(columns)))
    return pd.DataFrame(values, columns=list(columns))


def of_table(rows):
    return 0.5 * rows["a"] * rows["b"] + np.exp(rows["c"]) + rows["d"] ** 2


def of_patches(x):
    return x[:, 1, 1, 1] * x[:, 5].mean(axis=(1, 2)) + np.tanh(x[:, 2, 0, 0] + x[:, 4, 1, 1])


def network():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(6, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
    net = torch.nn.Sequential(*layers).requires_grad_(False)
    return net, lambda x: net(torch.tensor(x)).numpy()[:, 0]


def forest():
    pytest.importorskip("numba")
    trees = RandomForestRegressor(5, random_state=0).fit(CENTRES, of_patches(PATCHES))
    return trees, lambda x: trees.predict(x[:, :, 1, 1])


def logistic():
    fitted = LogisticRegression().fit(CENTRES, CENTRES.sum(axis=1) > CENTRES.sum(axis=1).mean())
    return fitted, lambda x: fitted.predict_proba(x[:, :, 1, 1])[:, 1]


def looped_departures(predict, donors, first, second):
    """Return the (draw, point) departures of two lists of channels."""

    def of_store(store):
        return predict(store["patches"].values)

    both, one, other = naive_loop(of_store, STORE, [first + second, first, second], donors)
    return predict(PATCHES) - one - other + both


def size_of(departures, weights=None):
    return np.sqrt(np.average(np.square(departures).mean(axis=0), weights=weights) / 4)


def test_a_product_meets_its_closed_form_and_additive_pairs_are_0():
    result = pi.importance(of_table, normal_table(8000), pi.Interactions())
    matrix = result["interaction"].sel(model="model").to_pandas()
    assert matrix.loc["a", "b"] == matrix.loc["b", "a"] == pytest.approx(0.5, rel=0.03)
    assert np.isnan(np.diag(matrix)).all()
    assert (matrix.values == 0).sum() == 10
    totals = result["total_interaction"].sel(model="model")
    np.testing.assert_allclose(totals, [0.5, 0.5, 0, 0], rtol=0.12)


def test_a_product_of_patches_meets_its_closed_form():
    patches = np.random.default_rng(0).normal(size=(6000, 3, 3, 3)).astype(np.float32)

    def model(x):  # the mean of nine cells has a third of their standard deviation
        return 100 + 3 * x[:, 0, 1, 1] * x[:, 1].mean(axis=(1, 2)) + np.sin(x[:, 2]).sum((1, 2))

    table = pi.summary(pi.importance(model, patches, pi.Interactions()))
    np.testing.assert_allclose(table["importance"], [1, 0, 0], rtol=0.03)
    assert table.iloc[0][["first", "second"]].tolist() == ["channel_0", "channel_1"]


def test_a_linear_model_has_none_and_can_be_drawn():
    fitted = LinearRegression().fit(CENTRES, STORE["soc"])
    for accelerate in (False, "always"):
        result = pi.importance(fitted, STORE, QUICK, accelerate=accelerate)
        assert result["interaction"].max() == result["total_interaction"].max() == 0
    assert pi.summary(result, ci=0.95)["ci_high"].max() == 0
    pyplot.close(pi.plot(result).figure)


ROUTES = {
    "direct": lambda: (of_patches, of_patches),
    "first_layer": network,
    "forest": forest,
    "linear": logistic,
}


@pytest.mark.parametrize("route", ROUTES)
def test_both_passes_equal_a_loop(route):
    model, predict = ROUTES[route]()
    target = np.arange(90) % 2 == 0 if route == "linear" else None
    weights = np.arange(90) % 3
    groups = {"ab": ["a", "b"]}
    options = {"groups": groups, "weights": weights, "target": target, "accelerate": "always"}
    result = pi.importance(model, STORE, QUICK, **options).isel(model=0)
    assert result["route"].item() == route
    donors = result["donor"].values

    totals = {}
    for feature in result["screened"].values:
        rest = [channel for channel in "abcdef" if channel not in feature]
        totals[feature] = size_of(looped_departures(predict, donors, list(feature), rest), weights)
    np.testing.assert_allclose(result["total_interaction"], list(totals.values()), atol=1e-5)
    assert set(totals) - set(result["feature"].values) == {min(totals, key=totals.get)}

    for first, second in combinations(result["feature"].values, 2):
        departures = looped_departures(predict, donors, list(first), list(second))
        for pair in (
            result.sel(feature=a, partner=b) for a, b in [(first, second), (second, first)]
        ):
            np.testing.assert_allclose(pair["departure"], departures, atol=2e-5)
            assert pair["interaction"] == pytest.approx(size_of(departures, weights), abs=1e-5)


def test_planted_pairs_are_found_among_170_layers():
    planted = {(3, 150): 0.6, (40, 41): 0.3, (41, 169): 0.1}

    def model(x):
        products = sum(size * x[:, a] * x[:, b] for (a, b), size in planted.items())
        return products + 5 * x[:, ::2].sum(axis=1) + np.abs(x).sum(axis=1)

    table = np.random.default_rng(0).normal(size=(1500, 170))
    ranking = pi.summary(pi.importance(model, table, pi.Interactions(draws=2)))["importance"]
    assert len(ranking) == 190
    expected = {"x150 × x3": 0.6, "x40 × x41": 0.3, "x169 × x41": 0.1}
    assert ranking[ranking > 0].to_dict() == pytest.approx(expected, rel=0.12)


def test_folds_count_each_point_once_and_share_their_donors():
    table = normal_table(1200)
    fold = np.digitize(table["a"], [-2.6, 1])  # the first is too small for the first pass's sample
    models = [pi.Model(of_table, train=fold != number) for number in range(3)]
    by_folds, whole = (pi.importance(m, table, QUICK) for m in (models, of_table))
    expected = whole["interaction"].sel(feature="a", partner="b").item()
    assert pi.summary(by_folds)["importance"].iloc[0] == pytest.approx(expected)

    departures = whole["departure"].sel(model="model", feature="a", partner="b").values
    by_fold = pi.summary(by_folds, by=fold)["importance"].xs("a × b", level="feature")
    np.testing.assert_allclose(by_fold, [size_of(departures[:, fold == n]) for n in range(3)])
    np.testing.assert_allclose(by_folds["interaction"].sel(feature="a", partner="b"), by_fold)
    masked = pi.summary(by_folds.where(by_folds["a"] >= 1))
    assert masked["importance"].iloc[0] == pytest.approx(by_fold[2])


def test_models_are_averaged_or_pooled():
    models = [of_table, lambda rows: of_table(rows) - rows["a"] * rows["b"]]
    result = pi.importance(models, normal_table(200), QUICK)
    alone = result["interaction"].sel(model="model_0", feature="a", partner="b").item()
    assert pi.summary(result).loc["a × b", "importance"] == pytest.approx(alone)
    assert pi.summary(result, combine="pooled")["importance"].max() < 1e-12


def test_each_target_keeps_its_leading_pair_whatever_its_units():
    table = normal_table(300, "abcdef")

    def model(rows):
        large = 1000 * rows["a"] * rows["b"] + 50 * rows["c"] * rows["d"]
        return np.column_stack([large, rows["e"] * rows["f"]])

    target = pd.DataFrame(model(table), columns=["large", "small"])
    result = pi.importance(model, table, QUICK, target=target)
    assert list(result["feature"].values) == list("abef")
    assert pi.summary(result).groupby("target")["importance"].idxmax().tolist() == [
        ("large", "a × b"),
        ("small", "e × f"),
    ]


def test_classes_are_summed_or_chosen():
    table = normal_table(200)
    classes = np.array(["clay", "peat", "sand"])[np.digitize(table["a"] + table["b"], [-1, 1])]
    result = pi.importance(LogisticRegression().fit(table, classes), table, QUICK, target=classes)
    pair = result["interaction"].sel(model="model", feature="a", partner="b")
    assert pi.summary(result).loc["a × b", "importance"] == pytest.approx(np.linalg.norm(pair))
    of_peat = pi.summary(result, target="peat").loc["a × b", "importance"]
    assert of_peat == pytest.approx(pair.sel(label="peat").item())


def test_a_narrowed_result_reports_its_own_pairs():
    result = pi.importance(of_table, normal_table(100), QUICK)
    whole = pi.summary(result)["importance"]
    of_b = pi.summary(result.sel(feature="b", model="model"))["importance"]
    pd.testing.assert_series_equal(of_b, whole[["a × b", "b × c", "b × d"]])
    with pytest.raises(pi.PatchimpError, match="no pair"):
        pi.summary(result.sel(feature="a", partner="a"))
    with pytest.raises(pi.PatchimpError, match="donors' clusters"):
        pi.summary(result.isel(point=slice(50)), ci=0.95)


def test_the_interval_is_a_jackknife_of_recipients_and_donors():
    from scipy.stats import t

    table, plot = normal_table(120), np.arange(120) // 4
    models = {"once": of_table, "thrice": lambda rows: 3 * of_table(rows)}
    results = {name: pi.importance(model, table, QUICK) for name, model in models.items()}
    departures = results["once"]["departure"].sel(feature="a", partner="b").values[0]
    donors = results["once"]["donor"].values[0]
    without = [size_of(departures[(plot != n) & (plot[donors] != n)][None]) for n in range(30)]
    error = np.sqrt(29 * np.var(without))
    row = pi.summary(results["once"], ci=0.95, clusters=plot).loc["a × b"]
    margin = row["ci_high"] - row["importance"]
    assert t.ppf(0.975, 29) * error <= margin * (1 + 1e-9) < t.ppf(0.975, 4) * error

    both = pi.compare(results, ci=0.95, clusters=plot).loc["a × b"]
    assert both["difference_thrice"] == pytest.approx(2 * row["importance"])
    assert both["ci_high_thrice"] == pytest.approx(2 * row["ci_high"])


def test_it_is_drawn_as_a_matrix_or_as_bars():
    result = pi.importance(of_table, normal_table(100, "dcba"), QUICK)
    strongest = float(result["interaction"].max())
    ax = pi.plot(result, top=3, labels={"a": "$ Rain $"})
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["$ Rain $", "b"]
    np.testing.assert_allclose(
        ax.collections[0].get_array().filled(-1), [[strongest, -1], [0, 0]], atol=1e-12
    )
    assert any("pairs of 3 of 4 features" in text.get_text() for text in ax.texts)

    ax = pi.plot({"first": result, "second": result}, labels={"a": "Rain"}, ci=0.95, top=2)
    assert any("2 of 6 pairs" in text.get_text().replace("\n", " ") for text in ax.texts)
    assert ax.get_yticklabels()[0].get_text() == "Rain × b"
    assert ax.get_xlabel() == "Interaction in the prediction"
    assert ax.patches[0].get_width() == pytest.approx(strongest)
    with pytest.raises(pi.PatchimpError, match="kind='bar'"):
        pi.plot(result, kind="matrix", ci=0.95)
    pyplot.close("all")


def test_long_names_are_shown_whole():
    result = pi.importance(of_table, normal_table(100, "dcba"), QUICK)
    first = "First principal component of the enhanced vegetation index"
    second = first.replace("First", "Second")
    labels = {"a": first, "b": second}
    pair = pi.plot(result, labels=labels, kind="bar").get_yticklabels()[0].get_text()
    assert " ".join(pair.split()) == f"{first} × {second}"
    columns = pi.plot(result, labels=labels).get_xticklabels()
    assert [tick.get_text().replace("\n", " ") for tick in columns[:2]] == [first, second]
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "a"}, "needs two features"),
        ({"groups": {"ab": ["a", "b"], "bc": ["b", "c"]}}, "overlap in 'b'"),
    ],
)
def test_features_that_cannot_be_paired_are_refused(options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(of_table, normal_table(20), QUICK, **options)
    with pytest.raises(pi.PatchimpError, match="top must be"):
        pi.Interactions(top=1)


def test_the_estimate_counts_both_passes():
    estimate = pi.estimate(of_patches, STORE, QUICK)
    assert estimate.features == 6
    assert estimate.predictions == 90 * (1 + 2 * (2 * 6 + 1)) + 90 * (1 + 2 * (4 + 6))


def test_it_runs_on_a_cluster_and_lazily(cluster, tmp_path):
    expected = pi.importance(of_patches, STORE, QUICK)
    with dask.config.set(scheduler=cluster), cluster.as_current():
        in_folder = pi.importance(of_patches, STORE.chunk(point=40), QUICK, out=tmp_path / "out")
    xr.testing.assert_allclose(in_folder, expected)
    for result in (
        pi.open_result(tmp_path / "out"),
        pi.importance(of_patches, STORE, QUICK, compute=False),
    ):
        pd.testing.assert_frame_equal(pi.summary(result), pi.summary(expected))


def test_it_resumes(tmp_path):
    out, stop_at = tmp_path / "out", 8

    def stopping(x):
        if len(saved_answers(out)) == stop_at:
            raise KeyboardInterrupt
        return of_patches(x)

    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(stopping, STORE, QUICK, out=out)
    stop_at = None
    resumed = pi.importance(stopping, STORE, QUICK, out=out)
    xr.testing.assert_allclose(resumed, pi.importance(of_patches, STORE, QUICK))


def test_a_job_file_can_ask_for_it(tmp_path):
    pi.save_store(STORE, tmp_path / "store.zarr")
    (tmp_path / "model.py").write_text("def build():\n    return lambda x: x[:, 1:3, 1, 1].prod(1)")
    (tmp_path / "job.toml").write_text(
        'data = "store.zarr"\nout = "out.zarr"\n[interactions]\ntop = 2\n'
        '[models.model]\nload = "model.py:build"\n'
    )
    ran = CliRunner().invoke(main, ["run", str(tmp_path / "job.toml")], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    shown = CliRunner().invoke(main, ["show", str(tmp_path / "out.zarr")], catch_exceptions=False)
    assert "b × c" in shown.output
