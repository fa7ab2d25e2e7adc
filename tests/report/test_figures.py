import itertools

import numpy as np
import pandas as pd
import pyproj
import pytest
from matplotlib import pyplot
from matplotlib.container import BarContainer, ErrorbarContainer
from scipy.special import expit

import patchimp as pi
from patchimp._report.files import save_figure
from tests.report.conftest import FEATURES, binary, linear, make_table, near_and_far


def ticks(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def caption(ax):
    return ax.texts[-1].get_text().replace("\n", " ")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def drawn(ax, kind):
    return [container for container in ax.containers if isinstance(container, kind)]


def whiskers(container, axis=0):
    return np.array(container[2][0].get_segments())[..., axis]


def test_the_default_is_bars_and_one_interval(result):
    ax, table = pi.plot(result, metric="rmse"), pi.summary(result, metric="rmse", ci=0.95)
    [interval] = drawn(ax, ErrorbarContainer)
    assert ticks(ax) == list(table.index)
    assert ax.yaxis_inverted()
    assert ax.get_legend() is None
    assert ax.get_xlabel() == "Rise in root mean squared error"
    assert any(list(line.get_xdata()) == [0, 0] for line in ax.lines)
    assert f"Baseline root mean squared error: {table['baseline'].iloc[0]:.3f}" in caption(ax)
    assert "95% interval" in caption(ax)
    np.testing.assert_allclose(drawn(ax, BarContainer)[0].datavalues, table["importance"])
    np.testing.assert_allclose(whiskers(interval), table[["ci_low", "ci_high"]])
    assert not drawn(pi.plot(result, ci=None), ErrorbarContainer)


def test_each_model_is_marked_on_request(result):
    ax = pi.plot(result, metric="rmse", ci=0.9, each_model=True)
    interval, *models = drawn(ax, ErrorbarContainer)
    table = pi.summary(result, metric="rmse", ci=0.9)
    np.testing.assert_allclose(whiskers(interval), table[["ci_low", "ci_high"]])
    for name, marks in zip(legend(ax), models, strict=True):
        draws = result["importance"].sel(metric="rmse", model=name, feature=ticks(ax)).to_pandas()
        np.testing.assert_allclose(whiskers(marks)[:, 1], draws.mean(axis=1) + draws.std(axis=1))


def test_a_transformed_metric_is_put_in_plain_words(store):
    result = pi.importance(linear(transform="log"), store, target="carbon")
    ax = pi.plot(result, metric="rmse_transform")
    assert ax.get_xlabel() == "Rise in root mean squared error of log(carbon)"
    assert "_transform" not in caption(ax)


def test_a_caption_can_be_left_out_and_takes_no_room(result):
    for draw in (pi.plot, lambda result, **options: pi.plot_map(result, "clay", **options)):
        with_caption, without = draw(result), draw(result, caption=False)
        assert not without.texts
        assert without.figure.get_figheight() < with_caption.figure.get_figheight()


def test_three_results_of_eleven_themes_fit_a_page():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 11))).add_prefix("theme ")
    models = [lambda rows: rows.to_numpy().sum(axis=1)] * 5
    result = pi.importance(models, table, target=table.sum(axis=1).to_numpy())
    assert pi.plot(dict.fromkeys("abc", result)).figure.get_figheight() < 7


def test_top_labels_and_the_callers_axes(result):
    _, (left, right) = pyplot.subplots(1, 2, figsize=(8, 3))
    assert pi.plot(result, top=2, labels={"clay": "Clay (%)", "sand": "Sand"}, ax=right) is right
    assert ticks(right) == ["Clay (%)", "slope"]
    assert "top 2 of 3" in caption(right)
    assert list(right.figure.get_size_inches()) == [8, 3]
    assert not left.has_data()


def test_results_side_by_side_show_the_leaders_of_each(store, result):
    other = pi.importance(linear(), store, features=["noise"])
    ax = pi.plot({"all": result, "_other": other}, top=2)
    assert (ticks(ax), legend(ax)) == (["clay", "noise"], ["all", "_other"])
    assert [len(bars) for bars in drawn(ax, BarContainer)] == [2, 1]
    assert drawn(ax, BarContainer)[1][0].get_center()[1] == pytest.approx(1.2, abs=0.05)


def test_targets_side_by_side(two_targets):
    assert legend(pi.plot(two_targets)) == ["ph", "carbon"]
    assert len(drawn(pi.plot(two_targets, target="ph"), BarContainer)) == 1


def test_in_sample_scores_are_flagged(result, in_sample):
    assert pi.plot(result).get_title() == ""
    for ax in (pi.plot({"a": result, "b": in_sample}), pi.plot_map(in_sample, "clay")):
        assert "training rows" in ax.get_title()


def test_174_long_names_neither_overlap_nor_leave_the_page():
    names = [f"layer {number}" + " of a long name" * (number % 4) for number in range(174)]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 174)), columns=names)
    result = pi.permutation_importance(
        lambda rows: rows.to_numpy().sum(axis=1),
        table,
        target=table.sum(axis=1).to_numpy(),
        draws=2,
    )
    ax = pi.plot(result, top=None, ci=None)
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in (*ax.get_yticklabels(), *ax.texts)]
    assert len(boxes) == 175
    assert not any(upper.overlaps(lower) for upper, lower in itertools.pairwise(boxes))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize(
    ("suffix", "start"), [("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?")]
)
def test_figures_are_saved_with_dollars_as_text(result, tmp_path, suffix, start):
    name, path = r"$\oops$ a", tmp_path / f"figure.{suffix}"
    save_figure(pi.plot({name: result, "b": result}, labels={"clay": name}), path)
    assert path.read_bytes().startswith(start)
    if suffix == "svg":
        assert path.read_text(encoding="utf-8").count(name) == 2


def widths(ax):
    return [dict(zip(ticks(ax), b.datavalues, strict=True)) for b in drawn(ax, BarContainer)]


def test_groups_and_pooled_folds_are_drawn_as_the_table_has_them(store):
    result = pi.importance([linear(1 + fold / 9, rows={"fold": fold}) for fold in range(3)], store)
    options = {"by": store["x"] < 500, "combine": "pooled", "ci": 0.9}
    ax, table = pi.plot(result, **options), pi.summary(result, **options)
    east, west = table.loc[False], table.loc[True]
    assert widths(ax) == [own["importance"].to_dict() for own in (east, west)]
    assert legend(ax)[1] == f"True (n = {west['n_points'].iloc[0]})"
    for words in ("the models pooled", f"{west['baseline'].iloc[0]:.3f} pooled", "20 spatial"):
        assert words in caption(ax)
    assert legend(pi.plot(result, by="fold"))[0] == "fold 0 (n = 34)"


def test_the_caption_describes_the_points_and_clusters_at_hand(result):
    part = caption(pi.plot(result.isel(point=slice(40), draw=[0, 1])))
    assert "2 draws. 2 models, 40 points. Some donors are points that are not" in part
    assert "from locations" in caption(pi.plot(result, ci=0.9, clusters="locations"))
    assert "from 30 clusters by site" in caption(pi.plot(result, ci=0.9, clusters="site"))


def test_two_families_of_ten_have_a_bar_each_and_a_plain_mark_for_each_model(store):
    families = {
        name: [linear(at + n / 50) for n in range(10)] for name, at in [("a", 1), ("b", 0.6)]
    }
    result = pi.importance(families, store)
    ax, table = pi.plot(result, each_model=True, ci=None), pi.summary(result)["importance"]
    assert legend(ax) == ["a", "b"]
    assert widths(ax) == [table[name].to_dict() for name in "ab"]
    assert [marks.has_xerr for marks in drawn(ax, ErrorbarContainer)] == [False] * 20
    with pytest.raises(pi.PatchimpError, match="`family` as one of 'a', 'b'"):
        pi.plot_map(result, "clay")
    alone = pi.plot_map(pi.importance(families["b"], store), "clay")
    np.testing.assert_allclose(mapped(pi.plot_map(result, "clay", family="b")), mapped(alone))


def test_errors_in_different_units_are_shares_of_their_baselines(two_targets):
    ax, table = pi.plot(two_targets), pi.summary(two_targets)
    shares = 100 * table["importance"] / table["baseline"]
    assert widths(ax) == [pytest.approx(shares[name].to_dict()) for name in ("ph", "carbon")]
    assert "% of each target's baseline" in ax.get_xlabel()
    assert "%" not in pi.plot(two_targets, metric="r2").get_xlabel()


def test_many_targets_make_one_heat_map():
    rng, species = np.random.default_rng(0), [f"$species^{number}$" for number in range(12)]
    slopes = rng.uniform(1, 2, (3, 12)) * [[1], [3], [0]]
    table = make_table()[FEATURES]
    present = pd.DataFrame(rng.random((120, 12)) < expit(table.values @ slopes), columns=species)
    result = pi.importance(lambda t: expit(t.values @ slopes), table.join(present), target=species)
    ax, ranked = pi.plot(result, ci=0.95), pi.summary(result, ci=0.95)
    columns = [label.get_text() for label in ax.get_xticklabels()]
    assert (ticks(ax), columns) == (species, ["slope", "clay", "noise"])
    cells = ranked.unstack().loc[species]
    np.testing.assert_array_equal(ax.images[0].get_array(), cells["importance"][columns])
    dots = ax.collections[0].get_offsets()[:, ::-1]
    np.testing.assert_array_equal(dots, np.argwhere(cells["ci_low"][columns] > 0))


def test_rings_show_their_whole_costs_beside_that_of_the_neighbourhood(patch_store):
    result = pi.importance(near_and_far, patch_store, pi.Context())
    ax, table = pi.plot(result, ci=0.95), pi.summary(result, ci=0.95)
    rings = table.loc[["centre", "ring 1", "ring 2"]]
    line = next(line for line in ax.lines if line.get_marker() == "o")
    np.testing.assert_allclose(line.get_xydata().T, [[0, 1, 2], rings["importance"]])
    highest = whiskers(drawn(ax, ErrorbarContainer)[0], axis=1)[:, 1]
    np.testing.assert_allclose(highest, rings["ci_high"])
    assert drawn(ax, BarContainer)[0].datavalues == [table.loc["all but centre", "importance"]]
    assert "the 24 cells around the centre" in caption(ax)
    named = pi.importance(near_and_far, patch_store, pi.Context(rings={"far": [1, 2]}))
    assert "Bands" in caption(pi.plot(named))
    assert drawn(pi.plot(result.sel(feature=["all but centre"])), BarContainer)


def test_rings_for_each_feature_and_windows(patch_store):
    each = pi.importance(near_and_far, patch_store, pi.Context(per_feature=True))
    ax, cost = pi.plot(each, labels={"wet": "Wetness"}), pi.summary(each)["importance"]
    assert legend(ax) == ["centre (1 cell)", "all but centre (24 cells)"]
    centre, rest = widths(ax)
    assert centre == {"Wetness": cost["wet: centre"], "ndvi": 0}
    assert rest == {"Wetness": 0, "ndvi": cost["ndvi: all but centre"]}
    windows = pi.importance(near_and_far, patch_store, pi.Context(by="window"))
    assert ticks(pi.plot(windows)) == ["window 5 (25 cells)"]


def mapped(ax):
    [dots] = ax.collections
    return pd.Series(dots.get_array(), np.asarray(dots.get_offsets())[:, 0]).sort_index()


def test_the_map_shows_each_points_rise_in_error(store):
    models = [linear(transform="log", clip=(0, 6), rows={"fold": fold}) for fold in (0, 1)]
    result = pi.importance(models, store, target="carbon")
    swapped, own = (
        abs(np.exp(raw).clip(0, 6) - result["observed"])
        for raw in (result["prediction"].sel(feature="slope"), result["baseline_prediction"])
    )
    ax = pi.plot_map(result, "slope")
    np.testing.assert_allclose(
        mapped(ax), (swapped - own).mean(["model", "draw"]).sortby("x"), 1e-4
    )
    assert ax.get_xlabel() == "Easting (m)"


def test_the_map_of_classes_averages_rows_at_one_location():
    table = make_table().assign(east=np.arange(120) // 2 / 100, north=50.0)
    store = pi.from_table(table, target="present", x="east", y="north", crs="EPSG:4326")
    result = pi.importance(binary(), store)
    fall = result["baseline_prediction"] - result["prediction"].sel(feature="clay").mean("draw")
    expected = (fall.values[0] * np.where(table["present"], 1, -1)).reshape(-1, 2).mean(axis=1)
    ax = pi.plot_map(result, "clay")
    np.testing.assert_allclose(mapped(ax), expected, atol=1e-6)
    assert ax.get_aspect() == pytest.approx(1 / np.cos(np.radians(50)))


def test_hexagons_hold_the_weighted_mean_of_the_points_inside_them():
    table = make_table(1500)
    lon, lat = (179.5 + table["east"] / 1000 + 180) % 360 - 180, 60 + table["north"] / 2000
    store = pi.from_table(table.assign(lon=lon, lat=lat), x="lon", y="lat", crs="EPSG:4326")
    result = pi.importance(linear(), store, target="ph", weights="area")
    swapped, own = result["prediction"].sel(feature="clay"), result["baseline_prediction"]
    harm = (abs(swapped - result["observed"]) - abs(own - result["observed"])).mean("draw")[0]
    ax = pi.plot_map(result, "clay", hexagons="10 km")
    [hexagons], globe = ax.collections, pyproj.Geod(ellps="WGS84")
    full = 0
    for outline, value in zip(hexagons.get_paths(), hexagons.get_array(), strict=True):
        inside = outline.contains_points(np.column_stack([result["x"] % 360, result["y"]]))
        if inside.sum() >= 10:
            full += inside.sum()
            assert value == pytest.approx(np.average(harm[inside], weights=result["area"][inside]))
            assert globe.line_length(*outline.vertices.T) == pytest.approx(34_641, rel=0.01)
    assert full > 1100
    assert "hexagons 10 km across" in caption(ax)
    assert "hexagons 6 km across" in caption(pi.plot_map(result, "clay"))
    assert len(mapped(pi.plot_map(result, "clay", hexagons=None))) == result.sizes["point"]


def test_patches_are_drawn_north_up_with_the_points_cell_outlined():
    patches = np.arange(3 * 3 * 16, dtype=np.float32).reshape(3, 3, 4, 4)
    patches[:, 1], patches[:, 2] = np.arange(4) < 1, np.arange(4) >= 1
    patches[:, 1:, 0, 0] = np.nan
    store = pi.from_arrays(patches, channels=["$height^$", "rock_10", "rock_20"])
    store = store.assign_coords(feature=("channel", ["$height^$", "rock", "rock"]))
    height, rock = pi.plot_patches(store.isel(point=[2, 1]).chunk(), 1).axes
    height.figure.draw_without_rendering()
    np.testing.assert_array_equal(height.images[0].get_array(), patches[1, 0])
    assert height.yaxis_inverted()
    assert list(height.patches[0].get_center()) == [2, 2]
    assert rock.images[0].get_array()[:2].tolist() == [[None, 1, 1, 1], [0, 1, 1, 1]]
    assert ticks(rock.images[0].colorbar.ax) == ["10", "20"]


def test_refusals_open_no_figure(result, two_targets, store, patch_store, tmp_path):
    unplaced = pi.importance(linear(), make_table(), target="ph")
    for call, message in [
        (lambda: pi.plot(result, top=0), "top must be a whole number"),
        (lambda: pi.plot(result, labels=["Clay"]), "must map"),
        (lambda: pi.plot(result, caption="Mine"), "True or False"),
        (lambda: pi.plot(result, ax=[1, 2]), "one matplotlib Axes"),
        (lambda: pi.plot([result, result]), "Expected a result"),
        (lambda: pi.plot_map(result, "Clay"), "Did you mean 'clay'"),
        (lambda: pi.plot_map(two_targets, "clay"), "one of 'ph', 'carbon'"),
        (lambda: pi.plot_map(result, "clay", hexagons="wide"), "such as '2 km'"),
        (lambda: pi.plot_map(result, "clay", hexagons="50 km"), "does not suit"),
        (lambda: pi.plot_map(unplaced, "clay"), "needs coordinates"),
        (lambda: pi.plot_patches(patch_store, 80), "no point 80"),
        (lambda: pi.plot_patches(patch_store, 0, features=["NDVI"]), "Did you mean 'ndvi'"),
        (lambda: pi.plot_patches(store, 0), "There are none"),
        (lambda: save_figure(None, tmp_path / "figure.docx"), ".png, .pdf or .svg"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            call()
    assert not pyplot.get_fignums()
