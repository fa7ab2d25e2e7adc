"""Rank pairs by half the root mean square of their departures."""

import numpy as np

from patchimp._report.contents import by_feature, names
from patchimp._report.ensembles import Ensemble, sample_sd
from patchimp._report.kinds.kind import Facet, Importances
from patchimp._report.points import none_scored


def squared_half_departures(ensemble: Ensemble, departures: np.ndarray) -> np.ndarray:
    """Return the (draw, row) values whose mean is an ensemble's squared interaction.

    ``departures`` are those of two features, as (model, draw, point[, class]). Classes are summed.
    An interaction is half their root mean square, so the squares are divided by 4.
    """
    of_ensemble = ensemble.mean(departures, axis=1)
    squares = np.square(of_ensemble, dtype=float).reshape(*of_ensemble.shape[:2], -1)
    return squares.sum(axis=2) / 4


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the interaction of each pair of features, for each of the facet's sets of points."""
    result, points = facet.result, facet.kind.scored_points(facet.result)
    single_models_by_mask = [points.single_models(mask) for mask in facet.point_masks]
    ensembles_by_mask = [points.ensembles(mask, combine) for mask in facet.point_masks]
    if not any(single_models_by_mask):
        raise none_scored()

    shape = len(facet.point_masks), result.sizes["feature"]
    family_importances = np.full(shape, np.nan)  # (set of points, pair)
    by_model = np.full((*shape, result.sizes["model"]), np.nan)
    for pair, departures in enumerate(by_feature(result, "departure")):
        for mask_number, ensembles_of_mask in enumerate(ensembles_by_mask):
            if ensembles_of_mask:
                parts = [
                    ensemble.weight_in_mean * _interaction(ensemble, departures)
                    for ensemble in ensembles_of_mask
                ]
                family_importances[mask_number, pair] = sum(parts)
            for model, single_model in single_models_by_mask[mask_number].items():
                by_model[mask_number, pair, model] = _interaction(single_model, departures)

    measured = []
    for mask_number, mask in enumerate(facet.point_masks):
        of_models = by_model[mask_number].T  # (model, pair)
        columns = {
            "importance": family_importances[mask_number],
            "first": names(result, "pair_first"),
            "second": names(result, "pair_second"),
            "sd_models": sample_sd(
                of_models[list(single_models_by_mask[mask_number]) or [0]], axis=0
            ),
        }
        # A root mean square is no mean over the draws, so they are taken as one.
        at_points = facet.kind.at_points(
            result.assign(importance=(("model", "feature"), of_models)), mask
        )
        at_points = at_points.drop_dims("draw")
        at_points["importance"] = at_points["importance"].expand_dims("draw", axis=-1)
        measured.append(Importances(at_points, columns))
    return measured


def _interaction(ensemble: Ensemble, departures: np.ndarray) -> float:
    """Return an ensemble's interaction, from two features' (model, draw, point) departures."""
    return np.sqrt(
        squared_half_departures(ensemble, departures).mean(axis=0) @ ensemble.row_fractions
    )
