import numpy as np
import pandas as pd
import pytest

import patchimp as pi


def sample(points=240, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.uniform(-1, 1, (points, 4)), columns=["a", "b", "east", "north"])
    return table.assign(soil=random.choice(["clay", "sand"], points), side=table["b"] > 0)


def predict(table):
    return table["a"] * (1 + table["b"]) + 0.5 * (table["soil"] == "sand")


def run(table, models=predict, **options):
    store = pi.from_table(table, x="east", y="north")
    return pi.importance(models, store, pi.Effects(bins=8), features=["a", "b", "soil"], **options)


@pytest.fixture(scope="module")
def result():
    return run(sample())


def test_the_ranking_is_the_spread_of_each_curve_over_the_points(result):
    table, ranked = sample(), pi.summary(result)
    assert list(ranked.index) == ["a", "soil", "b"]
    own = result.sel(feature="a").isel(model=0)
    at_points = np.interp(table["a"], own["edge_value"], own["effect"])
    assert ranked.loc["a", "importance"] == pytest.approx(at_points.std())
    assert ranked.loc["soil", "importance"] == pytest.approx(
        (table["soil"] == "sand").std(ddof=0) / 2
    )
    pd.testing.assert_frame_equal(pi.summary(own), ranked.loc[["a"]])


def test_parts_come_from_their_own_points(result):
    table = sample()
    side, grouped = table["side"].to_numpy(), pi.summary(result, by="side", ci=0.95)
    for label, slope in ((False, 0.5), (True, 1.5)):
        expected = slope * table["a"][side == label].std()
        assert grouped.loc[(label, "a"), "importance"] == pytest.approx(expected, rel=0.1)
    for part in (result.isel(point=side), result.where(result["side"])):
        found = pi.summary(part, ci=0.95)
        pd.testing.assert_frame_equal(found, grouped.loc[True][found.columns])


def test_folds_and_ensembles_are_pooled(result):
    folds = [pi.Model(predict, rows=np.arange(240) % 3 == n) for n in range(3)]
    pooled = pi.summary(run(sample(), folds), combine="pooled", ci=0.9).drop(columns="sd_models")
    pd.testing.assert_frame_equal(pooled, pi.summary(result, ci=0.9)[pooled.columns])
    opposed = run(sample(), [predict, lambda table: table["b"] - predict(table)])
    assert pi.summary(opposed)["importance"]["a"] > 0.5
    assert pi.summary(opposed, combine="pooled")["importance"]["a"] < 1e-12


def test_compare_gives_the_difference_and_its_interval(result):
    twice = run(sample(), lambda table: 2 * predict(table))
    table = pi.compare({"once": result, "twice": twice}, ci=0.95)
    own = pi.summary(result, ci=0.95)
    np.testing.assert_allclose(table["difference_twice"], own["importance"])
    np.testing.assert_allclose(table["ci_high_twice"], own["ci_high"])
    shuffled = pi.importance(predict, sample(), target=predict(sample()), features=["a", "soil"])
    assert pi.compare({"effect": result, "loss": shuffled})["rank_agreement_loss"].iloc[0] > 0.99


def test_the_interval_is_near_that_of_a_jackknife_by_hand(result):
    plots = np.arange(240) % 24
    without = [pi.summary(result.isel(point=plots != n))["importance"] for n in range(24)]
    error = pd.concat(without, axis=1).std(axis=1, ddof=0) * np.sqrt(23)
    table = pi.summary(result, ci=0.68, clusters=plots).loc[["a", "soil"]]
    np.testing.assert_allclose(
        table["ci_high"] - table["importance"], error[table.index], rtol=0.15
    )


def classes(table):
    return np.column_stack([table["a"], -table["a"], table["b"]])


def test_classes_add_their_variances_and_targets_stay_apart():
    result = run(sample(), pi.Model(classes, transform="logits", classes=["x", "y", "z"]))
    spread = sample()["a"].std(ddof=0)
    assert pi.summary(result)["importance"]["a"] == pytest.approx(spread * 2**0.5)
    assert pi.summary(result, target="y")["importance"]["a"] == pytest.approx(spread)
    table = pi.summary(run(sample(), classes))
    assert table.loc[("output 1", "a"), "importance"] == pytest.approx(spread)
    assert table.loc[("output 2", "a"), "importance"] == 0
