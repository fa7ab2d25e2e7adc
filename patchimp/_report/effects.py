"""Make the curves of an `Effects` result again from its points, and rank them by their spread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, warn
from patchimp._core.strata import Within
from patchimp._methods.effects.curve import Curve
from patchimp._report.clusters import Clustering, Clusters, too_few
from patchimp._report.margins import Margins, degrees_of_freedom, margins_of, widest
from patchimp._report.parts import Part, Scores, at_points, deviation, scored_points, votes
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
    held, weights, shares = result.variables, _weights(result), votes(result)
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


def _weights(result: xr.Dataset) -> np.ndarray:
    return np.where(scored_points(result), np.nan_to_num(result.variables["weight"].values), 0)


def scores(part: Part, combine: str) -> list[Scores]:
    """For each of the part's sets of points, from one reading of the local effects."""
    result, weights = part.result, _weights(part.result)
    if not any((weights * mask).any() for mask in part.masks):
        raise PatchimpError("None of these points was scored. Widen the selection.")
    of_models = np.full((len(part.masks), len(weights), result.sizes["feature"]), np.nan)
    importance = of_models[:, 0].copy()
    for feature, own in enumerate(each_feature(result)):
        for number, mask in enumerate(part.masks):
            if spreads := [curve.spread for curve in own.curves(mask)]:
                of_models[number, (weights * mask).any(axis=1), feature] = spreads
                pooled = combine == "pooled" and own.curves(mask, pooled=True)
                importance[number, feature] = pooled[0].spread if pooled else np.mean(spreads)
    if result.sizes["feature"] > 1 and not np.nan_to_num(importance).any():
        warn("Every importance is 0, because the predictions do not change with these features.")
    found = []
    for mask, models, mean in zip(part.masks, of_models, importance, strict=True):
        narrowed = result.assign(importance=(("model", "feature", "draw"), models[..., None]))
        defined = models[~np.isnan(models[:, 0])]
        columns = {
            "importance": mean,
            "sd_models": deviation(defined if len(defined) else models, 0),
        }
        found.append(Scores(at_points(narrowed, mask), columns))
    return found


class Design:
    """The clusters behind the intervals at some points."""

    def __init__(self, known: Clusters, weights: np.ndarray, **choice: Any) -> None:
        """``weights`` has a row for each set of points that must outlast any one cluster.

        ``choice`` picks a feature's `curves`.
        """
        self._choice = choice
        self.weights = weights[weights.any(axis=1)]
        finest = known.finest(used := self.weights.sum(axis=0) > 0)
        self.is_possible = bool(used.any()) and self._allows(finest.numbers)
        self.clusterings: list[Clustering] = [finest]
        self.clusterings += known.spatial(used, self._allows) if self.is_possible else []

    @classmethod
    def pooled(cls, result: xr.Dataset, clusters: Within) -> "Design":
        return cls(Clusters(result, clusters), _weights(result).max(axis=0, keepdims=True))

    def _allows(self, numbers: np.ndarray) -> bool:
        return all(np.ptp(numbers[own > 0]) > 0 for own in self.weights)

    def doubt(self) -> str | None:
        numbers = self.clusterings[0].numbers
        return too_few(numbers[numbers >= 0], self.weights.max(axis=0)[numbers >= 0], None)

    def band(self, curve: Curve, ci: float) -> tuple[np.ndarray, Sequence[Clustering]]:
        """A curve's (edge, output) margins, and the clusterings that came into them."""
        variances = np.stack([curve.variance(one.numbers) for one in self.clusterings], axis=-1)
        freedom = [max(min(one.size - 1, curve.freedom), 1) for one in self.clusterings]
        spreads = np.stack(np.broadcast_arrays(variances, freedom), axis=-1)
        widths, tried = widest(np.nan_to_num(spreads).reshape(-1, len(freedom), 2), ci)
        widths = np.where(np.isnan(variances[..., 0]), np.nan, widths.reshape(curve.effect.shape))
        return widths, self.clusterings[:tried]

    def spread(self, feature: Sequence[Any]) -> list[tuple[float, float]]:
        """Of the first curves' mean spread, less any second's: variance and degrees of freedom."""
        curves, found = [own.curves(**self._choice) for own in feature], []
        for one in self.clusterings:
            moves: Any = sum(
                sign * curve.moves_of_spread(one.numbers, one.size) / len(own)
                for sign, own in zip((1, -1), curves, strict=False)
                for curve in own
            )
            found.append(((one.size - 1) * moves.var(), degrees_of_freedom(moves)))
        return found


def margins(
    part: Part, ci: float, clusters: Within, combine: str, minus: xr.Dataset | None = None
) -> list[Margins]:
    """For each of the part's sets of points; with ``minus``, those of the difference from it."""
    results = [one for one in (part.result, minus) if one is not None]
    if not part.result.get_index("point").is_unique:
        raise PatchimpError(
            "No valid interval is known for a result that repeats points. Select each once."
        )
    pooled, known = combine == "pooled", Clusters(part.result, clusters)
    weights = [own.max(axis=0, keepdims=True) if pooled else own for own in map(_weights, results)]
    designs: list[Design | None] = []
    for mask in part.masks:
        design = Design(known, np.vstack(weights) * mask, mask=mask, pooled=pooled)
        has_points = all((own * mask).any() for own in weights)
        designs.append(design if design.is_possible and has_points else None)
    features = zip(*map(each_feature, results), strict=True)
    return margins_of(part, designs, features, ci, combine)
