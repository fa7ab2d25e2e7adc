"""One point's patches, to check by eye that rasters and points line up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from patchimp._core.columns import channel_features, coordinates
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import NORMAL, PLAIN, SMALL

_PANELS_BY_DEFAULT, _MOST_PANELS = 24, 200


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
    own = _one_point(store, point, array)
    channels = channel_features(own, array)
    shown = _chosen(list(dict.fromkeys(channels.values())), features)
    patches = own[array].values[0]
    columns = int(np.ceil(np.sqrt(len(shown))))
    rows = -(-len(shown) // columns)
    size = (max(2 * columns, 4.5), 1.65 * rows + 0.6)
    figure = canvas.new_figure(*size)
    for number, feature in enumerate(shown, 1):
        ax = figure.add_subplot(rows, columns, number)
        layers = {name: patches[n] for n, name in enumerate(channels) if channels[name] == feature}
        _draw_patch(ax, feature, layers)
    heading = _heading(own, len(shown), len(set(channels.values())))
    figure.suptitle("\n".join(canvas.paragraphs(heading, 0.85 * size[0])), fontsize=NORMAL)
    return figure


def _one_point(store: xr.Dataset, point: Any, array: str) -> xr.Dataset:
    if not isinstance(store, xr.Dataset) or "point" not in store.dims:
        raise PatchimpError(
            f"Expected a store, not a {type(store).__name__}. Open a saved one with open_store."
        )
    arrays = [name for name, v in store.items() if v.ndim == 4 and v.dims[0] == "point"]
    if array not in arrays:
        raise unknown("array of patches", array, arrays)
    labels = store["point"].values
    if point is None:
        return store.isel(point=[0])
    if np.ndim(point) or point not in store.indexes["point"]:
        raise PatchimpError(
            f"The store has no point {point!r}; it may have been dropped as off the rasters. "
            f"Give one `point` label, such as {listing(labels, 3)}."
        )
    return store.isel(point=np.flatnonzero(labels == point)[:1])


def _chosen(known: list[str], features: Sequence[str] | None) -> list[str]:
    if features is None:
        return known[:_PANELS_BY_DEFAULT]
    chosen = [str(name) for name in np.atleast_1d(features)]
    for name in chosen:
        if name not in known:
            raise unknown("feature", name, known)
    if not 0 < len(chosen) <= _MOST_PANELS:
        raise PatchimpError(f"`features` must name 1 to {_MOST_PANELS}, not {len(chosen):,}.")
    return chosen


def _heading(own: xr.Dataset, shown: int, total: int) -> list[str]:
    xy = coordinates(own)
    place = "" if xy is None else f" at x = {xy[0, 0]:.10g}, y = {xy[0, 1]:.10g}"
    part = f" ({shown} of {total:,} features)" if shown < total else ""
    return [
        f"Point {own['point'].item()}{place}{part}",
        "Its own cell is outlined. North is up; missing cells are grey.",
    ]


def _draw_patch(ax: Axes, feature: str, layers: dict[str, np.ndarray]) -> None:
    stack = np.stack(list(layers.values())).astype(float)
    values, classes, limits = stack[0], [], {}
    colours = colormaps["viridis"].with_extremes(bad="#D0D0D0")
    if len(layers) > 1:
        known = stack.max(axis=0) > 0
        met, numbers = np.unique(stack.argmax(axis=0)[known], return_inverse=True)
        values = np.full(known.shape, np.nan)
        values[known] = numbers
        classes = [list(layers)[number].removeprefix(f"{feature}_") for number in met]
        colours = colours.resampled(max(len(met), 1))
        limits = {"vmin": -0.5, "vmax": max(len(met), 1) - 0.5}
    image = ax.imshow(values, colours, origin="upper", interpolation="nearest", **limits)  # type: ignore[arg-type]
    corner = (values.shape[1] // 2 - 0.5, values.shape[0] // 2 - 0.5)
    for colour, width in (("white", 3), ("#D00000", 1.3)):
        ax.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=colour, linewidth=width))
    ax.set(xticks=[], yticks=[])
    ax.set_title(canvas.wrapped(feature, 22), fontsize=SMALL, **PLAIN)
    if np.isfinite(values).any():
        bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.06, 1)))
        bar.ax.tick_params(labelsize=SMALL - 1.5, length=2, pad=1.5)
        if classes:
            bar.set_ticks(range(len(classes)), labels=classes, **PLAIN)
        else:
            bar.ax.yaxis.set_major_formatter("{x:.6g}")
