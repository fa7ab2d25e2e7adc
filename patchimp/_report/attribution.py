"""Rank Shapley values: by their mean size, or by SAGE. Both are means of a term for each point."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, warn
from patchimp._report.facets import Facet, Importances, deviation
from patchimp._report.points import (
    at_points,
    counted_points,
    none_scored,
    scored_points,
    votes,
)
from patchimp._report.predictions import by_feature
from patchimp._report.selection import names


class Terms:
    """Those of a result that has been narrowed to one metric and one target."""

    def __init__(self, result: xr.Dataset, combine: str = "mean") -> None:
        self.result, self.is_sage = result, names(result, "metric") != ["attribution"]
        self.scored, self.votes = scored_points(result), votes(result)
        counts = self.scored & counted_points(result)
        self.weights = np.where(counts, result.variables["weight"].values, 0.0)  # (model, point)
        self.is_pooled = combine == "pooled" and len(counts) > 1
        self.is_ensemble = self.is_pooled and counts.sum(axis=0).max() > 1
        if self.is_ensemble and self.is_sage:
            raise PatchimpError(
                "The SAGE of an ensemble does not follow from that of its members. Leave out "
                "`combine`, or run Shapley on one model that averages their predictions."
            )

    def sets(self, mask: np.ndarray, pooled: bool) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Of each model with points in a mask, or of the pool: its number, rows and shares."""
        weights = self.weights.max(axis=0, keepdims=True) if pooled else self.weights
        rows = [np.flatnonzero(mask & (own > 0)) for own in weights]
        return [
            (number, own, weights[number, own] / weights[number, own].sum())
            for number, own in enumerate(rows)
            if own.size
        ]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each feature's (model, draw, point, class) terms and (model, point, class) values."""
        cubes = by_feature(self.result, "sage" if self.is_sage else "absolute_attribution")
        for terms, values in zip(cubes, by_feature(self.result, "attribution"), strict=True):
            yield terms.reshape(*terms.shape[:3], -1), values.reshape(*values.shape[:2], -1)

    def pooled(self, terms: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The terms of the models' mean attribution, as those of one model."""
        if not self.is_ensemble:
            return np.nansum(terms, axis=0, keepdims=True)
        # Undo the jackknife, average the values that leave out each draw, and do it again.
        others = terms.shape[1] - 1
        without = ((others + 1) * np.abs(values[:, None]) - terms) / max(others, 1)
        without = np.abs(self.mean_of_models(np.sign(values[:, None]) * without))
        return ((others + 1) * np.abs(self.mean_of_models(values[:, None])) - others * without)[
            None
        ]

    def mean_of_models(self, values: np.ndarray) -> np.ndarray:
        """Of (model, ..., point, class), at each point over those that scored it; else 0."""
        return np.einsum("m...pc,mp->...pc", np.nan_to_num(values), self.votes)


def importances(facet: Facet, combine: str) -> list[Importances]:
    """For each of the facet's sets of points, from one reading of the terms."""
    result, terms = facet.result, Terms(facet.result, combine)
    alone = [terms.sets(mask, pooled=False) for mask in facet.masks]
    together = [terms.sets(mask, pooled=True) if terms.is_pooled else [] for mask in facet.masks]
    if not any(alone):
        raise none_scored()
    shape = len(alone), *(result.sizes[name] for name in ("model", "feature", "draw"))
    of_models, of_pool = np.full(shape, np.nan), np.full((shape[0], 1, *shape[2:]), np.nan)
    for feature, (own, values) in enumerate(terms):
        _fill(of_models[:, :, feature], own, alone)
        if terms.is_pooled:
            _fill(of_pool[:, :, feature], terms.pooled(own, values), together)
    if shape[2] > 1 and not np.nan_to_num(of_models).any():
        warn("Every importance is 0, because the predictions do not change with these features.")
    return [
        _summarised(result, mask, own, pool if terms.is_pooled else None)
        for mask, own, pool in zip(facet.masks, of_models, of_pool, strict=True)
    ]


def _fill(means: np.ndarray, terms: np.ndarray, sets: list[Any]) -> None:
    """The (set, model, draw) means of one feature's terms, summed over classes."""
    terms = terms.sum(axis=-1)
    for own, of_set in zip(means, sets, strict=True):
        for model, rows, shares in of_set:
            own[model] = terms[model].take(rows, axis=1) @ shares


def _summarised(
    result: xr.Dataset, mask: np.ndarray, draws: np.ndarray, pooled: np.ndarray | None
) -> Importances:
    """``draws`` are (model, feature, draw), and NaN for a model with no weight here."""
    result = result.assign(importance=(("model", "feature", "draw"), draws))
    if (defined := ~np.isnan(draws[:, 0, 0])).any():
        draws = draws[defined]
    # Models share their draws, so the error is that of their mean.
    mean = draws.mean(axis=0) if pooled is None else pooled[0]
    columns = {
        "importance": mean.mean(axis=1),
        "se_draws": deviation(mean, axis=1) / np.sqrt(mean.shape[1]),
        "sd_models": deviation(draws.mean(axis=2), axis=0),
    }
    return Importances(at_points(result, mask), columns)
