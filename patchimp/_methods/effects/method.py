"""Which way does a feature push the prediction, and over what range?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import whole_number
from patchimp._core.strata import locations
from patchimp._inputs.pool import Pool
from patchimp._methods.donors import Donors
from patchimp._methods.effects.curve import Curve
from patchimp._methods.effects.grids import MOST_EDGES, ValueGrids
from patchimp._methods.method import Method
from patchimp._methods.question import Question, Reduced, Slab, Variables
from patchimp._methods.study import Study


@dataclass(frozen=True, kw_only=True, eq=False)
class Effects(Method):
    """Which way does each feature act, and over what range?

    The curves are accumulated local effects. Each point's whole patch is shifted until its centre
    is at either edge of its bin, so the model sees only values near those that occur. A
    categorical layer becomes each of its classes in turn. No target is needed.

    Parameters
    ----------
    bins
        The most bins for a feature. They hold equal shares of the points' weight.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame({"slope": [1, 2, 3, 4], "clay": [20, 10, 30, 10]})
    >>> result = pi.importance(lambda t: t["slope"] ** 2 + t["clay"], table, pi.Effects())
    >>> result["effect"].sel(feature="slope").values
    array([[-6.5, -3.5,  1.5,  8.5]])
    """

    bins: int = 20

    def __post_init__(self) -> None:
        self._set("bins", whole_number("bins", self.bins, 1, MOST_EDGES))

    @property
    def needs_target(self) -> bool:
        return False

    def question(self, study: Study) -> Question:
        return _LocalEffects(self, study)

    def _title(self) -> str:
        return f"accumulated local effects, {self.bins} bin{'s' * (self.bins > 1)}"


class _LocalEffects(Question):
    """The cases are the baseline, each feature's step across a bin, and each class's change."""

    ranked_by = "effect"
    result_kind = "effects"

    def __init__(self, method: Effects, study: Study) -> None:
        super().__init__(method, study)
        self.grids, self.points = ValueGrids(study, method.bins), study.points
        self.sites = locations(study.store)[study.points]
        grids = self.grids.of
        self.stepped = [n for n, own in enumerate(grids) if len(own.edges) > 1 and not own.labels]
        self.class_counts = np.array([len(own.labels) for own in grids])
        self.first_level = self.class_counts.cumsum() - self.class_counts

    @property
    def cases(self) -> int:
        return 1 + len(self.names) + int(self.class_counts.sum())

    @property
    def predictions(self) -> int:
        return 1 + 2 * len(self.stepped) + int(self.class_counts.sum())

    def donors(self, rows: np.ndarray) -> Donors:
        return Donors.none(rows)

    def _levels(self, feature: int) -> slice:
        first = 1 + len(self.names) + self.first_level[feature]
        return slice(first, first + self.class_counts[feature])

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        runner, size = self.runners[model], len(pool.rows)
        cases = np.zeros((self.cases, size, runner.bound.outputs.width), runner.reference.dtype)

        def swapped(values: Any, donors: np.ndarray, features: Any) -> np.ndarray:
            found = runner.predict(pool.donated_by(values, donors), [(n,) for n in features])
            cases[0] = found[0]
            return found[1:].reshape(len(features), len(donors), *found.shape[1:])

        if self.stepped or not self.class_counts.any():
            moved = self.grids.at_edges(pool.values, self._places(pool.rows), self.stepped)
            at_edges = swapped(moved, np.arange(2 * size).reshape(2, size), self.stepped)
            cases[1:][self.stepped] = at_edges[:, 1] - at_edges[:, 0]
        for count in np.setdiff1d(self.class_counts, [0]):
            features = np.flatnonzero(self.class_counts == count).tolist()
            donors = np.arange(count)[:, None].repeat(size, axis=1)
            found = swapped(self.grids.in_classes(pool.values, features), donors, features)
            for feature, in_classes in zip(features, found, strict=True):
                cases[self._levels(feature)] = in_classes - cases[0]
        return cases

    def _places(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.points, rows)

    def sizes(self) -> dict[str, int]:
        edges = max(1, *(len(grid.edges) for grid in self.grids.of))
        return {"edge": edges, "level": int(self.class_counts.sum())}

    def variables(self) -> Variables:
        of_classes: Variables = {
            "class_effect": (("model", "level", "point", *self.by_output), self.dtype)
        }
        return {
            "effect": (("model", "feature", "edge", *self.by_output), float),
            "effect_se": (("model", "feature", "edge", *self.by_output), float),
            "local_effect": (("model", "feature", "point", *self.by_output), self.dtype),
            "baseline_prediction": (("model", "point", *self.by_output), self.dtype),
        } | (of_classes if self.class_counts.any() else {})

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        model, features, read = slab.model, slab.features, slab.read
        rows, steps = self.models[model].rows, read(self.cases_of(features))
        places, weights = self._places(rows), self.targets.weights[rows]
        effect, variance = np.full((2, len(steps), self.sizes()["edge"], steps.shape[-1]), np.nan)
        for number, feature in enumerate(range(features.start, features.stop)):
            grid, values = self.grids.of[feature], self.grids.values[feature, places]
            local = read(self._levels(feature)) if grid.labels else steps[number][None]
            curve = Curve(grid.edges, bool(grid.labels), values, weights, local)
            effect[number, : len(grid.edges)] = curve.effect
            variance[number, : len(grid.edges)] = curve.variance(self.sites[places])
            steps[number, np.isnan(values) | bool(grid.labels)] = np.nan
        found = {"effect": effect, "effect_se": np.sqrt(variance), "local_effect": steps}
        if features.start == 0:
            found["baseline_prediction"] = read(slice(1))
            if self.class_counts.any():
                found["class_effect"] = read(slice(1 + len(self.names), None))
        return found

    def finish(self, reduced: Reduced) -> Reduced:
        shape = len(self.names), self.sizes()["edge"]
        edges, labels = np.full(shape, np.nan), np.full(shape, "", object)
        for number, grid in enumerate(self.grids.of):
            edges[number, : len(grid.edges)] = grid.edges
            labels[number, : len(grid.labels)] = grid.labels
        first_level = np.where(self.class_counts, self.first_level, -1)
        return reduced | {
            "edge_value": xr.Variable(("feature", "edge"), edges),
            "edge_label": xr.Variable(("feature", "edge"), labels),
            "feature_value": xr.Variable(("feature", "point"), self.grids.values),
            "first_level": xr.Variable("feature", first_level),
        }

    def coordinates(self) -> dict[str, Any]:
        return {"edge": np.arange(self.sizes()["edge"])}
