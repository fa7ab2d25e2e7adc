"""What the figures of Shapley values draw, read back from their axes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex

import patchimp as pi
from patchimp._report.files import save_figure
from patchimp._report.palette import feature_colours
from tests.report.conftest import binary, three_classes
from tests.report.test_attribution import shapley
from tests.report.test_figures import caption, legend, ticks

ODD = r"$\oops$ _cost"
PUSH = {"loess": 3.0, "sand": 0.0, "till": -1.0}


def make_points(size):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(size, 5)), columns=[ODD, "b1", "b2", "east", "north"])
    return table.assign(rock=rng.choice(list(PUSH), size))


def explained(table):
    def predict(rows, slope):
        push = rows["rock"].map(PUSH).to_numpy(float)
        return slope * np.nan_to_num(rows[ODD]) + push + 0.2 * (rows["b1"] + rows["b2"])

    inputs = pi.Inputs([ODD, "rock", "b1", "b2"], layout="table")
    models = [pi.Model(lambda rows, b=b: predict(rows, b), inputs) for b in (2, 4)]
    store = pi.from_table(table, x="east", y="north")
    return pi.importance(models, store, pi.Shapley(draws=2), groups={"bands": ["b1", "b2"]})


TABLE = make_points(90)
VALUES = pd.DataFrame(
    {
        ODD: 3 * TABLE[ODD],
        "rock": TABLE["rock"].map(PUSH),
        "bands": 0.2 * (TABLE["b1"] + TABLE["b2"]),
    }
).pipe(lambda own: own - own.mean())


@pytest.fixture(scope="module")
def shares():
    return explained(TABLE)


def dots(ax):
    return np.asarray(ax.collections[0].get_offsets())


def test_a_beeswarm_has_each_point_in_each_row(shares, tmp_path):
    ax = pi.plot(shares, labels={"rock": "Parent rock"})
    assert ticks(ax) == [ODD, "Parent rock", "bands"]
    x, y = dots(ax).T.reshape(2, 3, -1)
    np.testing.assert_allclose(np.sort(x), np.sort(VALUES.T), atol=1e-5)
    assert np.abs(y - np.arange(3)[:, None]).max() <= 0.4 + 1e-9
    red, green, blue, _ = ax.collections[0].get_facecolors().T.reshape(4, 3, -1)
    assert (np.diff(red[0][x[0].argsort()]) >= 0).all()
    assert np.ptp(red[0]) > 0.9
    assert (green[1:] > red[1:] + 0.3).all(), "rows without a scale are not grey"
    assert np.ptp(blue[1:]) == 0
    assert "Green: a group or classes" in caption(ax)
    save_figure(ax, tmp_path / "figure.svg")
    assert ODD in (tmp_path / "figure.svg").read_text()


def test_a_beeswarm_of_many_points_keeps_their_distribution():
    table = make_points(9000)
    ax = pi.plot(explained(table), top=1)
    values, shares = 3 * (table[ODD] - table[ODD].mean()), np.linspace(0, 1, 11)
    np.testing.assert_allclose(
        np.quantile(dots(ax)[:, 0], shares), values.quantile(shares), atol=0.01
    )
    assert "shows 4,000 points" in caption(ax)


def test_bars_show_the_table(shares):
    ax, table = pi.plot(shares, kind="bar"), pi.summary(shares)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], table["importance"])
    assert ax.get_xlabel() == "Mean absolute attribution to the prediction"
    assert "95% interval" in caption(pi.plot(shares, ci=0.95))


def test_each_class_has_a_panel():
    result = shapley(three_classes(), target="soil")
    panels = pi.plot(result).figure.axes[:3]
    assert [ax.get_title() for ax in panels] == ["bog", "loam", "sand"]
    expected = np.sort(result["attribution"].sel(label="sand", feature="clay").values[0])
    np.testing.assert_allclose(np.sort(dots(panels[2])[:120, 0]), expected)
    ax = pi.plot_dependence(result, "clay", target="sand")
    np.testing.assert_allclose(np.sort(dots(ax)[:, 1]), expected)
    assert ax.get_ylabel() == "Attribution to the probability of sand"
    assert pi.to_explanation(result).shape == (120, 3, 3)
    assert "summed over 3 classes" in pi.plot(result, ax=pyplot.subplots()[1]).get_xlabel()
    with pytest.raises(pi.PatchimpError, match="Pass `target` as one of 'bog'"):
        pi.plot_map(result, "clay")


def test_a_target_that_is_true_or_false_is_named_alone():
    def model(rows):
        return 1 / (1 + np.exp(-rows["clay"]))

    table = pd.DataFrame({"clay": np.linspace(-2, 2, 20), "peat": np.arange(20) >= 10})
    result = pi.importance(model, table, pi.Shapley(), target="peat")
    assert pi.plot(result).get_xlabel() == "Attribution to the probability of peat"


def test_dependence_on_numbers_and_on_classes(shares):
    ax = pi.plot_dependence(shares, ODD, colour="rock")
    x, y = dots(ax).T
    np.testing.assert_allclose(y, 3 * (x - TABLE[ODD].mean()), atol=1e-5)
    rocks = TABLE["rock"].to_numpy()[np.abs(x[:, None] - TABLE[ODD].to_numpy()).argmin(axis=1)]
    key = dict(zip(legend(ax), ax.get_legend().legend_handles, strict=True))
    np.testing.assert_allclose(
        ax.collections[0].get_facecolors(), [key[r].get_facecolor() for r in rocks]
    )
    ax.figure.canvas.draw()

    ax = pi.plot_dependence(shares, "rock", colour=ODD)
    x, y = dots(ax).T
    named = np.array([label.get_text() for label in ax.get_xticklabels()])[x.round().astype(int)]
    np.testing.assert_allclose(
        y, pd.Series(named).map(PUSH) - TABLE["rock"].map(PUSH).mean(), atol=1e-5
    )
    ax.figure.canvas.draw()


def test_points_with_no_value_are_still_shown():
    ax = pi.plot_dependence(
        explained(TABLE.assign(**{ODD: TABLE[ODD].where(TABLE.index > 6)})), ODD
    )
    assert (len(dots(ax)), len(ax.lines[0].get_ydata())) == (83, 7)
    assert "the 7 points with no value" in caption(ax)


def test_maps_of_points(shares):
    def rows(ax):
        return np.abs(dots(ax)[:, :1] - TABLE["east"].to_numpy()).argmin(axis=1)

    ax = pi.plot_map(shares, ODD)
    np.testing.assert_allclose(ax.collections[0].get_array(), VALUES[ODD][rows(ax)], atol=1e-5)
    ax = pi.plot_map(shares)
    colours = dict(zip(shares["feature"].values, feature_colours(3), strict=True))
    largest = VALUES.abs().idxmax(axis=1)
    found = [to_hex(own).upper() for own in ax.collections[0].get_facecolors()]
    assert found == largest[rows(ax)].map(colours).tolist()
    assert legend(ax)[0] == f"{ODD} ({(largest == ODD).mean():.0%})"
    ax.figure.canvas.draw()


def test_an_explanation_adds_up_to_the_mean_of_the_models(shares):
    explanation = pi.to_explanation(shares)
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, shares["baseline_prediction"].mean("model"), atol=1e-5)
    np.testing.assert_allclose(explanation[:, ODD].data, TABLE[ODD], atol=1e-6)
    assert explanation[:, "rock"].display_data.tolist() == TABLE["rock"].tolist()


def test_what_cannot_be_drawn_is_refused(shares, result):
    for call, words in [
        (lambda: pi.plot_dependence(shares, "bands"), "no single value"),
        (lambda: pi.plot_dependence(shares, "rok"), "Did you mean 'rock'"),
        (lambda: pi.plot_dependence(shares, "rock", colour="z"), "Unknown feature or column"),
        (lambda: pi.plot_dependence(result, "clay"), "needs Shapley values"),
        (lambda: pi.plot(result, kind="beeswarm"), "needs a result of Shapley"),
        (lambda: pi.plot(shares, kind="beeswarm", ci=0.9), "no interval"),
        (lambda: pi.plot(shares, kind="bars"), "Did you mean 'bar'"),
        (lambda: pi.plot_map(result), "Name the `feature`"),
    ]:
        with pytest.raises(pi.PatchimpError, match=words):
            call()


@pytest.mark.parametrize("order", [1, -1])
def test_sage_and_the_skill_lost_do_not_share_a_figure(store, order):
    methods = [pi.Permutation(), pi.Shapley(draws=2)][::order]
    results = {str(own): pi.importance(binary(), store, own, target="present") for own in methods}
    with pytest.raises(pi.PatchimpError, match="Plot each on its own"):
        pi.plot(results, metric="brier")
