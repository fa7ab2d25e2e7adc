"""The metrics' formulas, each written once for a whole sample and for its jackknife."""

from collections.abc import Callable

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.observations import Observations
from patchimp._metrics.ranking import Ranking, tss_terms


class Fit:
    """Predictions (case, point), or (case, point, class) for over two classes, of a sample."""

    def __init__(self, sample: Observations, predicted: np.ndarray) -> None:
        self.sample = sample
        self.predicted = predicted
        self._mse: np.ndarray | None = None
        self._ranking: Ranking | None = None

    @property
    def errors(self) -> np.ndarray:
        return self.predicted - self.sample.observed

    @property
    def mse(self) -> np.ndarray:
        # Not a cached_property, which on Python 3.11 makes threads take turns.
        if self._mse is None:
            errors = self.errors
            self._mse = self.sample.mean(np.square(errors, out=errors))
        return self._mse

    def by_rank(self, measure: Callable[[Ranking], np.ndarray]) -> np.ndarray:
        """A metric of the order of two classes' scores; NaN where the sample lacks a class."""
        if isinstance(self.sample, Jackknife):
            raise PatchimpError(
                f"No valid interval is known for {measure.__name__!r}. Pass metric='auc' or "
                "'tss', or leave out `ci`."
            )
        if not all(map(len, self.sample.class_members)):
            return np.full(len(self.predicted), np.nan)
        if self._ranking is None:
            self._ranking = Ranking(self.sample, self.predicted)
        return measure(self._ranking)

    @property
    def chance_of_truth(self) -> np.ndarray:
        """The probability given to each point's own class."""
        observed = self.sample.observed
        if self.predicted.ndim == 2:
            chances = self.predicted - ~self.sample.present
            return np.abs(chances, out=chances)
        chances = self.predicted[:, np.arange(len(observed)), observed.astype(np.intp)]
        return np.ascontiguousarray(chances)


def rmse(fit: Fit) -> np.ndarray:
    return np.sqrt(np.maximum(fit.mse, 0))  # a jackknife's subtraction can round below 0


def mae(fit: Fit) -> np.ndarray:
    errors = fit.errors
    return fit.sample.mean(np.abs(errors, out=errors))


def r2(fit: Fit) -> np.ndarray:
    return 1 - fit.mse / fit.sample.variance


def ccc(fit: Fit) -> np.ndarray:
    sample = fit.sample
    shifted = fit.predicted - fit.predicted[:, :1]  # constant predictions then give exactly 0
    offset = sample.mean(shifted) * sample.mean_deviation
    covariance = sample.mean(np.multiply(shifted, sample.deviations, out=shifted)) - offset
    # The usual denominator, var + var + bias², equals the squared error plus twice the covariance.
    return 2 * covariance / (fit.mse + 2 * covariance)


def auc(fit: Fit) -> np.ndarray:
    if isinstance(fit.sample, Jackknife):
        return fit.sample.area_under_curve(fit.predicted)
    return fit.by_rank(Ranking.auc)


def tss(fit: Fit) -> np.ndarray:
    if isinstance(fit.sample, Jackknife):
        return fit.sample.mean(tss_terms(fit.sample, fit.predicted))
    return fit.by_rank(Ranking.tss)


def boyce(fit: Fit) -> np.ndarray:
    return fit.by_rank(Ranking.boyce)


def average_precision(fit: Fit) -> np.ndarray:
    return fit.by_rank(Ranking.average_precision)


def log_loss(fit: Fit) -> np.ndarray:
    # A probability that has rounded to 0 or 1 is only known to within its own precision.
    epsilon = float(np.finfo(fit.predicted.dtype).eps)
    chances = fit.chance_of_truth.astype(np.float64, copy=False)
    chances.clip(epsilon, 1 - epsilon, out=chances)
    return -fit.sample.mean(np.log(chances, out=chances))


def brier(fit: Fit) -> np.ndarray:
    if fit.predicted.ndim == 2:
        return fit.mse
    truth = fit.sample.observed[:, None] == np.arange(fit.predicted.shape[-1])
    return fit.sample.mean(np.square(fit.predicted - truth, dtype=np.float64).sum(axis=-1))


def accuracy(fit: Fit) -> np.ndarray:
    return fit.sample.mean((fit.predicted.argmax(axis=-1) == fit.sample.observed).astype(float))
