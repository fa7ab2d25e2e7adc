"""What the figures of maps draw, read back from their pixels and their axes."""

import itertools

import dask.array
import numpy as np
import pyproj
import pytest
import xarray as xr
from matplotlib.colors import to_hex
from matplotlib.container import BarContainer
from rasterio import Affine

import patchimp as pi
from patchimp._report.palette import feature_colours
from patchimp._report.plots.canvas import column_count
from patchimp._report.plots.colours import IN_DOUBT, NOT_APPLICABLE
from tests.maps.handmade import FEATURES, make_map
from tests.report.test_figures import caption, drawn, legend

WHITE = "#FFFFFF"


def colours_at(ax, cells):
    """The colour on the page at the centre of each of a map's cells, as (y, x)."""
    for scale_bar in ax.artists:
        scale_bar.set_visible(False)
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    x, y = np.meshgrid(cells["x"], cells["y"])
    across, up = ax.transData.transform(np.column_stack([x.ravel(), y.ravel()])).astype(int).T
    return np.reshape([to_hex(rgba / 255).upper() for rgba in pixels[-1 - up, across]], x.shape)


def page_text(ax):
    return " ".join(text.get_text() for text in ax.figure.texts).replace("\n", " ")


def panels(ax):
    return {panel.get_title(): panel for panel in ax.figure.axes if panel.get_title()}


@pytest.mark.parametrize(
    "select",
    [
        lambda maps: maps,
        lambda maps: maps.isel(y=slice(None, None, -1), x=np.r_[0:9, 20:30]),
    ],
    ids=["whole", "upside down with a gap"],
)
def test_each_cell_has_the_colour_of_its_dominant_feature_or_of_its_doubt(select):
    maps = make_map()
    ax = pi.plot_map(select(maps), "dominant")
    palette = np.array([*feature_colours(3), IN_DOUBT])
    expected = palette[maps["dominant"].fillna(3).values.astype(int)]
    expected[~maps["applicable"]] = NOT_APPLICABLE
    expected[maps["prediction"].isnull() | ~maps["x"].isin(select(maps)["x"])] = WHITE
    assert {IN_DOUBT, NOT_APPLICABLE, WHITE} < set(expected.ravel())
    np.testing.assert_array_equal(colours_at(ax, maps), expected)
    share = (expected == IN_DOUBT).sum() / (expected != WHITE).sum()
    assert f"in doubt ({share:.0%})" in legend(ax)
    assert "error of the attributions: 7%" in caption(ax)


def test_a_page_greys_what_is_not_applicable_and_its_panels_share_a_scale():
    maps = make_map(8, 10)
    first = pi.plot(maps)
    is_grey = (~maps["applicable"] & maps["prediction"].notnull()).values
    assert list(panels(first)) == FEATURES
    for ax in (first, panels(first)["heat"]):
        np.testing.assert_array_equal(colours_at(ax, maps) == NOT_APPLICABLE, is_grey)
    assert f"({is_grey.sum() / 74:.0%} of the area)" in page_text(first)
    for name, ax in panels(first).items():
        shown = ax.images[0].get_array().filled(np.nan)
        np.testing.assert_array_equal(shown, maps["attribution"].sel(feature=name))
    [(low, high)] = {ax.images[0].get_clim() for ax in panels(first).values()}
    assert low == -high
    assert "Measured" not in page_text(pi.plot(maps, caption=False))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 30), (40, 8), (4, 60)])
def test_nothing_on_a_page_overlaps_or_leaves_it(shape):
    maps = make_map(*shape).drop_vars("attribution_error")
    names = [f"$layer {number}" + " with a long name" * (number % 3) for number in range(21)]
    maps = maps.isel(feature=np.arange(21) % 3).assign_coords(feature=names)
    noise = np.random.default_rng(0).random(maps["attribution"].shape)
    figure = pi.plot(maps.assign(attribution=maps["attribution"] * noise)).figure
    figure.draw_without_rendering()
    boxes = [part.get_tightbbox().padded(-1) for part in (*figure.axes, *figure.texts)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    frames = [ax.bbox.padded(-1) for ax in figure.axes]
    titles = [ax.title.get_window_extent() for ax in figure.axes if ax.get_title()]
    legends = [ax.get_legend().get_window_extent() for ax in figure.axes if ax.get_legend()]
    parts = frames + titles + legends + boxes[len(frames) :]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(parts, 2))
    assert figure.get_figwidth() <= 7.2
    assert figure.get_figheight() < 10.5


def test_a_map_of_change_is_about_the_change():
    maps = make_map()
    maps["attribution"][2] *= 0
    change = maps["attribution"].sum("feature", skipna=False)
    first = pi.plot(maps.assign(prediction_before=maps["prediction"] - change))
    np.testing.assert_allclose(first.images[0].get_array().filled(np.nan), change, atol=1e-5)
    low, high = first.images[0].get_clim()
    assert low == -high
    assert first.get_title("left") == "(a) Change in prediction"
    assert list(panels(first)) == FEATURES[:2]
    assert "Attribution to the change in the prediction" in page_text(first)


@pytest.mark.parametrize(
    ("place", "crs", "words", "metres"),
    [
        (Affine(10, 0, 5e5, 0, -10, 6e6), 25832, "50 m", 50),
        (Affine(0.01, 0, 5, 0, -0.01, 60), 4326, "5 km", 5e3),
        (Affine(1000, 0, 0, 0, -1000, 8.4e6), 3857, "2 km", 2e3),
        (Affine(1, 0, 5, 0, -1, 60), 4326, "500 km at the centre", 5e5),
    ],
)
def test_the_scale_bar_is_true_on_the_ground(place, crs, words, metres):
    maps = make_map(place=place, crs=crs)
    [scale_bar] = pi.plot_map(maps, "prediction").artists
    assert scale_bar.txt_label.get_text() == words
    x, y = maps["x"].mean().item(), maps["y"].mean().item()
    length = scale_bar.size_bar.get_children()[0].get_width()
    ends = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform([x, x + length], [y, y])
    assert pyproj.Geod(ellps="WGS84").line_length(*ends) == pytest.approx(metres, rel=2e-3)


def test_there_is_no_scale_bar_where_no_scale_is_true():
    world = make_map(place=Affine(12, 0, -180, 0, -8, 80), crs=4326)
    for maps in (world, make_map(crs=None)):
        assert not pi.plot_map(maps, "prediction").artists


def test_the_leaders_among_many_features_get_the_most_distinct_colours():
    maps = make_map()[["prediction", "attribution"]]
    idle = (
        (0 * maps["attribution"])
        .isel(feature=[0] * 20)
        .assign_coords(feature=[*"abcdefghijklmnopqrst"])
    )
    attribution = xr.concat([idle, maps["attribution"]], "feature")
    ax = pi.plot_map(maps.drop_dims("feature").assign(attribution=attribution), "dominant")
    colours = [to_hex(key.get_facecolor()).upper() for key in ax.get_legend().legend_handles]
    assert colours == feature_colours(3)


def test_no_number_of_panels_leaves_an_orphan():
    for ideal in (3, 4, 5, 8):
        for count in range(2, 41):
            columns = column_count(count, ideal)
            assert count % columns != 1
            assert abs(columns - min(ideal, count)) <= 2


def test_zones_and_several_maps_are_bars():
    maps = make_map()
    zones = (maps["x"] > 500_100).broadcast_like(maps["prediction"])
    ax, table = pi.plot(maps, by=zones), pi.summary(maps, by=zones)["importance"]
    assert legend(ax) == ["0", "1"]
    np.testing.assert_allclose(
        [bars.datavalues for bars in drawn(ax, BarContainer)], [table[0], table[1]]
    )
    assert "weighted by area" in caption(ax)
    assert legend(pi.plot({"now": maps, "later": maps})) == ["now", "later"]


def test_a_large_lazy_map_is_thinned_and_read_once():
    read = []
    values = dask.array.ones((2, 3000, 2000), chunks=(2, 1000, 1000), dtype="f4")
    values = values.map_blocks(lambda block: read.append(block.size) or block, meta=values._meta)
    coords = {"feature": ["a", "b"], "y": -np.arange(3000), "x": np.arange(2000)}
    variables = {"attribution": (tuple(coords), values), "prediction": (("y", "x"), values[0])}
    ax = pi.plot_map(xr.Dataset(variables, coords), "b")
    assert (ax.images[0].get_array().shape, len(read)) == ((1000, 667), 6)
    assert ax.get_xlim() == (-0.5, 1999.5)
    assert "One row and column in 3" in caption(ax)


def test_what_cannot_be_drawn_of_a_map_is_refused():
    maps = make_map()
    for call, words in [
        (lambda: pi.plot_map(maps, "change"), "Unknown feature 'change'"),
        (lambda: pi.plot_map(maps.isel(x=0)), "lost its rows"),
        (lambda: pi.plot_map(maps, hexagons=5), "are for points"),
        (lambda: pi.plot(maps.where(maps["x"] < 0)), "No cell"),
        (lambda: pi.plot(maps, ci=0.9), "no sampling interval"),
        (lambda: pi.plot(maps, each_model=True), "only the mean"),
        (lambda: pi.plot({"a": maps}, kind="map"), "shows one result"),
        (lambda: pi.plot_dependence(maps, "rain"), "this is a map"),
    ]:
        with pytest.raises(pi.PatchimpError, match=words):
            call()
