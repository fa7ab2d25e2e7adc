"""The same question, with each pair's shares taken from a network's gradients."""

from collections.abc import Sequence

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._inputs.pool import Pool
from patchimp._methods.question import Reduced, Slab, Variables
from patchimp._methods.shapley.attribution import Attribution, Measured, ShapleySettings
from patchimp._methods.shapley.background import DrawBatch
from patchimp._methods.study import Study
from patchimp._models.rescaled import RescaledOutputs
from patchimp._routes.gradients.path import PLACES, jittered_places
from patchimp._routes.gradients.sums import windows_of
from patchimp._routes.gradients.trial import try_gradients
from patchimp._routes.runner import Runner
from patchimp._routes.trial import try_model
from patchimp._routes.validity import check_valid

_WIDE_GAP = 0.2  # of the predictions' spread; about 0.04 is usual


class ExpectedGradients(Attribution):
    """The cases are the baseline, each unit's shares, and the sum of those in each draw.

    The *gap* is the part of a prediction's distance from the mean that the values leave over.
    """

    def __init__(self, method: ShapleySettings, study: Study) -> None:
        """Refuse a rescaled output, and prepare to take each model's gradients."""
        super().__init__(method, study)
        for bound in self.models:
            if isinstance(bound.outputs, RescaledOutputs):
                raise PatchimpError(
                    f"estimator='gradients' explains what a network returns, and for model "
                    f"{bound.name!r} scale={bound.outputs.scale_name!r} is something else. Use "
                    "estimator='swaps', or leave out `scale`."
                )
        shapes = [shape for bound in self.models for shape in windows_of(bound.inputs).values()]
        # The height and width that hold every patch; empty if no model takes one.
        self.window: tuple[int, ...] = tuple(map(max, zip(*shapes, strict=True)))
        accelerate = bool(study.accelerate)
        self.differentiators = [
            try_gradients(runner, method.seed, accelerate) for runner in self.runners
        ]

    def runner_for(self, model: int) -> Runner:
        """Try a model, with no shortcut for swaps, as only its gradients are used."""
        return try_model(self.models[model], self.units, predictions=0)

    def route_name(self, model: int) -> str:
        return self.differentiators[model].route_name

    @property
    def cases(self) -> int:
        """How many cases a row has. The last are the sums of all units' shares in each draw."""
        return super().cases + self.draws

    def _predictions_for_a_pair(self) -> int:
        """Count the places between a donor and a row at which the gradient is taken."""
        return PLACES

    def pair_shares(self, model: int, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return (draw, unit, row, output) shares from gradients, which need no ``orders``."""
        feed = self.models[model].inputs.feed(pool)
        return self.differentiators[model].explain(feed, pool.tick).by_unit

    def _measure(self, model: int, batch: DrawBatch) -> Measured:
        """Return a batch's (unit, draw, row, output) shares from gradients, and their sum.

        Gradients are taken at ``places`` on the line from donor to row. The weighted shares of each
        cell of the window are added to the pool's totals.
        """
        runner, pool = self.runners[model], batch.pool
        feed = runner.bound.inputs.feed(pool)
        baseline = None
        if batch.draws.start == 0:
            baseline = runner.direct.predict_unswapped(
                [argument[: feed.size] for argument in feed.arguments]
            )
            check_valid(runner.bound.outputs, baseline[None], pool.labels)

        places = jittered_places(self.draws, self.method.seed)[batch.draws]  # by draw
        window = self.window if batch.is_scored else ()
        weights = self.targets.weights[pool.rows]
        shares = self.differentiators[model].explain(feed, pool.tick, window, weights, places)
        if batch.is_scored:
            pool.totals.update({"cells": shares.by_cell})
        pool.count_predictions(asked=feed.size, by_shortcut=feed.size)
        of_all_units = shares.by_unit.sum(axis=1)
        return Measured(baseline, [shares.by_unit.swapaxes(0, 1), of_all_units[None]])

    def sizes(self) -> dict[str, int]:
        """Give the window's height and width, or nothing if no model takes a patch."""
        return dict(zip(("row", "col"), self.window, strict=False))

    def coordinates(self) -> dict[str, np.ndarray]:
        """Number the window's rows and columns from its centre."""
        return {name: np.arange(size) - size // 2 for name, size in self.sizes().items()}

    def variables(self) -> Variables:
        variables = super().variables()
        variables["attribution_gap"] = (("model", "point", *self.by_output), self.dtype)
        if self.window:
            by_cell = "model", "feature", "row", "col", *self.by_output
            variables["cell_attribution"] = (by_cell, self.dtype)
        return variables

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Add the gap that the values leave in each prediction, and each cell's mean share.

        A feature that is no patch has no cells, and gets NaN.
        """
        reduced = super().reduce(slab)
        if slab.is_first:
            from_mean = reduced["baseline_prediction"] - reduced["mean_prediction"]
            reduced["attribution_gap"] = from_mean - self._sum_of_values(slab)
        if self.window:
            total_weight = self.targets.weights[self.models[slab.model].rows].sum()
            by_cell = slab.total("cells")[slab.features] / total_weight
            has_cells = self.differentiators[slab.model].sums.has_cells[slab.features]
            by_cell[~has_cells] = np.nan
            reduced["cell_attribution"] = by_cell
        return reduced

    def _sum_of_values(self, slab: Slab) -> np.ndarray:
        """Return the (scored row, output) sum of the values of all units, chosen or not."""
        background = self.backgrounds[slab.model]
        graph = background.graph()
        summed_shares = slab.read(slice(self.cases - self.draws, None))  # (draw, row, output)
        return graph.estimates(
            summed_shares, graph.solve(summed_shares), background.scored_index
        ).values

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Also warn if the values add up to something far from the predictions."""
        super().warn(reduced, notes)
        names = [bound.name for bound in self.models]
        gaps, predictions = reduced["attribution_gap"], reduced["baseline_prediction"]
        warn_of_gaps(names, gaps.values, predictions.values)


def warn_of_gaps(names: Sequence[str], gaps: np.ndarray, predictions: np.ndarray) -> None:
    """Warn of models whose values miss their predictions by much of those predictions' spread.

    ``gaps`` are the misses. Both arrays are (model, row, ...), with NaN where a model has no such
    row.
    """
    variance = np.nanvar(predictions, axis=1)
    is_wide = (np.nanmean(gaps**2, axis=1) > _WIDE_GAP**2 * variance) & (variance > 0)
    names_to_warn_of = [
        name for name, by_output in zip(names, is_wide, strict=True) if by_output.any()
    ]
    if names_to_warn_of:
        warn(
            f"The gradients of model {listing(names_to_warn_of)} miss its predictions by more than "
            f"{_WIDE_GAP:.0%} of their spread (see `attribution_gap`), perhaps because it "
            "jumps or bends sharply. Draw more, or use estimator='swaps'."
        )
