"""Map a deep forest from its tables alone, where what is cut off the trees is too little to sample.

One draw of the remainder takes longer than all the tables, and has more noise than the remainder
has effect. Leaving it out is a bias, though: a layer that only deep splits test gets too little. So
this is done only where the measured error is well under the goal.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.background import Background
from patchimp._maps.error import MapError, measure_error
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.tasks import ModelTasks, in_batches

_SHARE_OF_THE_GOAL = 1 / 3  # that a bias may take


@dataclass(frozen=True, eq=False)
class FromCutTrees:
    """The `Attributor` for models whose values are all exact, but for what is cut off trees."""

    mean_prediction: np.ndarray  # (output,), of the background

    draws = 1  # as a cell costs less than one walk

    @property
    def donor_labels(self) -> list[object]:
        """The labels of the donors, of which the trees' tables need none."""
        return []

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return (unit, row, output) values that are exact for the trees' upper parts.

        The remainder, which the deeper splits add to a prediction, is spread over the units so that
        the values add up.
        """
        values = models.exact_values(pool)  # (unit, row, output)
        remainder = models.mean(models.outputs(pool)) - self.mean_prediction - values.sum(axis=0)
        # Deep splits favour the strong layers, but less than the top ones do.
        weights = np.sqrt(np.abs(values))
        if not models.question.by_target:  # The outputs are classes, over which values must cancel.
            weights = weights.sum(axis=2, keepdims=True)
        totals = weights.sum(axis=0)  # over the units
        return values + remainder * weights / np.where(totals > 0, totals, 1)


def may_leave_out_remainders(call: MapCall) -> bool:
    """Return whether only the remainders of trees need draws, and the user asked for none.

    That needs every model to have exact values, at least for its trees' upper parts.
    """
    return all(call.models.exact_forms) and call.method.draws is None


def cut_within_error(
    call: MapCall, background: Background, cells: Pool, tasks: ModelTasks
) -> tuple[FromCutTrees, MapError] | None:
    """Return an attributor that leaves out the trees' deep splits, and its error at ``cells``.

    Return None if that error is too large a part of the method's goal.
    """
    models, attributor = call.models, FromCutTrees(background.mean_prediction)
    pools = in_batches(background.points, models.batch_rows(draws=1))
    values_by_pool = tasks.on_pools("Background, by trees", MappedModels.exact_values, pools)
    values_of_points = np.hstack(values_by_pool)  # (unit, point, output)
    nominal_draws = attributor.draws  # it takes no donors, but this sets the size of the check
    make_checks = partial(background.checks, values_of_points, nominal_draws, cells, models)
    error = measure_error(attributor, make_checks, call.witness, tasks)
    return (attributor, error) if error.relative <= _SHARE_OF_THE_GOAL * call.method.error else None
