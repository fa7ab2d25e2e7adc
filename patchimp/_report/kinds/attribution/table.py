"""Rank Shapley values: by their mean size, or by SAGE. Both are means of one number per point."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, ScoredPoints, sample_sd
from patchimp._report.kinds.explanation import warn_if_all_zero
from patchimp._report.kinds.kind import Facet, Importances, Kind
from patchimp._report.points import none_scored


class FeatureContributions(NamedTuple):
    """What a result holds of one feature."""

    contributions: np.ndarray  # (model, draw, point, class): of the mean size, or of SAGE
    shapley_values: np.ndarray  # (model, point, class)
    # (model, point, class) `background_effect`, where an interval for sums of trees needs it.
    background_effects: np.ndarray | None = None

    def at_rows(self, ensemble: Ensemble) -> np.ndarray:
        """Return each (draw, row) contribution to an ensemble's importance, summed over classes.

        ``self.contributions`` is (model, draw, point, class). If several members scored a row, the
        absolute value must be taken after their mean, so the contributions are made anew.
        """
        if not ensemble.has_overlap:
            return ensemble.mean(self.contributions, axis=1).sum(axis=-1)
        # Each is a pseudo-value: draws * |value| - (draws - 1) * |value without the draw|.
        # Solve for the last, average the models' values, and form the pseudo-values again.
        draw_count = self.contributions.shape[1]
        values = self.shapley_values[:, None]
        absolute_without_draw = (draw_count * np.abs(values) - self.contributions) / max(
            draw_count - 1, 1
        )
        mean_without_draw = ensemble.mean(np.sign(values) * absolute_without_draw, axis=1)
        mean = ensemble.mean(self.shapley_values, axis=0)
        return (draw_count * np.abs(mean) - (draw_count - 1) * np.abs(mean_without_draw)).sum(
            axis=-1
        )

    def importance(self, ensemble: Ensemble) -> np.ndarray:
        """Return an ensemble's importance in each draw."""
        return self.at_rows(ensemble) @ ensemble.row_fractions


def each_feature(kind: Kind, result: xr.Dataset) -> Iterator[FeatureContributions]:
    """Yield each feature's Shapley values, and each point's contribution to its importance.

    The result has been narrowed to one metric and one target. The importance is SAGE if the metric
    uses the target, and else the mean absolute value.
    """
    all_contributions = by_feature(
        result, "sage" if kind.uses_target(result) else "absolute_attribution"
    )
    for contributions, values in zip(
        all_contributions, by_feature(result, "attribution"), strict=True
    ):
        yield FeatureContributions(
            contributions.reshape(*contributions.shape[:3], -1),
            values.reshape(*values.shape[:2], -1),
        )


def points_to_combine(kind: Kind, result: xr.Dataset, combine: str) -> ScoredPoints:
    """Return which models scored which points, unless they cannot be combined in this way."""
    points = kind.scored_points(result)
    has_overlap = points.is_scored.sum(axis=0).max() > 1
    if kind.uses_target(result) and combine == "pooled" and has_overlap:
        raise PatchimpError(
            "The SAGE of an ensemble does not follow from that of its members. Leave out "
            "`combine`, or run Shapley on one model that averages their predictions."
        )
    return points


def has_relative_error(kind: Kind, result: xr.Dataset) -> bool:
    """Return whether a result is ranked by Shapley values, and holds their standard errors."""
    return not kind.uses_target(result) and "attribution_se" in result


def relative_errors(
    result: xr.Dataset, points: ScoredPoints, masks: Sequence[np.ndarray | bool]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Shapley values' root mean square standard error, over their root mean square.

    The first array is by (mask, feature). The second is by mask, for all features together.
    """
    weights = np.array([points.weights * mask for mask in masks])  # (mask, point)

    def sums_of_squares(variable: str) -> np.ndarray:
        """Sum a variable's weighted squares over models, points and classes: (mask, feature)."""
        by_point = []
        for values in by_feature(result, variable):
            squares = (
                np.square(values, dtype=float).reshape(*points.is_scored.shape, -1).sum(axis=2)
            )
            by_point.append(squares.sum(axis=0, where=points.is_scored))
        return np.nan_to_num(weights) @ np.transpose(by_point)

    def root_of_ratio(errors: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the root of one sum of squares over another, or 0 where the second is 0."""
        return np.sqrt(errors / np.where(values > 0, values, np.inf))

    errors, values = sums_of_squares("attribution_se"), sums_of_squares("attribution")
    return root_of_ratio(errors, values), root_of_ratio(errors.sum(axis=1), values.sum(axis=1))


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the mean absolute Shapley values or SAGE, for each of a facet's sets of points.

    The result is read once for all the sets.
    """
    kind, result, masks = facet.kind, facet.result, facet.point_masks
    points = points_to_combine(kind, result, combine)
    single_models_by_mask = [points.single_models(mask) for mask in masks]
    ensembles_by_mask = [points.ensembles(mask, combine) for mask in masks]
    if not any(single_models_by_mask):
        raise none_scored()

    n_models, n_features, n_draws = (result.sizes[name] for name in ("model", "feature", "draw"))
    model_importances = np.full((len(masks), n_models, n_features, n_draws), np.nan)
    family_importances = np.full((len(masks), n_features, n_draws), np.nan)
    for feature, contributions in enumerate(each_feature(kind, result)):
        for mask_number, ensembles in enumerate(ensembles_by_mask):
            for model, single_model in single_models_by_mask[mask_number].items():
                model_importances[mask_number, model, feature] = contributions.importance(
                    single_model
                )
            if ensembles:
                family_importances[mask_number, feature] = sum(
                    ensemble.weight_in_mean * contributions.importance(ensemble)
                    for ensemble in ensembles
                )
    warn_if_all_zero(result, model_importances)

    by_mask = [
        _summarised(facet, mask, model_importances[mask_number], family_importances[mask_number])
        for mask_number, mask in enumerate(masks)
    ]
    if has_relative_error(kind, result):
        errors_by_mask, _ = relative_errors(result, points, masks)
        for measured, errors in zip(by_mask, errors_by_mask, strict=True):
            measured.columns["relative_error"] = errors
    return by_mask


def _summarised(
    facet: Facet, mask: np.ndarray, of_models: np.ndarray, of_family: np.ndarray
) -> Importances:
    """Make the table's columns for the points in a mask.

    ``of_models`` holds (model, feature, draw) importances, NaN for a model that has no weight in
    the mask. ``of_family`` holds the (feature, draw) importances of all the models together.
    """
    result = facet.result.assign(importance=(("model", "feature", "draw"), of_models))
    has_points = ~np.isnan(of_models).all(axis=(1, 2))
    if has_points.any():
        of_models = of_models[has_points]
    # Models share their draws, so the error is that of their mean.
    columns = {
        "importance": of_family.mean(axis=1),
        "se_draws": sample_sd(of_family, axis=1) / np.sqrt(result.sizes["draw"]),
        "sd_models": sample_sd(of_models.mean(axis=2), axis=0),
    }
    return Importances(facet.kind.at_points(result, mask), columns)
