"""The words of a figure: what its axes measure, and the method and sample behind it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, listing
from patchimp._report.contents import method_words, names, output_of
from patchimp._report.kinds import kind_of
from patchimp._report.margins import SCOPE
from patchimp._report.metric_words import metric_in_words
from patchimp._report.plots.canvas import capitalised
from patchimp._report.plots.colours import percentage
from patchimp._report.plots.series import MOST_SERIES, Series, qualified
from patchimp._report.points import donor_labels, rows_in_sample, scored_points
from patchimp._report.tables import clusters_of

IN_SAMPLE = "In-sample: scored on training rows"
_MOST_FACTS = 3  # to list, where there are too many series to give each its own
_LONGEST_NAME_REPEATED = 16  # in letters; the legend has the names in full


def in_cells(cell_count: int) -> str:
    """Write a count such as "1 cell" or "1,200 cells"."""
    return "1 cell" if cell_count == 1 else f"{cell_count:,} cells"


def axis_label(all_series: Sequence[Series]) -> str:
    """Say what the importances measure, such as "Drop in concordance"."""
    return all_series[0].kind.axis_label(
        [series.result for series in all_series], all_series[0].is_relative
    )


def one_output(result: xr.Dataset) -> str:
    """Name a result's output, or refuse several classes, for a figure that has room for one."""
    if result.sizes.get("label", 1) > 1:
        raise PatchimpError(
            "Each class has attributions of its own. Pass `target` as one of "
            f"{listing(names(result, 'label'))}."
        )
    return output_of(result)


def source_of(result: xr.Dataset) -> str:
    """Name one family's method and sample, such as "Shapley, 8 draws. cnn: 72 points."."""
    family = names(result, "family")[0] if "family" in result.coords else ""
    source = f"{method_of(result).capitalize()}. {qualified(family, sample_of(result))}."
    return " ".join([source, *_error_sentences([result])])


def _error_sentences(results: Sequence[xr.Dataset]) -> list[str]:
    """Give a sentence on the largest relative error of some results' Shapley values, if any."""
    errors = [kind_of(result).relative_error(result) for result in results]
    known_errors = [error for error in errors if error is not None]
    if not known_errors or all(map(_is_exact, results)):  # as the method's name then says
        return []
    if max(known_errors) < 0.005:
        return ["Relative error of the values: under 1%."]
    bound = "up to " if len(known_errors) > 1 else ""
    return [f"Relative error of the values: {bound}{max(known_errors):.0%}."]


def description(all_series: Sequence[Series]) -> list[str]:
    """Return a caption's sentences on the method, sample, donors and baseline of the series.

    What the series share is said once. The result of a map holds only its means over an area.
    """
    results = [series.result for series in all_series]
    if not all_series[0].kind.has_points:
        sources = dict.fromkeys(sentence for means in results for sentence in map_source(means))
        return [*sources, "Means over the mapped area, weighted by area on the ground."]
    method = _once_or_by_series(all_series, lambda series: capitalised(method_of(series.result)))
    sample = sample_of(*results)
    family_names = {names(result, "family")[0] for result in results if "family" in result.coords}
    if len(family_names) > 1:
        sample += " for each family"
    sentences = [f"{method}.", f"{sample}.", *_donor_sentences(all_series)]
    sentences += _error_sentences(results)
    if "baseline" in all_series[0].table:
        if len(all_series) <= MOST_SERIES:
            baselines_text = _once_or_by_series(all_series, _baseline_text)
        else:
            baselines_text = _range_text(
                [series.table["baseline"].iloc[0] for series in all_series]
            )
        sentences.append(f"Baseline {metric_in_words(results)}: {baselines_text}.")
    return sentences


def map_source(maps: xr.Dataset) -> list[str]:
    """Give a map's method, its models and its measured error, as far as it still holds them."""
    method = capitalised(method_words(maps)) if "method" in maps.attrs else "Shapley values"
    model_count = len(json.loads(maps.attrs.get("routes", "{}")))
    sentences = [
        f"{method}; the mean of {model_count} models." if model_count > 1 else f"{method}."
    ]
    error = maps.attrs.get("error", np.nan)
    if error == 0 and "exact" not in method:
        sentences.append("The attributions are exact.")
    elif error > 0:
        sentences.append(f"Measured error of the attributions: {percentage(error)} of their size.")
    return sentences


def models_words(all_series: Sequence[Series]) -> str:
    """Say how the models of the series were put together."""
    if any(series.is_pooled for series in all_series):
        return "the models pooled"
    if any(has_folds(series.result) for series in all_series):
        return "all folds, with each point counted once"
    return "mean of the models"


def interval_words(all_series: Sequence[Series], ci: float) -> str:
    """Say what the intervals are about, and which clusters they took to be independent."""
    clusters = "; or ".join(clusters_of(series.table for series in all_series))
    return f"{100 * ci:g}% interval for {SCOPE}, from {clusters}"


def method_of(result: xr.Dataset) -> str:
    """Name the method with the draws that the result still has, such as "permutation, 5 draws"."""
    if "draw" not in result.coords:
        return method_words(result)
    if _is_exact(result):  # so that its draws played no part
        return re.sub(r"(, \d+ draws?)?$", ", exact", method_words(result), count=1)
    draw_count = result.sizes["draw"]
    return re.sub(
        r"\d+ draws?$", "1 draw" if draw_count == 1 else f"{draw_count} draws", method_words(result)
    )


def sample_of(*results: xr.Dataset) -> str:
    """Count the models and points of some results, such as "3 models, 60 to 72 points"."""
    n_models = [result.sizes["model"] for result in results]
    words = f"{_range_text([_count_points(result) for result in results], '{:,}'.format)} points"
    if max(n_models) > 1:
        words = f"{_range_text(n_models, '{:,}'.format)} models, {words}"
    if any(rows_in_sample(result) for result in results):
        words += " (in-sample)"
    return words


def in_sample_alert(all_series: Sequence[Series]) -> str:
    """Return a heading if skill was scored on training rows, and else "".

    What pushes a prediction is the same wherever the model was fitted, so that needs none.
    """
    for series in all_series:
        if series.kind.uses_target(series.result) and rows_in_sample(series.result):
            return IN_SAMPLE
    return ""


def _is_exact(result: xr.Dataset) -> bool:
    """Tell whether all of a result's Shapley values were computed exactly, and not sampled."""
    return "exact" in result.data_vars and bool(result["exact"].all())


def _count_points(result: xr.Dataset) -> int:
    """Count the points behind a result's numbers, even if it has lost their variables."""
    if "observed" not in result:
        return int(result["n_points"].max())
    return int(kind_of(result).counted_points(result).sum())


def has_folds(result: xr.Dataset) -> bool:
    """Return whether a result's models scored different points."""
    if "baseline_prediction" not in result:
        return False
    is_scored = scored_points(result)  # (model, point)
    return bool((is_scored != is_scored[0]).any())


class _DonorOrigins(NamedTuple):
    """Where the donors of a series' points came from."""

    has_other_fold: bool  # any was scored by another model, and not by the recipient's
    has_uncounted: bool  # any is not among the series' own points


def _donor_origins(series: Series) -> _DonorOrigins | None:
    """Tell whether any of a series' donors is from another fold, or is not a counted point.

    Return None if the result does not say.
    """
    # The labels are (model, draw, point).
    labels_of_donors, point_index = donor_labels(series.result), series.result.get_index("point")
    if (
        labels_of_donors is None
        or "baseline_prediction" not in series.result
        or not point_index.is_unique
    ):
        return None
    is_scored_by_model = scored_points(series.result)  # (model, point)
    is_scored = np.asarray(is_scored_by_model.any(axis=0))
    is_counted = is_scored & series.kind.counted_points(series.result)
    has_other_fold = has_uncounted = False
    for labels_of_model, is_in_fold in zip(labels_of_donors, is_scored_by_model, strict=True):
        donor_positions = point_index.get_indexer(
            pd.unique(labels_of_model[:, is_in_fold & is_counted].ravel())
        )
        # The others were dropped from the result, or never scored.
        donors_in_result = donor_positions[donor_positions >= 0]
        has_other_fold |= bool((is_scored[donors_in_result] & ~is_in_fold[donors_in_result]).any())
        has_uncounted |= (
            len(donors_in_result) < len(donor_positions) or not is_counted[donors_in_result].all()
        )
    return _DonorOrigins(has_other_fold, has_uncounted)


def _donor_sentences(all_series: Sequence[Series]) -> list[str]:
    """Say where the donors came from, if there are folds or they are not the points shown."""
    crosses_folds: set[bool] = set()  # the answers of the series that have folds
    has_other_donors = False
    for series in all_series:
        origins = _donor_origins(series)
        if origins is None:
            continue
        has_other_donors |= origins.has_uncounted
        if has_folds(series.result):
            crosses_folds.add(origins.has_other_fold)
    sentences = []
    if crosses_folds == {True}:
        sentences.append("Donors come from any fold.")
    elif crosses_folds == {False}:
        sentences.append("Donors come from each point's own fold.")
    elif crosses_folds:
        sentences.append("Donors cross folds in only some of the series.")
    if has_other_donors:
        sentences.append("Some donors are points that are not counted here.")
    return sentences


def _once_or_by_series(all_series: Sequence[Series], fact_of: Callable[[Series], str]) -> str:
    """State a fact once if all the series share it, and else for each of them."""
    facts = [fact_of(series) for series in all_series]
    distinct = list(dict.fromkeys(facts))
    if len(distinct) == 1:
        return facts[0]
    if len(all_series) > MOST_SERIES:
        listed = "; ".join(distinct[:_MOST_FACTS])
        return f"{listed}; and others" if len(distinct) > _MOST_FACTS else listed
    if max(len(series.name) for series in all_series) > _LONGEST_NAME_REPEATED:
        return "; ".join(facts) + " (in the legend's order)"
    return "; ".join(
        f"{fact} [{series.name}]" for series, fact in zip(all_series, facts, strict=True)
    )


def _baseline_text(series: Series) -> str:
    """Write a series' skill with nothing changed, and the range of its single models'."""
    skill = series.table["baseline"].iloc[0]
    if np.isnan(skill):
        return "undefined"
    overall = _rounded(skill)
    if series.is_pooled:
        return f"{overall} pooled"
    of_models = _range_text(series.result["baseline"].values)
    return overall if of_models in (overall, "nan") else f"{overall} ({of_models})"


def _rounded(number: float) -> str:
    """Write a number to three significant digits, or a large one in full."""
    return f"{number:,.0f}" if 100 <= np.abs(number) < 1e9 else f"{number:#.3g}"


def _range_text(numbers: ArrayLike, write: Callable[..., str] = _rounded) -> str:
    """Write the range of some numbers, such as "3 to 5", or one number if its ends read alike."""
    known = pd.Series(np.asarray(numbers)).dropna()
    low, high = write(known.min()), write(known.max())
    return low if low == high else f"{low} to {high}"
