"""Draw the rasters of `map_attribution`: the prediction, the dominant feature and each share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, unknown
from patchimp._report.contents import method_words, names, output_of
from patchimp._report.dominant import dominant_feature
from patchimp._report.kinds.maps.contents import only_output
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import LABEL, LINE, PLAIN, SMALL
from patchimp._report.plots.colours import (
    add_colour_bar,
    add_signed_bar,
    beyond,
    bulk,
    dominant_colours,
)
from patchimp._report.plots.ground_map import MapFrame

_OWN_LAYERS = ("dominant", "prediction")
_CELLS_ACROSS = 1200  # what 300 dpi can show of one map
_MOST_CELLS_READ = 20_000_000
_MOST_PANELS = 200
_PAGE = 8.0  # inches


def draw_maps(
    maps: xr.Dataset,
    feature: Any,
    target: Any,
    top: int | None,
    labels: Mapping[str, str],
    ax: Axes | None,
) -> Axes:
    """One layer, or a page of all. Returns the first axes."""
    maps = only_output(maps, target)
    features = names(maps, "feature")
    if feature is None and ax is None:
        return _draw_page(_Cells(maps, features, labels), top)
    feature = "dominant" if feature is None else str(feature)
    if feature not in (*features, *_OWN_LAYERS):
        raise unknown("feature", feature, [*features, *_OWN_LAYERS])
    needed = [feature] if feature in features else features if feature == "dominant" else []
    cells = _Cells(maps, needed, labels)
    is_new, ax = ax is None, cells.frame.axes(ax, cells.note())
    if feature in features:
        add_signed_bar(ax, [cells.draw(ax, cells.attribution[0])], cells.label)
        ax.set_title(canvas.wrapped(labels.get(feature, feature), 60), **LABEL)
    elif feature == "dominant":
        cells.draw_dominant(ax, widen=is_new)
    else:
        cells.draw_prediction(ax)
    return ax


class _Cells:
    """Every n-th row and column of some features, read in one pass."""

    def __init__(self, maps: xr.Dataset, features: list[str], labels: Mapping[str, str]) -> None:
        rows, cols = maps.sizes["y"], maps.sizes["x"]
        for_memory = np.sqrt(rows * cols * len(features) / _MOST_CELLS_READ)
        self.step = int(np.ceil(max(rows / _CELLS_ACROSS, cols / _CELLS_ACROSS, for_memory)))
        numbers = [names(maps, "feature").index(name) for name in features]
        thinned = maps[["prediction", "attribution"]].isel(feature=np.array(numbers, int))
        every = {
            axis: slice(min(self.step, maps.sizes[axis]) // 2, None, self.step) for axis in "yx"
        }
        self.maps = thinned.isel(every).transpose("feature", "y", "x").compute()
        self.prediction = self.maps["prediction"].values
        self.attribution = self.maps["attribution"].values
        if np.isnan(self.prediction).all():
            raise PatchimpError("No cell of this map has a value. Widen the selection.")
        self.names = [labels.get(name, name) for name in features]
        x, y = maps["x"].values, maps["y"].values
        cell = next(abs(own[1] - own[0]) for own in (x, y, [0, 1]) if len(own) > 1)
        self.extent = (*_edges(x, cell), *_edges(y, cell))
        self.frame = MapFrame(maps, np.array(self.extent[:2]), np.array(self.extent[2:]))
        self.label = f"Attribution to {output_of(self.maps)}"

    def note(self) -> str:
        method = method_words(self.maps) if "method" in self.maps.attrs else "Shapley values"
        thinned = f" One row and column in {self.step} is shown." * (self.step > 1)
        return f"{method[0].upper()}{method[1:]}.{thinned}"

    def draw(self, ax: Axes, values: np.ndarray, **look: Any) -> Any:
        image = ax.imshow(
            values, origin="lower", extent=self.extent, interpolation="nearest", **look
        )
        ax.set(xlim=sorted(self.extent[:2]), ylim=sorted(self.extent[2:]), aspect=self.frame.aspect)
        ax.set_facecolor(canvas.FAINT)  # or a cell with no value would look like a zero
        return image

    def draw_prediction(self, ax: Axes) -> None:
        low, high = bulk(self.prediction, 0.01)
        image = self.draw(ax, self.prediction, cmap="viridis", vmin=low, vmax=high)
        label = output_of(self.maps, in_units=True).removeprefix("the ")
        add_colour_bar(
            ax,
            image,
            label[0].upper() + label[1:],
            cax=ax.inset_axes((1.03, 0, 0.04, 1)),
            extend=beyond(self.prediction, low, high),
        )

    def draw_dominant(self, ax: Axes, widen: bool = False) -> None:
        """From the values, as the numbers in ``dominant`` go stale if features are selected."""
        codes = np.nan_to_num(dominant_feature(self.attribution, axis=0), nan=-1).astype(int)
        inks, entries = dominant_colours(codes[codes >= 0], self.names)
        image = np.zeros((*codes.shape, 4), np.float32)
        image[codes >= 0] = inks
        self.draw(ax, image)
        canvas.add_dominant_legend(ax, entries, widen)


def _draw_page(cells: _Cells, top: int | None) -> Axes:
    sizes = np.nanmean(np.abs(cells.attribution), axis=(1, 2))
    shown = np.argsort(-sizes, kind="stable")[:top]
    if len(shown) > _MOST_PANELS:
        raise PatchimpError(
            f"A figure holds {_MOST_PANELS} panels, not {len(shown):,}. Lower `top`."
        )
    shape = cells.frame.shape
    columns = min(len(shown), max(3, int(np.ceil(np.sqrt(len(shown) * shape * 1.1)))))
    rows, width = -(-len(shown) // columns), max(_PAGE, 1.1 * columns)
    side = min((width - 1.1) / columns - 0.1, 2.6)
    titles = [canvas.wrapped(cells.names[number], int(side * 15)) for number in shown]
    heading = LINE * (1.6 + max(title.count("\n") for title in titles))
    heights = [max(2.35 * shape + 0.75, 2.2), max(rows * (side * shape + heading), 1.5) + 0.15]
    total = len(sizes)
    some = f"The top {len(shown)} of {total:,} features" if len(shown) < total else "Features"
    note = f"{cells.note()} {some} in order of mean absolute attribution."
    caption = canvas.paragraphs([note], width)

    figure = canvas.new_figure(width, sum(heights) + LINE * len(caption) + 0.15)
    page = figure.add_gridspec(2, height_ratios=heights)
    upper, lower = page[0].subgridspec(1, 2), page[1].subgridspec(rows, columns)
    left, right = (canvas.styled(figure.add_subplot(upper[place])) for place in (0, 1))
    cells.draw_prediction(left)
    cells.draw_dominant(right)
    for ax in (left, right):
        cells.frame.label(ax, ticks=3)
    right.set(ylabel="", yticklabels=[])
    panels = [figure.add_subplot(lower[place]) for place in range(len(shown))]
    images = [cells.draw(ax, cells.attribution[n]) for ax, n in zip(panels, shown, strict=True)]
    for ax, title in zip(panels, titles, strict=True):
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize=SMALL, pad=3, **PLAIN)
        ax.spines[:].set(linewidth=0.4, color="#888888")
    add_signed_bar(panels, images, cells.label, shrink=min(1, 3 / heights[1]))
    canvas.add_figure_caption(figure, caption)
    return left


def _edges(centres: np.ndarray, cell: float) -> tuple[float, float]:
    """Before the first cell and after the last."""
    half = (centres[-1] - centres[0]) / (len(centres) - 1) / 2 if len(centres) > 1 else cell / 2
    return centres[0] - half, centres[-1] + half
