"""A panel for each feature's effect: the layout of the page, and what goes on it."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._report.clusters import Clustering, in_words
from patchimp._report.contents import names, output_of
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.kinds.effects.intervals import CurveDesign
from patchimp._report.kinds.effects.table import each_feature, is_partial
from patchimp._report.margins import SCOPE
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LINE_HEIGHT,
    PAGE_WIDTH,
    DisplayOptions,
    LegendEntries,
)
from patchimp._report.plots.curve_panel import CLASS_WIDTH, CurvePanel, Effect
from patchimp._report.plots.series import Series, TopFeatures, differ_in_units, qualified

_MOST_CURVES = 12  # in a panel
_PANEL_WIDTH, _PANEL_HEIGHT = 1.7, 1.6  # with its labels
_NARROWEST_PANEL = 1.3
_MARGIN = 0.6  # for the label and the ticks of the effect
_ROOM_FOR_BANDS = 0.4  # beyond the curves on either side, as a share of their range


def draw_curves(
    all_series: Sequence[Series],
    top: int | None,
    ci: float | None,
    clusters: Within,
    each_model: bool,
    display: DisplayOptions,
) -> Axes:
    """Draw panels that share their scale of effects, and return the first.

    There is a panel for each of the ``top`` features. ``ci`` is the level of the bands, and
    ``each_model`` adds a thin line for each model.
    """
    curve_names = [
        qualified(series.name, name) for series in all_series for name in _output_names(series)
    ]
    top_features = TopFeatures.of(all_series, top)
    _check_size(curve_names, len(top_features.features), display)
    is_centred = _are_centred(all_series)
    effects_by_feature, band_clusterings = _effects(
        all_series, top_features.features, ci, clusters, each_model
    )
    panels = [
        CurvePanel(
            display.name_of(feature), effects_by_feature[feature], len(curve_names), is_centred
        )
        for feature in top_features.features
    ]
    axes = _new_axes(panels) if display.ax is None else [display.ax]

    # A line says more in a legend than a dot does, so the panels of classes give theirs first.
    mark_by_curve_number: dict[int, Artist] = {}
    for panel, ax in sorted(zip(panels, axes, strict=True), key=lambda pair: not pair[0].classes):
        mark_by_curve_number |= panel.draw(canvas.styled(ax))
    legend_entries = {
        curve_names[number]: mark_by_curve_number[number]
        for number in sorted(mark_by_curve_number)
        if curve_names[number]
    }
    bands_are_cut = _set_shared_y_limits(axes, panels)

    sentences = captions.description(all_series) + top_features.sentences
    if any(series.model_count > 1 for series in all_series):
        sentences.append("Curves: the models pooled.")
    if each_model:
        sentences.append("Thin lines: each model.")
    if ci is not None:
        cut = ", cut off where it is very wide" if bands_are_cut else ""
        sentences.append(
            f"Bands: {100 * ci:g}% interval for {SCOPE}, from {in_words(band_clusterings)}{cut}."
        )
    sentences.append("Rugs: the points' values.")
    if any(panel.cut_sides for panel in panels):
        sentences.append("An arrow marks an outer bin that runs on beyond its panel.")

    label = _effect_label(all_series, is_centred)
    if display.ax is None:
        _label_figure(axes[0].figure.figure, label, sentences, legend_entries, display)
    else:
        width = display.width(_PANEL_WIDTH)
        display.ax.set_ylabel(canvas.wrapped(label), **LABEL_STYLE)
        canvas.add_caption(display.ax, display.caption_lines(sentences, width))
        canvas.add_heading(display.ax, legend_entries, alert="", width=width)
    return axes[0]


def _output_names(series: Series) -> list[str]:
    """Name the curves that a series has in each panel: its classes, or one with no name."""
    return names(series.result, "label") if series.result.sizes.get("label", 1) > 1 else [""]


def _are_centred(all_series: Sequence[Series]) -> bool:
    """Tell whether the curves are effects about zero, or else mean predictions."""
    are_partial = {is_partial(series.result) for series in all_series}
    if len(are_partial) > 1:
        raise PatchimpError(
            "Accumulated effects are centred and partial dependence is not, so they share no axis. "
            "Draw them apart, or use kind='bar'."
        )
    return not are_partial.pop()


def _check_size(curve_names: list[str], panel_count: int, display: DisplayOptions) -> None:
    """Refuse more curves in a panel, or more panels, than the figure or the user's axes hold."""
    if len(curve_names) > _MOST_CURVES:
        raise PatchimpError(
            f"A panel holds at most {_MOST_CURVES} curves, not {listing(curve_names, 3)}. "
            "Choose one `target` or class, fewer groups, or kind='bar'."
        )
    if display.ax is not None and panel_count > 1:
        raise PatchimpError(
            "`ax` holds one feature's curve. Choose it with result.sel(feature=...) or top=1."
        )
    canvas.check_panel_count(panel_count)


def _effects(
    all_series: Sequence[Series],
    features: list[str],
    ci: float | None,
    clusters: Within,
    each_model: bool,
) -> tuple[Mapping[str, list[Effect]], list[Sequence[Clustering]]]:
    """Return each feature's curves in every series, and the clusterings behind their bands.

    If the series differ in units, each one's curves are divided by the SD of its predictions.
    """
    effects: dict[str, list[Effect]] = {feature: [] for feature in features}
    band_clusterings = []
    first_curve_number, is_scaled = 0, differ_in_units(all_series)
    for series in all_series:
        is_shown = np.isin(names(series.result, "feature"), features)
        result = series.result.isel(feature=is_shown)
        design = CurveDesign.pooled(series.result, clusters)
        single_models = list(ScoredPoints(result).single_models().values()) if each_model else []
        divisor = float(np.nanstd(result["baseline_prediction"].values) or 1) if is_scaled else 1.0
        for feature, local_effects in zip(
            names(result, "feature"), each_feature(result), strict=True
        ):
            for ensemble in design.ensembles[0]:
                curve, margins = local_effects.curve(ensemble), None
                if ci is not None:
                    margins, clusterings_of_band = design.band(curve, ci)
                    band_clusterings.append(clusterings_of_band)
                effect = Effect(
                    first_curve_number=first_curve_number,
                    edges=curve.edges,
                    classes=local_effects.class_names,
                    heights=curve.effect / divisor,
                    margins=None if margins is None else margins / divisor,
                    heights_by_model=[
                        local_effects.curve(model).effect / divisor for model in single_models
                    ],
                    feature_values=curve.values,
                )
                effects[feature].append(effect)
        first_curve_number += len(_output_names(series))
    return effects, band_clusterings


def _new_axes(panels: Sequence[CurvePanel]) -> list[Axes]:
    """Lay the panels out in a grid, and under it those whose classes need a whole row."""
    is_wide = [len(panel.classes) * CLASS_WIDTH > _NARROWEST_PANEL for panel in panels]
    narrow_panel_numbers = [number for number in range(len(panels)) if not is_wide[number]]
    column_count = canvas.column_count(
        max(len(narrow_panel_numbers), 1), 4 if len(narrow_panel_numbers) <= 24 else 8
    )
    panel_numbers_by_row = [
        narrow_panel_numbers[start : start + column_count]
        for start in range(0, len(narrow_panel_numbers), column_count)
    ]
    panel_numbers_by_row += [[number] for number in range(len(panels)) if is_wide[number]]

    most_classes = max(len(panel.classes) for panel in panels)
    width_that_fits_a_page = max(PAGE_WIDTH - _MARGIN, column_count * _NARROWEST_PANEL)
    grid_width = min(column_count * _PANEL_WIDTH, width_that_fits_a_page)
    width = max(grid_width, most_classes * CLASS_WIDTH, 4.2)
    room_for_names = sum(
        max(panels[number].extra_height for number in row) for row in panel_numbers_by_row
    )
    figure = canvas.new_figure(
        width + _MARGIN, max(len(panel_numbers_by_row), 1.5) * _PANEL_HEIGHT + room_for_names
    )
    grid = figure.add_gridspec(len(panel_numbers_by_row), column_count)
    ax_by_panel_number: dict[int, Axes] = {}
    for row, panel_numbers in enumerate(panel_numbers_by_row):
        for column, number in enumerate(panel_numbers):
            place = grid[row, :] if is_wide[number] else grid[row, column]
            ax_by_panel_number[number] = figure.add_subplot(
                place, sharey=next(iter(ax_by_panel_number.values()), None)
            )
            ax_by_panel_number[number].tick_params(labelleft=column == 0)
    return [ax_by_panel_number[number] for number in range(len(panels))]


def _set_shared_y_limits(axes: Sequence[Axes], panels: Sequence[CurvePanel]) -> bool:
    """Fit the panels' y axis to the curves, so that no wide band flattens them.

    Return whether any band is cut off.
    """
    heights = np.concatenate([panel.visible_heights(with_bands=False) for panel in panels])
    # Every y that is reached, flat.
    with_bands = np.concatenate([panel.visible_heights(with_bands=True) for panel in panels])
    if not heights.size:
        return False
    room_for_bands = _ROOM_FOR_BANDS * np.ptp(heights)
    low = max(with_bands.min(), heights.min() - room_for_bands)
    high = min(with_bands.max(), heights.max() + room_for_bands)
    y_range = (high - low) or 1
    rug_rows = max(len(panel.effects) for panel in panels)
    limits = [low - (0.06 + 0.03 * rug_rows) * y_range, high + 0.05 * y_range]
    if not axes[0].get_autoscaley_on():  # The user's axes share the scale of an earlier curve.
        limits += axes[0].get_ylim()
    axes[0].set_ylim(min(limits), max(limits))
    return bool(with_bands.min() < low or with_bands.max() > high)


def _effect_label(all_series: Sequence[Series], is_centred: bool) -> str:
    """Write the y label: an effect if the curves are centred, and else a mean prediction."""
    if differ_in_units(all_series):
        return f"{'Effect' if is_centred else 'Mean'} (SDs of each prediction)"
    output = re.sub(r", summed over \d+ classes", " of each class", output_of(all_series[0].result))
    return f"Effect on {output}" if is_centred else f"Mean {output.removeprefix('the ')}"


def _label_figure(
    figure: Figure,
    label: str,
    sentences: list[str],
    legend_entries: LegendEntries,
    display: DisplayOptions,
) -> None:
    """Add the label, caption and legend that all panels share, and the height that they need."""
    width, height = figure.get_figwidth() - _MARGIN, figure.get_figheight()
    figure.supylabel(canvas.wrapped(label, math.ceil(13 * height) + 8), **LABEL_STYLE)
    caption = display.caption_lines(sentences, width)
    canvas.add_figure_caption(figure, caption)
    legend_rows, legend_columns = canvas.legend_shape(legend_entries, width)
    if legend_entries:
        place = "outside upper center"
        canvas.add_legend(
            figure, legend_entries, loc=place, ncols=legend_columns, borderaxespad=0.5
        )
    figure.set_figheight(height + LINE_HEIGHT * (len(caption) + legend_rows + 1))
