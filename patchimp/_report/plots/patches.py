"""One point's patches, to check by eye that rasters and points line up."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from patchimp._core.columns import channel_features, coordinates
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.palette import feature_colours
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import LITERAL_TEXT, MOST_PANELS, NORMAL_FONT, SMALL_FONT

_PANELS_BY_DEFAULT = 24
_PANEL_WIDTH, _PANEL_HEIGHT = 1.8, 1.5  # with its colour bar and its title
_MISSING = "#D0D0D0"


def plot_patches(
    store: xr.Dataset,
    point: int | None = None,
    *,
    features: Sequence[str] | None = None,
    array: str = "patches",
) -> Figure:
    """Draw one point's patches, north up, with its own cell outlined.

    Parameters
    ----------
    store : xarray.Dataset
        From `extract`, `from_arrays` or `open_store`. Only the one point is read.
    point : int, optional
        Its ``point`` label, which is its row in your table, from 0. By default the first.
    features : list of str, optional
        One panel each, and at most 200. By default the first 24. A categorical feature's channels
        share a panel.
    array : str
        The name of another array of patches, from `add_patches`.

    Returns
    -------
    matplotlib.figure.Figure
        A new figure, with a panel for each feature.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> store = pi.from_arrays(np.random.default_rng(0).random((9, 2, 5, 5)), channels=["a", "b"])
    >>> [ax.get_title() for ax in pi.plot_patches(store, 3).axes]
    ['a', 'b']
    """
    of_point = _one_point(store, point, array)
    patches_by_feature: dict[str, dict[str, np.ndarray]] = {}  # and then by channel
    feature_of_channel = channel_features(of_point, array)
    for channel, patch in zip(feature_of_channel, of_point[array].values[0], strict=True):
        patches_by_feature.setdefault(feature_of_channel[channel], {})[channel] = patch
    shown_features = _chosen(list(patches_by_feature), features)

    column_count = canvas.column_count(
        len(shown_features), math.ceil(math.sqrt(len(shown_features)))
    )
    row_count = math.ceil(len(shown_features) / column_count)
    width = max(_PANEL_WIDTH * column_count, 4.5)
    figure = canvas.new_figure(width, _PANEL_HEIGHT * row_count + 0.6)
    for number, feature in enumerate(shown_features, 1):
        ax = figure.add_subplot(row_count, column_count, number)
        _draw_patch(ax, feature, patches_by_feature[feature])
    lines = []
    for sentence in _heading(of_point, len(shown_features), len(patches_by_feature)):
        lines += canvas.broken_into_lines(sentence, 0.85 * width)
    figure.suptitle("\n".join(lines), fontsize=NORMAL_FONT)
    return figure


def _one_point(store: xr.Dataset, point: int | None, array: str) -> xr.Dataset:
    """Narrow a store to the point with this label, or else the first. It must hold ``array``."""
    if not isinstance(store, xr.Dataset) or "point" not in store.dims:
        raise PatchimpError(
            f"Expected a store, not a {type(store).__name__}. Open a saved one with open_store."
        )
    array_names = [
        name for name, values in store.items() if values.ndim == 4 and values.dims[0] == "point"
    ]
    if array not in array_names:
        raise unknown("array of patches", array, array_names)
    if point is None:
        return store.isel(point=[0])
    labels = store["point"].values
    if np.ndim(point) or point not in store.indexes["point"]:
        raise PatchimpError(
            f"The store has no point {point!r}; it may have been dropped as off the rasters. "
            f"Give one `point` label, such as {listing(labels, 3)}."
        )
    return store.isel(point=np.flatnonzero(labels == point)[:1])


def _chosen(all_features: list[str], features: Sequence[str] | None) -> list[str]:
    """Check the features that were asked for, or choose the first."""
    if features is None:
        return all_features[:_PANELS_BY_DEFAULT]
    chosen = [str(name) for name in np.atleast_1d(features)]
    for name in chosen:
        if name not in all_features:
            raise unknown("feature", name, all_features)
    if not 0 < len(chosen) <= MOST_PANELS:
        raise PatchimpError(f"`features` must name 1 to {MOST_PANELS}, not {len(chosen):,}.")
    return chosen


def _heading(of_point: xr.Dataset, shown_count: int, feature_count: int) -> list[str]:
    """Return the title's sentences: which point this is, and how many features are shown."""
    xy = coordinates(of_point)
    place = "" if xy is None else f" at x = {xy[0, 0]:.10g}, y = {xy[0, 1]:.10g}"
    part = f" ({shown_count} of {feature_count:,} features)" if shown_count < feature_count else ""
    return [
        f"Point {of_point['point'].item()}{place}{part}",
        "Its own cell is outlined. North is up; missing cells are grey.",
    ]


def _draw_patch(ax: Axes, feature: str, patches: Mapping[str, np.ndarray]) -> None:
    """Draw a feature's one channel, or the classes that its several channels stand for."""
    cells = np.stack(list(patches.values())).astype(float)  # (channel, row, col)
    if len(patches) > 1:
        _draw_classes(ax, cells, [channel.removeprefix(f"{feature}_") for channel in patches])
    else:
        _draw_numbers(ax, cells[0])
    _, height, width = cells.shape
    corner = (width // 2 - 0.5, height // 2 - 0.5)
    for colour, line_width in (("white", 3), ("#D00000", 1.3)):
        ax.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=colour, linewidth=line_width))
    ax.set(xticks=[], yticks=[])
    ax.set_title(canvas.wrapped(feature, letters=22), fontsize=SMALL_FONT, **LITERAL_TEXT)


def _draw_numbers(ax: Axes, values: np.ndarray) -> None:
    """Draw one channel's (row, col) patch, with a colour bar if any cell has a value."""
    colours = colormaps["viridis"].with_extremes(bad=_MISSING)
    image = ax.imshow(values, colours, origin="upper", interpolation="nearest")
    if np.isfinite(values).any():
        _add_small_bar(ax, image).ax.yaxis.set_major_formatter("{x:.6g}")


def _draw_classes(ax: Axes, indicators: np.ndarray, class_names: list[str]) -> None:
    """Give each class that occurs in (class, row, col) indicators a colour unlike the others'."""
    has_class = indicators.max(axis=0) > 0
    present_classes, colour_numbers = np.unique(
        indicators.argmax(axis=0)[has_class], return_inverse=True
    )
    values = np.full(has_class.shape, np.nan)
    values[has_class] = colour_numbers
    colour_count = max(len(present_classes), 1)
    colours = ListedColormap(feature_colours(colour_count)).with_extremes(bad=_MISSING)
    image = ax.imshow(values, colours, origin="upper", interpolation="nearest")
    image.set_clim(-0.5, colour_count - 0.5)
    if len(present_classes):
        ticks = [canvas.shortened(class_names[number], letters=16) for number in present_classes]
        _add_small_bar(ax, image).set_ticks(
            range(len(present_classes)), labels=ticks, **LITERAL_TEXT
        )


def _add_small_bar(ax: Axes, image: AxesImage) -> Colorbar:
    """Put a narrow colour bar to the right of a patch's image."""
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.06, 1)))
    bar.ax.tick_params(labelsize=SMALL_FONT - 1.5, length=2, pad=1.5)
    return bar
