"""A linear model needs no donors: a unit's value is its terms less their mean in the background."""

from dataclasses import dataclass

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._routes.linear import LinearRoute
from patchimp._routes.runner import Runner


def exact_linear(runner: Runner, background: Pool) -> "ExactLinear | None":
    """Prepare a linear model's exact Shapley values; None for a model that is not such a sum."""
    route = runner.shortcut
    if not isinstance(route, LinearRoute) or not route.is_additive:
        return None
    table = _prepared_table(runner, route, background)  # (row, column)
    # A column that never varies must be its own mean to the last bit, to get a value of 0.
    column_means = table[0] + (table - table[0]).mean(axis=0, dtype=float)
    return ExactLinear(runner, route, column_means, route.slopes())


@dataclass(frozen=True, eq=False)
class ExactLinear:
    """The Shapley values of one linear model against one background.

    It does not ask whether the model would refuse a row, so the caller must have predicted it.
    """

    runner: Runner
    route: LinearRoute
    column_means: np.ndarray  # (column,), in the background
    slopes: np.ndarray  # (column, output)

    is_cut = False  # as the trees of a deep forest are

    def predict(self, pool: Pool) -> np.ndarray:
        """Return the (row, output) predictions for a pool's rows."""
        return self.runner.bound.predict_unswapped(pool)

    def values(self, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) Shapley values of a pool's rows."""
        return self._values_with_donors(pool)[:, : len(pool.rows)]

    def pair_shares(self, pool: Pool) -> np.ndarray:
        """Return the (draw, unit, row, output) shares of a pool's pairs."""
        values = self._values_with_donors(pool)  # (unit, row of the pool, output)
        return values[:, : len(pool.rows)] - values[:, pool.donors].swapaxes(0, 1)

    def _values_with_donors(self, pool: Pool) -> np.ndarray:
        """Return the (unit, row of the pool, output) Shapley values of a pool's rows and donors."""
        table = _prepared_table(self.runner, self.route, pool)
        centred = np.subtract(table.T, self.column_means[:, None], order="C")  # (column, row)
        values = np.zeros((len(self.route.columns_by_unit), len(table), self.slopes.shape[1]))
        for unit, columns in enumerate(self.route.columns_by_unit):
            for column in columns:
                values[unit] += centred[column, :, None] * self.slopes[column]
        return self.runner.for_every_unit(values)


def _prepared_table(runner: Runner, route: LinearRoute, pool: Pool) -> np.ndarray:
    """Return the (row of the pool, column) numbers that the model's coefficients multiply."""
    with runner.bound.thread_settings():
        return route.prepared_table(runner.bound.inputs.feed(pool))
