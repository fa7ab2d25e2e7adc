"""Judge fitted values by the labels of cells that they were not fitted to.

As in `error`, a value's squared error is its squared distance from the mean of the cell's
estimates, less that mean's noise. Walks are dear here, so a cell has few estimates, and the scatter
among the cells tells how far the measure can be trusted.
"""

from dataclasses import dataclass

import numpy as np

from patchimp._maps.error import MapError
from patchimp._methods.shapley.attribution import Attribution

_CAUTION = 1.5  # standard errors, by which the measure must be under the goal
_HOPELESS = 1.1  # times the squared goal, as more labels also better the fit a little
_SHARP_FOR_ITSELF = 0.5  # a standard error that is small beside the squared error
_SHARP_FOR_THE_GOAL = 0.03  # or beside the squared goal


@dataclass(frozen=True, eq=False)
class Verdict:
    """The squared relative error of each target, or of all classes together."""

    squared_error: np.ndarray  # which noise may take below 0
    standard_error: np.ndarray  # of that
    by_feature: np.ndarray  # (feature, output), as in `MapError`

    @classmethod
    def of(cls, values: np.ndarray, estimates: np.ndarray, question: Attribution) -> "Verdict":
        """Compare (unit, cell, output) values with (draw, unit, cell, output) estimates.

        The estimates are noisy but unbiased. Find the squared relative error and its standard
        error, for each target or for all classes together.
        """
        reported = slice(len(question.names))
        values, estimates = values[reported], estimates[:, reported]
        mean = estimates.mean(axis=0)  # (feature, cell, output), as are the next three
        noise = estimates.var(axis=0, ddof=1) / len(estimates)
        errors, true_values = (values - mean) ** 2 - noise, mean**2 - noise
        by_feature = np.sqrt(np.maximum(errors.mean(axis=1), _standard_error(errors, axis=1)))

        summed_axes = (0,) if question.by_target else (0, 2)  # as each target has its own units
        cell_errors, cell_values = errors.sum(summed_axes), true_values.sum(summed_axes)
        true_mean_square = np.maximum(cell_values.mean(axis=0), cell_errors.mean(axis=0))
        true_mean_square = np.where(true_mean_square > 0, true_mean_square, 1)
        squared_error = cell_errors.mean(axis=0) / true_mean_square
        standard_error = (
            _standard_error(cell_errors - squared_error * cell_values, axis=0) / true_mean_square
        )
        return cls(squared_error, standard_error, by_feature)

    @property
    def error(self) -> MapError:
        """The error to state. None is stated that is too small to be seen through the noise."""
        # Both are relative: one number for each target, or one for all classes together.
        worst_squared_error = np.maximum(self.squared_error, self.standard_error).max()
        return MapError(self.by_feature, float(np.sqrt(worst_squared_error)))

    def meets(self, goal: float) -> bool:
        """Tell whether every target's relative error is under the goal by a safe margin."""
        return bool(
            np.all(np.maximum(self.squared_error, 0) + _CAUTION * self.standard_error <= goal**2)
        )

    def is_settled(self, goal: float) -> bool:
        """Return whether more labels would hardly change the decision, or the stated error."""
        if np.any(self.squared_error - self.standard_error > _HOPELESS * goal**2):
            return True
        small_enough = np.maximum(
            _SHARP_FOR_ITSELF * self.squared_error, _SHARP_FOR_THE_GOAL * goal**2
        )
        return self.meets(goal) and bool(np.all(self.standard_error <= small_enough))


def _standard_error(by_cell: np.ndarray, axis: int) -> np.ndarray:
    return by_cell.std(axis=axis, ddof=1) / np.sqrt(by_cell.shape[axis])
