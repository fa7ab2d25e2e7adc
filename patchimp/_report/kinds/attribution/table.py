"""Rank Shapley values: by their mean size, or by SAGE. Both are means of a term for each point."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, ScoredPoints, deviation
from patchimp._report.kinds.explanation import warn_if_all_zero
from patchimp._report.kinds.kind import Facet, Importances, Kind
from patchimp._report.points import none_scored


class FeatureTerms(NamedTuple):
    """What a result holds of one feature."""

    terms: np.ndarray  # (model, draw, point, class): of the mean size, or of SAGE
    values: np.ndarray  # (model, point, class) Shapley values
    # (model, point, class) `background_effect`, where an interval for sums of trees needs it.
    effects: np.ndarray | None = None

    def of(self, ensemble: Ensemble) -> np.ndarray:
        """Return the (draw, row) terms of an ensemble's mean attribution, summed over classes."""
        if not ensemble.has_overlap:
            return ensemble.mean(self.terms, axis=1).sum(axis=-1)
        # The terms are a jackknife's. Undo it, average the models' values, and do it again.
        draws = self.terms.shape[1]
        values = self.values[:, None]
        sizes_without_draw = (draws * np.abs(values) - self.terms) / max(draws - 1, 1)
        mean_without_draw = ensemble.mean(np.sign(values) * sizes_without_draw, axis=1)
        mean = ensemble.mean(self.values, axis=0)
        return (draws * np.abs(mean) - (draws - 1) * np.abs(mean_without_draw)).sum(axis=-1)

    def importance(self, ensemble: Ensemble) -> np.ndarray:
        """Return an ensemble's importance in each draw."""
        return self.of(ensemble) @ ensemble.row_shares


def each_feature(kind: Kind, result: xr.Dataset) -> Iterator[FeatureTerms]:
    """Yield the terms of a result that has been narrowed to one metric and one target."""
    all_terms = by_feature(result, "sage" if kind.uses_target(result) else "absolute_attribution")
    for terms, values in zip(all_terms, by_feature(result, "attribution"), strict=True):
        yield FeatureTerms(
            terms.reshape(*terms.shape[:3], -1), values.reshape(*values.shape[:2], -1)
        )


def points_to_combine(kind: Kind, result: xr.Dataset, combine: str) -> ScoredPoints:
    """Return which models scored which points, unless they cannot be combined in this way."""
    points = kind.scored_points(result)
    has_overlap = points.scored.sum(axis=0).max() > 1
    if kind.uses_target(result) and combine == "pooled" and has_overlap:
        raise PatchimpError(
            "The SAGE of an ensemble does not follow from that of its members. Leave out "
            "`combine`, or run Shapley on one model that averages their predictions."
        )
    return points


def has_relative_error(kind: Kind, result: xr.Dataset) -> bool:
    """Return whether a result is ranked by its values, and still holds their standard errors."""
    return not kind.uses_target(result) and "attribution_se" in result


def relative_errors(
    result: xr.Dataset, points: ScoredPoints, masks: Sequence[np.ndarray | bool]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values' root mean square standard error, over their root mean square.

    The first array is by (mask, feature). The second is by mask, for all features together.
    """
    weights = np.array([points.weights * mask for mask in masks])  # (mask, point)

    def sums_of_squares(variable: str) -> np.ndarray:
        by_point = []
        for values in by_feature(result, variable):
            squares = np.square(values, dtype=float).reshape(*points.scored.shape, -1).sum(axis=2)
            by_point.append(squares.sum(axis=0, where=points.scored))
        return np.nan_to_num(weights) @ np.transpose(by_point)

    def root_of_ratio(errors: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.sqrt(errors / np.where(values > 0, values, np.inf))

    errors, values = sums_of_squares("attribution_se"), sums_of_squares("attribution")
    return root_of_ratio(errors, values), root_of_ratio(errors.sum(axis=1), values.sum(axis=1))


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the numbers of each set of points, from one reading of the terms."""
    kind, result, masks = facet.kind, facet.result, facet.masks
    points = points_to_combine(kind, result, combine)
    singles_by_mask = [points.single_models(mask) for mask in masks]
    ensembles_by_mask = [points.ensembles(mask, combine) for mask in masks]
    if not any(singles_by_mask):
        raise none_scored()

    models, features, draws = (result.sizes[name] for name in ("model", "feature", "draw"))
    of_models = np.full((len(masks), models, features, draws), np.nan)
    of_family = np.full((len(masks), features, draws), np.nan)
    for feature, terms in enumerate(each_feature(kind, result)):
        for part, ensembles in enumerate(ensembles_by_mask):
            for model, single in singles_by_mask[part].items():
                of_models[part, model, feature] = terms.importance(single)
            if ensembles:
                of_family[part, feature] = sum(
                    ensemble.share * terms.importance(ensemble) for ensemble in ensembles
                )
    warn_if_all_zero(result, of_models)

    by_mask = [
        _summarised(facet, mask, of_models[part], of_family[part])
        for part, mask in enumerate(masks)
    ]
    if has_relative_error(kind, result):
        errors_by_mask, _ = relative_errors(result, points, masks)
        for measured, errors in zip(by_mask, errors_by_mask, strict=True):
            measured.columns["relative_error"] = errors
    return by_mask


def _summarised(
    facet: Facet, mask: np.ndarray, of_models: np.ndarray, of_family: np.ndarray
) -> Importances:
    """Make one mask's columns from its (model, feature, draw) and (feature, draw) importances.

    A model that has no weight in the mask has NaN.
    """
    result = facet.result.assign(importance=(("model", "feature", "draw"), of_models))
    has_points = ~np.isnan(of_models).all(axis=(1, 2))
    if has_points.any():
        of_models = of_models[has_points]
    # Models share their draws, so the error is that of their mean.
    columns = {
        "importance": of_family.mean(axis=1),
        "se_draws": deviation(of_family, axis=1) / np.sqrt(result.sizes["draw"]),
        "sd_models": deviation(of_models.mean(axis=2), axis=0),
    }
    return Importances(facet.kind.at_points(result, mask), columns)
