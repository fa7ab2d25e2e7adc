"""Rank Shapley values: by their mean size, or by SAGE. Both are means of a term for each point."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, warn
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, deviation
from patchimp._report.kinds.kind import Facet, Importances, Kind
from patchimp._report.points import none_scored


class Terms:
    """Those of a result that has been narrowed to one metric and one target."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        self.result, self.is_sage = result, kind.uses_target(result)
        self.points = kind.scored_points(result)
        if self.is_sage and combine == "pooled" and self.points.scored.sum(axis=0).max() > 1:
            raise PatchimpError(
                "The SAGE of an ensemble does not follow from that of its members. Leave out "
                "`combine`, or run Shapley on one model that averages their predictions."
            )

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each feature's (model, draw, point, class) terms and (model, point, class) values."""
        cubes = by_feature(self.result, "sage" if self.is_sage else "absolute_attribution")
        for terms, values in zip(cubes, by_feature(self.result, "attribution"), strict=True):
            yield terms.reshape(*terms.shape[:3], -1), values.reshape(*values.shape[:2], -1)


def terms_of(ensemble: Ensemble, terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the (draw, row) terms of an ensemble's mean attribution, summed over classes."""
    if not ensemble.has_overlap:
        return ensemble.mean(terms, axis=1).sum(axis=-1)
    # Undo the jackknife, average the values that leave out each draw, and do it again.
    others = terms.shape[1] - 1
    without = ((others + 1) * np.abs(values[:, None]) - terms) / max(others, 1)
    without = np.abs(ensemble.mean(np.sign(values[:, None]) * without, axis=1))
    return ((others + 1) * np.abs(ensemble.mean(values, axis=0)) - others * without).sum(axis=-1)


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the numbers of each set of points, from one reading of the terms."""
    result, source = facet.result, Terms(facet.kind, facet.result, combine)
    singles = [source.points.single_models(mask) for mask in facet.masks]
    ensembles = [source.points.ensembles(mask, combine) for mask in facet.masks]
    if not any(singles):
        raise none_scored()
    shape = len(singles), *(result.sizes[name] for name in ("model", "feature", "draw"))
    of_models, of_family = np.full(shape, np.nan), np.full((shape[0], *shape[2:]), np.nan)
    for feature, (terms, values) in enumerate(source):
        for number, of_set in enumerate(ensembles):
            for model, single in singles[number].items():
                mean = terms_of(single, terms, values) @ single.row_shares
                of_models[number, model, feature] = mean
            if of_set:
                of_family[number, feature] = sum(
                    ensemble.share * (terms_of(ensemble, terms, values) @ ensemble.row_shares)
                    for ensemble in of_set
                )
    if shape[2] > 1 and not np.nan_to_num(of_models).any():
        warn("Every importance is 0, because the predictions do not change with these features.")
    return [
        _summarised(facet, mask, draws, mean)
        for mask, draws, mean in zip(facet.masks, of_models, of_family, strict=True)
    ]


def _summarised(facet: Facet, mask: np.ndarray, draws: np.ndarray, mean: np.ndarray) -> Importances:
    """``draws`` are (model, feature, draw), NaN for a model with no weight; ``mean`` has none."""
    result = facet.result.assign(importance=(("model", "feature", "draw"), draws))
    if (defined := ~np.isnan(draws[:, 0, 0])).any():
        draws = draws[defined]
    # Models share their draws, so the error is that of their mean.
    columns = {
        "importance": mean.mean(axis=1),
        "se_draws": deviation(mean, axis=1) / np.sqrt(mean.shape[1]),
        "sd_models": deviation(draws.mean(axis=2), axis=0),
    }
    return Importances(facet.kind.at_points(result, mask), columns)
