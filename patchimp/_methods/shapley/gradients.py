"""The same question, with each pair's shares taken from a network's gradients."""

from typing import Any

import numpy as np

from patchimp._core.errors import listing, warn
from patchimp._inputs.pool import Pool
from patchimp._methods.question import Reduced, Slab, Variables
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.shapley.donor_graph import DonorGraph
from patchimp._methods.study import Study
from patchimp._routes.gradients.path import PLACES
from patchimp._routes.gradients.sums import windows_of
from patchimp._routes.gradients.trial import try_gradients
from patchimp._routes.runner import Runner
from patchimp._routes.trial import try_model
from patchimp._routes.validity import check_valid

_WIDE_GAP = 0.2  # of the predictions' spread; about 0.04 is usual


class ExpectedGradients(Attribution):
    """The cases are the baseline, each unit's shares, and the sum of those for each draw."""

    def __init__(self, method: Any, study: Study) -> None:
        super().__init__(method, study)
        self.has_sage = False
        shapes = [shape for runner in self.models for shape in windows_of(runner.inputs).values()]
        self.window: tuple[int, ...] = tuple(map(max, zip(*shapes, strict=True)))
        accelerate = bool(study.accelerate)
        self.differentiators = [
            try_gradients(runner, method.seed, accelerate) for runner in self.runners
        ]

    def runner_for(self, model: int) -> Runner:
        return try_model(self.models[model], self.units, predictions=0)

    def route_name(self, model: int) -> str:
        return self.differentiators[model].route_name

    def pair_shares(self, model: int, pool: Pool, orders: np.ndarray) -> np.ndarray:
        feed = self.models[model].inputs.feed(pool)
        return self.differentiators[model].explain(feed, pool.tick).by_unit

    @property
    def cases(self) -> int:
        return super().cases + self.draws

    @property
    def predictions(self) -> int:
        return self.draws * PLACES

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        runner = self.runners[model]
        feed = runner.bound.inputs.feed(pool)
        baseline = runner.direct.plain([each[: feed.size] for each in feed.arguments])
        check_valid(runner.bound.outputs, baseline[None], pool.labels)
        weights = self.targets.weights[pool.rows]
        shares, cells = self.differentiators[model].explain(feed, pool.tick, self.window, weights)
        pool.totals.update({"cells": cells, "asked": feed.size, "by_shortcut": feed.size})
        by_unit = shares.swapaxes(0, 1).reshape(-1, *baseline.shape)
        return np.concatenate([baseline[None], by_unit, shares.sum(axis=1)])

    def sizes(self) -> dict[str, int]:
        return dict(zip(("row", "col"), self.window, strict=False))

    def variables(self) -> Variables:
        own: Variables = {"attribution_gap": (("model", "point", *self.by_output), self.dtype)}
        if cells := self.sizes():
            own["cell_attribution"] = (("model", "feature", *cells, *self.by_output), self.dtype)
        return super().variables() | own

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        model, features, read = slab.model, slab.features, slab.read
        found, rows = super().reduce(slab), self.models[model].rows
        sums = DonorGraph.of(self.donors(rows)).solve(read(slice(self.cases - self.draws, None)))
        found["attribution_gap"] = found["baseline_prediction"] - found["mean_prediction"] - sums
        if self.window:
            cells = slab.total("cells")[features] / self.targets.weights[rows].sum()
            cells[~self.differentiators[model].sums.has_cells[features]] = np.nan
            found["cell_attribution"] = cells
        return found

    def finish(self, reduced: Reduced) -> Reduced:
        if isinstance(gaps := reduced["attribution_gap"].data, np.ndarray):
            names = [runner.name for runner in self.models]
            warn_of_gaps(names, gaps, reduced["baseline_prediction"].values)
        return super().finish(reduced)

    def coordinates(self) -> dict[str, Any]:
        return {name: np.arange(size) - size // 2 for name, size in self.sizes().items()}


def warn_of_gaps(names: Any, gaps: np.ndarray, predictions: np.ndarray) -> None:
    """Both arrays are (model, row, ...), with NaN where a model has no such row."""
    spread = np.nanvar(predictions, axis=1)
    wide = (np.nanmean(gaps**2, axis=1) > _WIDE_GAP**2 * spread) & (spread > 0)
    if models := list(np.compress(wide.reshape(len(wide), -1).any(axis=1), names)):
        warn(
            f"The gradients of model {listing(models)} miss its predictions by more than "
            f"{_WIDE_GAP:.0%} of their spread (see `attribution_gap`), perhaps because it "
            "jumps or bends sharply. Draw more, or use estimator='swaps'."
        )
