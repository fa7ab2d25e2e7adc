"""Make the curves of an `Effects` result again from its points, and rank them by their spread."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from patchimp._core.errors import warn
from patchimp._methods.effects.curve import Curve
from patchimp._report.facets import Facet, Importances, deviation
from patchimp._report.points import at_points, none_scored, scored_points, votes
from patchimp._report.predictions import by_feature


@dataclass(frozen=True)
class LocalEffects:
    """Of one feature."""

    edges: np.ndarray
    labels: list[str]  # of its classes, if it has any
    values: np.ndarray  # (point,)
    local: np.ndarray  # (model, term, point, output)
    weights: np.ndarray  # (model, point); 0 where a model scored none
    votes: np.ndarray  # (model, point)

    def curves(self, mask: np.ndarray | bool = True, pooled: bool = False) -> list[Curve]:
        """Of each model with points in a mask, or of their mean at each point."""
        local, weights = self.local, self.weights * mask
        if pooled and len(local) > 1:
            local = np.einsum("mtpo,mp->tpo", np.nan_to_num(local), self.votes)
            local, weights = local[None], weights.max(axis=0, keepdims=True)
        return [
            Curve(self.edges, bool(self.labels), self.values, own, terms)
            for terms, own in zip(local, weights, strict=True)
            if own.any()
        ]


def each_feature(result: xr.Dataset) -> Iterator[LocalEffects]:
    """Of a result that has been narrowed to one target."""
    held, weights, shares = result.variables, point_weights(result), votes(result)
    for number, steps in enumerate(by_feature(result, "local_effect")):
        edges, labels, values, first = (
            held[name].isel(feature=number).values
            for name in ("edge_value", "edge_label", "feature_value", "first_level")
        )
        edges, local = edges[~np.isnan(edges)], steps[:, None]
        if first >= 0:
            classes = held["class_effect"].isel(level=slice(int(first), int(first) + len(edges)))
            local = classes.transpose("model", "level", "point", ...).values
        words = [str(label) for label in labels[: len(edges) * (first >= 0)]]
        local = local.reshape(*local.shape[:3], -1)
        yield LocalEffects(edges, words, values, local, weights, shares)


def point_weights(result: xr.Dataset) -> np.ndarray:
    """Shaped (model, point); 0 where a model scored none."""
    return np.where(scored_points(result), np.nan_to_num(result.variables["weight"].values), 0)


def importances(facet: Facet, combine: str) -> list[Importances]:
    """For each of the facet's sets of points, from one reading of the local effects."""
    result, weights = facet.result, point_weights(facet.result)
    if not any((weights * mask).any() for mask in facet.masks):
        raise none_scored()
    of_models = np.full((len(facet.masks), len(weights), result.sizes["feature"]), np.nan)
    importance = of_models[:, 0].copy()
    for feature, own in enumerate(each_feature(result)):
        for number, mask in enumerate(facet.masks):
            if spreads := [curve.spread for curve in own.curves(mask)]:
                of_models[number, (weights * mask).any(axis=1), feature] = spreads
                pooled = combine == "pooled" and own.curves(mask, pooled=True)
                importance[number, feature] = pooled[0].spread if pooled else np.mean(spreads)
    if result.sizes["feature"] > 1 and not np.nan_to_num(importance).any():
        warn("Every importance is 0, because the predictions do not change with these features.")
    found = []
    for mask, models, mean in zip(facet.masks, of_models, importance, strict=True):
        narrowed = result.assign(importance=(("model", "feature", "draw"), models[..., None]))
        defined = models[~np.isnan(models[:, 0])]
        columns = {
            "importance": mean,
            "sd_models": deviation(defined if len(defined) else models, 0),
        }
        found.append(Importances(at_points(narrowed, mask), columns))
    return found
