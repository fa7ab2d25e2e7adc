from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot

import patchimp as pi
from patchimp._cli import main
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.kinds.effects.intervals import CurveDesign
from patchimp._report.kinds.effects.table import each_feature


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


@pytest.mark.slow
@pytest.mark.parametrize("plots", [300, 30])
def test_bands_cover_the_true_curve(plots):
    """The figures that docs/simulations.md quotes. The slope's noise is shared within a plot."""
    random, samples, size = np.random.default_rng(0), 100, 300
    plot = np.arange(samples * size) // (size // plots)
    table = pd.DataFrame(random.uniform(0, 1000, (plot.max() + 1, 2))[plot], columns=["e", "n"])
    table += random.normal(size=table.shape)
    table = table.assign(
        a=random.normal(size=len(plot)), b=random.normal(size=plot.max() + 1)[plot]
    )
    models = [lambda t: t["a"] * (1 + t["b"]), lambda t: t["a"]]
    whole = pi.importance(models, pi.from_table(table, x="e", y="n"), pi.Effects(), features="a")
    covered = []
    for start in range(0, len(table), size):
        part = whole.isel(point=slice(start, start + size))
        [own] = each_feature(part)
        noisy, truth = map(own.curve, ScoredPoints(part).single_models().values())
        margins, _ = CurveDesign.pooled(part, "auto").band(noisy, 0.95)
        covered.append(np.abs(noisy.effect - truth.effect) <= margins)
    print(f"{plots} plots: {np.mean(covered):.1%}")
    assert 0.92 < np.mean(covered) < 0.995


def test_the_figure_has_each_curve_with_its_band_and_rug(result):
    panels = pi.plot(result, labels={"a": "Slope ($)"}).figure.axes
    assert [ax.get_xlabel() for ax in panels] == ["Slope ($)", "soil", "b"]
    own = result.sel(feature="a").isel(model=0)
    np.testing.assert_allclose(panels[0].lines[0].get_data(), (own["edge_value"], own["effect"]))
    band, rug = panels[0].collections
    heights = band.get_paths()[0].vertices
    assert np.ptp(heights[heights[:, 0] == heights[:, 0].min(), 1]) > 3.9 * own["effect_se"][0]
    assert len(rug.get_segments()) == 240
    assert [tick.get_text() for tick in panels[1].get_xticklabels()] == ["clay", "sand"]


def test_figures_of_groups_targets_and_several_results(result):
    def legend(ax):
        ax.figure.canvas.draw()
        return [text.get_text() for text in ax.figure.legends[0].get_texts()]

    assert len(legend(pi.plot(result, by="side", clusters="locations"))) == 2
    assert legend(pi.plot({"_one": result, "two": result.sel(feature="a")})) == ["_one", "two"]
    assert "SDs" in pi.plot(run(sample(), classes)).figure.get_supylabel()
    assert pi.plot(result, kind="bar", ci=0.9).get_xlabel().startswith("SD of the effect")
    ax = pyplot.figure().add_subplot()
    with pytest.raises(pi.PatchimpError, match="one feature's curve"):
        pi.plot(result, ax=ax)
    assert pi.plot(result, top=1, ax=ax) is ax
    with pytest.raises(pi.PatchimpError, match="draws its 'curves'"):
        pi.plot_map(result, "a")
    pyplot.close("all")


def test_a_result_may_have_none_of_the_features_that_are_shown(result):
    figure = pi.plot({"one": result.sel(feature="a"), "two": result.sel(feature="b")}, top=1).figure
    assert [ax.get_xlabel() for ax in figure.axes] == ["a"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["one"]


@pytest.mark.slow
def test_a_job_is_run_and_shown(tmp_path):
    sample().to_csv(tmp_path / "points.csv", index=False)
    (tmp_path / "slope.py").write_text("def build():\n    return lambda table: table['a']\n")
    (tmp_path / "job.toml").write_text(
        'data = "points.csv"\nout = "out.zarr"\n[effects]\nbins = 4\n'
        '[models.line]\nload = "slope.py:build"\n'
    )
    shown = CliRunner().invoke(main, ["run", str(tmp_path / "job.toml")]).output
    assert "Accumulated local effects, 4 bins" in shown
    figure = tmp_path / "effects.png"
    CliRunner().invoke(main, ["show", str(tmp_path / "out.zarr"), "--ci=0.9", f"--plot={figure}"])
    assert figure.exists()


def test_the_hidden_end_of_a_long_tail_does_not_set_the_scale():
    table = sample()
    table.loc[0, "a"] = 1000
    result = pi.importance(lambda t: t["a"] + t["b"], table[["a", "b"]], pi.Effects())
    ax = pi.plot(result)
    x, y = ax.lines[0].get_data()
    shown = np.interp([x[0], ax.get_xlim()[1]], x, y)
    low, high = ax.get_ylim()
    assert ax.get_xlim()[1] < 3
    assert low < shown[0] < shown[1] < high < 10
    pyplot.close(ax.figure)


def test_one_wide_band_does_not_flatten_the_other_panels():
    table = sample()[["a", "b"]].assign(sign=np.resize([1.0, -1.0], 240))
    table["sign"] -= table["sign"].groupby(pd.qcut(table["b"], 4), observed=True).transform("mean")
    result = pi.importance(
        lambda t: t["a"] + 300 * t["b"] * t["sign"], table, pi.Effects(bins=4), features=["a", "b"]
    )
    figure = pi.plot(result).figure
    lines = [ax.lines[0].get_ydata() for ax in figure.axes]
    bands = [ax.collections[0].get_paths()[0].vertices[:, 1] for ax in figure.axes]
    shown = np.ptp(figure.axes[0].get_ylim())
    assert np.ptp(np.concatenate(lines)) > 0.45 * shown
    assert np.ptp(np.concatenate(bands)) > 1.5 * shown
    assert "cut off" in figure.get_supxlabel().replace("\n", " ")


def test_every_one_of_many_classes_is_named():
    soils = [f"soil type {number:02}" for number in range(40)]
    table = sample()[["a"]].assign(soil=pd.Categorical(np.resize(soils, 240)))
    result = pi.importance(lambda t: t["a"] + t["soil"].cat.codes / 9, table, pi.Effects())
    figure = pi.plot(result).figure
    figure.draw_without_rendering()
    [ax] = [ax for ax in figure.axes if ax.get_xlabel() == "soil"]
    assert sorted(tick.get_text() for tick in ax.get_xticklabels()) == soils
    boxes = [tick.get_window_extent() for tick in ax.get_xticklabels()]
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_the_users_axes_that_share_a_scale_show_every_curve(result):
    strong, weak = pyplot.figure().subplots(1, 2, sharey=True)
    for feature, ax in (("a", strong), ("b", weak)):
        pi.plot(result.sel(feature=feature), ax=ax)
    low, high = weak.get_ylim()
    assert low < strong.lines[0].get_ydata().min() < strong.lines[0].get_ydata().max() < high
