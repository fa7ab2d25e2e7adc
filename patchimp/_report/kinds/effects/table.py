"""Make the curves of an `Effects` result again from its points, and rank them by their spread."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from patchimp._core.errors import warn
from patchimp._methods.effects.curve import Curve
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, ScoredPoints, deviation, mean_by_share
from patchimp._report.kinds.kind import Facet, Importances
from patchimp._report.points import none_scored


@dataclass(frozen=True)
class LocalEffects:
    """What each model does to one feature at each point."""

    edges: np.ndarray
    labels: list[str]  # of its classes, if it has any
    values: np.ndarray  # (point,)
    local: np.ndarray  # (model, term, point, output)

    def curve(self, ensemble: Ensemble) -> Curve:
        """Return the curve of an ensemble's mean, over its points."""
        weights, local = np.zeros(len(self.values)), np.zeros_like(self.local[0])
        weights[ensemble.rows] = ensemble.weights
        local[:, ensemble.rows] = ensemble.mean(self.local, axis=1)
        return Curve(self.edges, bool(self.labels), self.values, weights, local)


def each_feature(result: xr.Dataset) -> Iterator[LocalEffects]:
    """Yield the local effects of a result that has been narrowed to one target."""
    held = result.variables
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
        yield LocalEffects(edges, words, values, local.reshape(*local.shape[:3], -1))


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the numbers of each set of points, from one reading of the local effects."""
    result, scored = facet.result, ScoredPoints(facet.result)
    singles = [scored.single_models(mask) for mask in facet.masks]
    ensembles = [scored.ensembles(mask, combine) for mask in facet.masks]
    if not any(singles):
        raise none_scored()
    of_models = np.full((len(singles), result.sizes["model"], result.sizes["feature"]), np.nan)
    importance = of_models[:, 0].copy()
    for feature, effects in enumerate(each_feature(result)):
        for number, of_set in enumerate(ensembles):
            for model, single in singles[number].items():
                of_models[number, model, feature] = effects.curve(single).spread
            if len(singles[number]) == 1:
                importance[number, feature] = of_models[number, model, feature]
            elif of_set:
                spreads = np.array([effects.curve(ensemble).spread for ensemble in of_set])
                shares = [ensemble.share for ensemble in of_set]
                importance[number, feature] = mean_by_share(spreads, shares)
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
        found.append(Importances(facet.kind.at_points(narrowed, mask), columns))
    return found
