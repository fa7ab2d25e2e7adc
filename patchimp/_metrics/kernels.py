"""The metrics' formulas, each written once for a whole sample and for its jackknife.

A formula takes a `Fit` and returns one value for each case, or for each deletion of a jackknife.
"""

from collections.abc import Callable

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.observations import Observations
from patchimp._metrics.ranking import Ranking, tss_terms


class Fit:
    """Predictions beside the observations of one target, with the work that metrics share.

    ``predicted`` is shaped (case, point), or (case, point, class) for more than two classes.
    """

    def __init__(self, sample: Observations, predicted: np.ndarray) -> None:
        """Set (case, point[, class]) predictions beside the observations of one target."""
        self.sample = sample
        self.predicted = predicted
        # These are not cached properties, which on Python 3.11 make threads take turns.
        self._mse: np.ndarray | None = None
        self._ranking: Ranking | None = None

    @property
    def has_class_axis(self) -> bool:
        """Whether the predictions are (case, point, class), as for more than two classes."""
        return self.predicted.ndim == 3

    @property
    def errors(self) -> np.ndarray:
        """Predicted less observed, as a new (case, point) array that the caller may overwrite."""
        return self.predicted - self.sample.observed

    @property
    def mse(self) -> np.ndarray:
        """The weighted mean squared error of each case, or after each deletion of a jackknife."""
        if self._mse is None:
            errors = self.errors
            self._mse = self.sample.mean(np.square(errors, out=errors))
        return self._mse

    def by_rank(self, measure: Callable[[Ranking], np.ndarray]) -> np.ndarray:
        """Apply a method of `Ranking` to the scores; NaN if the sample lacks one of its classes."""
        if isinstance(self.sample, Jackknife):
            raise PatchimpError(
                f"No valid interval is known for {measure.__name__!r}. Pass metric='auc' or "
                "'tss', or leave out `ci`."
            )
        absence_positions, presence_positions = self.sample.class_members
        if not len(absence_positions) or not len(presence_positions):
            return np.full(len(self.predicted), np.nan)
        if self._ranking is None:
            self._ranking = Ranking(self.sample, self.predicted)
        return measure(self._ranking)

    @property
    def chance_of_truth(self) -> np.ndarray:
        """The probability given to each point's observed class, as a new (case, point) array."""
        if self.has_class_axis:
            observed_classes = self.sample.observed.astype(np.intp)
            points = np.arange(len(observed_classes))
            return np.ascontiguousarray(self.predicted[:, points, observed_classes])
        # |p - 0| is p for a presence, and |p - 1| is 1 - p for an absence.
        is_absence = ~self.sample.is_presence
        chances = self.predicted - is_absence
        return np.abs(chances, out=chances)


def rmse(fit: Fit) -> np.ndarray:
    """Return each case's root mean squared error."""
    return np.sqrt(np.maximum(fit.mse, 0))  # a jackknife's subtraction can round below 0


def mae(fit: Fit) -> np.ndarray:
    """Return each case's mean absolute error."""
    errors = fit.errors
    return fit.sample.mean(np.abs(errors, out=errors))


def r2(fit: Fit) -> np.ndarray:
    """Return each case's R²: 1 less its mean squared error over the observed variance."""
    return 1 - fit.mse / fit.sample.variance


def ccc(fit: Fit) -> np.ndarray:
    """Return Lin's concordance correlation coefficient."""
    sample = fit.sample
    # A shift changes no covariance, and this one makes that of constant predictions exactly 0.
    shifted = fit.predicted - fit.predicted[:, :1]  # (case, point)
    product_of_means = sample.mean(shifted) * sample.mean_deviation
    products = np.multiply(shifted, sample.deviations, out=shifted)
    covariance = sample.mean(products) - product_of_means
    # The usual denominator, var + var + bias², equals the squared error plus twice the covariance.
    return 2 * covariance / (fit.mse + 2 * covariance)


def auc(fit: Fit) -> np.ndarray:
    """Return the area under the ROC curve, for each case or each deletion of a jackknife."""
    if isinstance(fit.sample, Jackknife):
        return fit.sample.area_under_curve(fit.predicted)
    return fit.by_rank(Ranking.auc)


def tss(fit: Fit) -> np.ndarray:
    """Return the true skill statistic at its best threshold, for each case or each deletion.

    For a jackknife it is linearised, as the mean of one contribution for each point.
    """
    if isinstance(fit.sample, Jackknife):
        return fit.sample.mean(tss_terms(fit.sample, fit.predicted))
    return fit.by_rank(Ranking.tss)


def boyce(fit: Fit) -> np.ndarray:
    """Return the continuous Boyce index."""
    return fit.by_rank(Ranking.boyce)


def average_precision(fit: Fit) -> np.ndarray:
    return fit.by_rank(Ranking.average_precision)


def log_loss(fit: Fit) -> np.ndarray:
    """Return each case's mean of minus the log probability that it gives the observed class."""
    # A probability that has rounded to 0 or 1 is only known to within its own precision.
    epsilon = float(np.finfo(fit.predicted.dtype).eps)
    chances = fit.chance_of_truth.astype(np.float64, copy=False)  # (case, point)
    chances.clip(epsilon, 1 - epsilon, out=chances)
    return -fit.sample.mean(np.log(chances, out=chances))


def brier(fit: Fit) -> np.ndarray:
    """Return the Brier score: the squared error of the probabilities, summed over any classes."""
    if not fit.has_class_axis:
        return fit.mse
    class_numbers = np.arange(fit.predicted.shape[-1])
    is_observed_class = fit.sample.observed[:, None] == class_numbers
    squared_errors = np.square(fit.predicted - is_observed_class, dtype=np.float64)
    return fit.sample.mean(squared_errors.sum(axis=-1))


def accuracy(fit: Fit) -> np.ndarray:
    is_right = fit.predicted.argmax(axis=-1) == fit.sample.observed  # (case, point)
    return fit.sample.mean(is_right.astype(float))
