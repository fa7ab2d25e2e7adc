"""The linear shortcut: a swap trades the row's terms of the linear predictor for the donor's.

A *term* is the value in one prepared column times that column's coefficient.
"""

from collections.abc import Sequence

import numpy as np

from patchimp._inputs.pool import Feed, Swap, Tick
from patchimp._models.adapters.composite import kind_of
from patchimp._routes.links import Link, identity, softmax
from patchimp._routes.preparation import Estimator, Preparation, as_numbers, swapped_columns
from patchimp._routes.rounding import GRID_BITS
from patchimp._routes.route import Predictions, Unsupported, Workload

_PLAIN_REGRESSIONS = (
    "LinearRegression",
    "Ridge",
    "Lasso",
    "ElasticNet",
    "BayesianRidge",
    "PLSRegression",
)
_FEWEST_PREDICTIONS = 30_000  # a smaller run cannot earn back checking the shortcut
_HEADROOM_BITS = 8  # a row is declined if its terms exceed a typical row's by so many doublings
_MAGNIFICATION = 2.0**40


def linear_route(
    model: Estimator, preparation: Preparation, workload: Workload
) -> "LinearRoute | None":
    """Return the route for one of scikit-learn's linear models, if the run is large enough."""
    if workload.prediction_count < _FEWEST_PREDICTIONS:
        return None
    inverse_link = _inverse_link(model)
    if inverse_link is None:
        return None
    return LinearRoute(model, inverse_link, preparation, workload)


def _inverse_link(model: Estimator) -> Link | None:
    """Return the function from a model's linear predictor to its predictions, if it has one."""
    kind = kind_of(model).removesuffix("CV")
    if kind in _PLAIN_REGRESSIONS:
        return identity
    if kind in ("PoissonRegressor", "GammaRegressor"):
        return np.exp
    if kind == "TweedieRegressor":
        has_log_link = model.power > 0 if model.link == "auto" else model.link == "log"
        return np.exp if has_log_link else identity
    if kind == "LogisticRegression":
        return _logistic if len(model.classes_) == 2 else softmax
    return None


def _logistic(log_odds: np.ndarray) -> np.ndarray:
    """Return probabilities. This is quicker than SciPy's `expit`, which is not vectorised."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-log_odds))


def _intercept(model: Estimator, coefficients: np.ndarray) -> np.ndarray:
    """Return the linear predictor of a row of zeros, given the (column, output) coefficients."""
    if kind_of(model) != "PLSRegression":
        return model.intercept_
    # Partial least squares centres the columns first. Scores of zero stand for their means.
    (column_means,) = model.inverse_transform(np.zeros((1, model.n_components)))
    return model.intercept_ - column_means @ coefficients


class LinearRoute:
    """Predicts swaps from sums of terms.

    Terms are rounded to a grid on which sums are exact, so that rows with equal values tie,
    whatever they were swapped from. A row whose terms are too large for the grid is declined.
    """

    name = "linear"

    def __init__(
        self, model: Estimator, inverse_link: Link, preparation: Preparation, workload: Workload
    ) -> None:
        """Take a linear model's coefficients, and choose the rounding of its products.

        Each product of a column and its coefficient is rounded to a fixed step, so that sums are
        exact. ``exact_sum_limit`` is the largest sum that this allows. ``preparation`` is a
        pipeline's steps before the model, and ``workload`` has the units and some sample rows.
        """
        self.preparation = preparation
        self.inverse_link = inverse_link
        self.read_outputs = workload.read_outputs
        self.is_additive = inverse_link is identity and workload.has_linear_outputs
        self.columns_by_unit = [preparation.columns_of(unit) for unit in workload.units]
        self.coefficients = np.atleast_2d(model.coef_).T.astype(float)  # (column, output)
        self.intercept = _intercept(model, self.coefficients)  # a number, or (output,)

        sample = self.prepared_table(workload.sample)
        typical_magnitude = np.median(self._magnitudes(sample), axis=0)
        _, typical_exponent = np.frexp(typical_magnitude)
        self.exact_sum_limit = np.ldexp(1.0, typical_exponent + _HEADROOM_BITS)  # (output,)

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Return the predictions for the feed's rows as they are, and for each swap and draw.

        A term is a column's value times its coefficient. A swap trades a row's terms for its
        donor's.
        """
        terms = self._column_terms(feed)  # (column, row of the pool, output)
        own_sums = terms[:, : feed.size].sum(axis=0)
        baseline = self._predictions_from(own_sums)
        swapped = np.empty((len(swaps), feed.draws, *baseline.shape))
        for position, swap in enumerate(swaps):
            columns = swapped_columns(self.columns_by_unit, swap)
            swap_terms = terms[columns].sum(axis=0)  # (row of the pool, output)
            kept_sums = own_sums - swap_terms[: feed.size]
            donated_sums = swap_terms.take(feed.donors, axis=0)
            swapped[position] = self._predictions_from(kept_sums + donated_sums)
            tick(feed.donors.size)
        return Predictions(baseline, swapped)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return the (draw, way, step, row, output) predictions for (draw, unit) orders.

        A unit's term is the sum of its columns' values times their coefficients.
        """
        terms = self._unit_terms(feed)  # (unit, row of the pool, output)
        n_units, _, n_outputs = terms.shape
        n_steps = n_units + 1
        row_sums = terms.sum(axis=0)  # (row of the pool, output)
        sums = np.empty((feed.draws, 2, n_steps, feed.size, n_outputs))
        for draw, (order, donors) in enumerate(zip(orders, feed.donors, strict=True)):
            donor_minus_own = terms.take(donors, axis=1) - terms[:, : feed.size]
            change_so_far = np.zeros((n_steps, feed.size, n_outputs))
            np.cumsum(donor_minus_own[order], axis=0, out=change_so_far[1:])
            from_row, from_donor = sums[draw]
            from_row[:] = row_sums[: feed.size] + change_so_far
            from_donor[:] = row_sums[donors] - change_so_far
            tick(2 * n_steps * feed.size)
        return self._predictions_from(sums)

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        """Return the (draw, unit, row, output) Shapley values of each row against its donor.

        In a sum, a unit adds the same in every order: the row's values times their coefficients,
        less the donor's.
        """
        if not self.is_additive:
            raise Unsupported("its predictions are not sums of terms")
        # The intercept is in both of the predictions that are subtracted, so it cancels.
        unit_predictions = self._predictions_from(self._unit_terms(feed))
        n_steps = len(unit_predictions) + 1
        tick(2 * n_steps * feed.donors.size)  # as many as the walks that this stands in for
        of_rows = unit_predictions[:, : feed.size]
        of_donors = unit_predictions.take(feed.donors, axis=1).swapaxes(0, 1)
        return of_rows - of_donors

    def slopes(self) -> np.ndarray:
        """Return the (column, output) change for a rise of 1 in a column, in an additive model."""
        # The changes are enlarged, as a prediction may be only a float32.
        sums = np.vstack([np.zeros_like(self.coefficients[0]), self.coefficients * _MAGNIFICATION])
        predictions = self._predictions_from(sums).astype(float)
        return (predictions[1:] - predictions[0]) / _MAGNIFICATION

    def prepared_table(self, feed: Feed) -> np.ndarray:
        """Return the (row of the pool, column) numbers that the coefficients multiply."""
        return as_numbers(self.preparation(feed.arguments[0]))

    def _magnitudes(self, table: np.ndarray) -> np.ndarray:
        """Return the (row, output) sum of ``|value * coefficient|``, which bounds partial sums."""
        return np.abs(table) @ np.abs(self.coefficients)

    def _column_terms(self, feed: Feed) -> np.ndarray:
        """Return each value times its coefficient, as (column, row of the pool, output).

        They are rounded to multiples of ``rounding_step``, so that sums below ``exact_sum_limit``
        are exact. They are all NaN for a row that lacks a value, or whose sum could pass that
        limit.
        """
        table = self.prepared_table(feed)
        rounding_step = self.exact_sum_limit / 2**GRID_BITS
        with np.errstate(invalid="ignore", over="ignore"):
            steps_per_value = self.coefficients / rounding_step
            terms_in_steps = np.multiply(table.T[:, :, None], steps_per_value[:, None], order="C")
            is_within_limit = (self._magnitudes(table) < self.exact_sum_limit).all(axis=1)
        terms_in_steps[:, ~is_within_limit] = np.nan
        return np.rint(terms_in_steps, out=terms_in_steps) * rounding_step

    def _unit_terms(self, feed: Feed) -> np.ndarray:
        """Return each unit's sum of values times coefficients, (unit, row of the pool, output)."""
        terms = self._column_terms(feed)
        return np.stack([terms[columns].sum(axis=0) for columns in self.columns_by_unit])

    def _predictions_from(self, sums: np.ndarray) -> np.ndarray:
        """Add the intercept to (..., output) sums and undo the link. A NaN stays NaN."""
        linear_predictor = sums.reshape(-1, sums.shape[-1]) + self.intercept
        predictions = self.read_outputs(self.inverse_link(linear_predictor), len(linear_predictor))
        # The user's `output` function may not pass a NaN on.
        is_declined = np.isnan(linear_predictor[:, 0])
        predictions[is_declined] = np.nan
        return predictions.reshape(*sums.shape[:-1], -1)
