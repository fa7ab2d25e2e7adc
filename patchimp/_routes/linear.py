"""The linear shortcut: a swap trades its own terms of the linear predictor for the donor's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._inputs.pool import Feed, Swap, Tick
from patchimp._models.adapters.composite import kind_of
from patchimp._routes.preparation import Preparation, as_numbers, features_in
from patchimp._routes.route import Predictions, Route, Unsupported, Workload

_REGRESSIONS = (
    "LinearRegression",
    "Ridge",
    "Lasso",
    "ElasticNet",
    "BayesianRidge",
    "PLSRegression",
)
_WORTH_PROBING = 30_000  # predictions
_TERMS_AT_ONCE = 1 << 20
_HEADROOM_BITS = 8  # how far a row's terms may exceed the sample's before it is declined


def linear_route(model: Any, preparation: Preparation, workload: Workload) -> Route | None:
    """The route for one of scikit-learn's linear models, or the first layer of its perceptron."""
    if workload.predictions < _WORTH_PROBING or (inverse := _inverse_link(model)) is None:
        return None
    return LinearRoute(model, inverse, preparation, workload)


def _inverse_link(model: Any) -> Callable[[np.ndarray], np.ndarray] | None:
    kind = kind_of(model).removesuffix("CV")
    if kind in _REGRESSIONS:
        return np.asarray
    if kind in ("PoissonRegressor", "GammaRegressor", "TweedieRegressor"):
        return model._base_loss.link.inverse
    if kind in ("MLPRegressor", "MLPClassifier"):
        return partial(_later_layers, model)
    if kind != "LogisticRegression":
        return None
    from scipy.special import softmax

    return _logistic if len(model.classes_) == 2 else partial(softmax, axis=1)


def _logistic(values: np.ndarray) -> np.ndarray:
    """Unlike SciPy's, NumPy's exponential works on several values at once."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-values))


def _later_layers(model: Any, values: np.ndarray) -> np.ndarray:
    from sklearn.neural_network._base import ACTIVATIONS

    for weights, bias in zip(model.coefs_[1:], model.intercepts_[1:], strict=True):
        ACTIVATIONS[model.activation](values)
        values = values @ weights + bias
    ACTIVATIONS[model.out_activation_](values)
    return values


def _first_layer(model: Any) -> tuple[np.ndarray, Any]:
    """The (feature, output) weights and the intercept."""
    if hasattr(model, "coefs_"):
        return model.coefs_[0].astype(float), model.intercepts_[0]
    weights = np.atleast_2d(model.coef_).T.astype(float)
    return weights, model.intercept_ - (model._x_mean @ weights if hasattr(model, "_x_mean") else 0)


class LinearRoute:
    """Terms are rounded to a grid on which sums are exact, so rows with equal values tie."""

    name = "linear"

    def __init__(
        self,
        model: Any,
        inverse_link: Callable[[np.ndarray], np.ndarray],
        preparation: Preparation,
        workload: Workload,
    ) -> None:
        self.preparation, self.inverse_link, self.read = preparation, inverse_link, workload.read
        self.weights, self.intercept = _first_layer(model)
        self.is_additive = inverse_link is np.asarray and workload.keeps_sums
        self.has_layers = hasattr(model, "coefs_")
        self.features = [preparation.features_of(unit) for unit in workload.units]
        sample = as_numbers(preparation(workload.sample.arguments[0]))
        usual = np.median(np.abs(sample) @ np.abs(self.weights), axis=0)
        self.reach = np.ldexp(
            1.0, np.frexp(usual.max() if self.has_layers else usual)[1] + _HEADROOM_BITS
        )

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        values = as_numbers(self.preparation(feed.arguments[0]))
        step = max(_TERMS_AT_ONCE // self.weights.size, 64) if self.has_layers else feed.size
        prepared = Feed((values,), (1,), feed.donors)
        if step >= feed.size:
            return self._predict_rows(prepared, swaps, tick)
        parts = (prepared.subset(np.r_[rows]) for rows in even_slices(feed.size, step))
        return Predictions.joined(self._predict_rows(part, swaps, tick) for part in parts)

    def _predict_rows(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        terms = self._terms(np.asarray(feed.arguments[0]))
        own = terms[:, : feed.size].sum(axis=0)
        baseline = self._finished(own)
        swapped = np.empty((len(swaps), feed.draws, *baseline.shape))
        for predictions, swap in zip(swapped, swaps, strict=True):
            part = terms[features_in(self.features, swap)].sum(axis=0)
            predictions[:] = self._finished(own - part[: feed.size] + part.take(feed.donors, 0))
            tick(feed.donors.size)
        if self.has_layers:  # their products round by a row's place, and no change must stay none
            unchanged = self._finished(np.stack([own] * feed.draws))
            swapped = np.where(swapped == unchanged, baseline, swapped)
        return Predictions(baseline, swapped)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        if self.has_layers:
            raise Unsupported("a hidden layer for each step would take too much memory")
        terms = self._terms_of_units(feed)
        totals = terms.sum(axis=0)
        sums = np.empty((feed.draws, 2, len(terms) + 1, feed.size, terms.shape[2]))
        for (away, back), order, donors in zip(sums, orders, feed.donors, strict=True):
            passed = np.zeros_like(away)
            np.cumsum((terms.take(donors, 1) - terms[:, : feed.size])[order], 0, out=passed[1:])
            away[:], back[:] = totals[: feed.size] + passed, totals[donors] - passed
            tick(2 * len(passed) * feed.size)
        return self._finished(sums)

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        if not self.is_additive:
            raise Unsupported("its predictions are not sums of terms")
        terms = self._finished(self._terms_of_units(feed))
        tick(2 * (len(terms) + 1) * feed.donors.size)
        return terms[:, : feed.size] - terms.take(feed.donors, 1).swapaxes(0, 1)

    def _terms_of_units(self, feed: Feed) -> np.ndarray:
        terms = self._terms(as_numbers(self.preparation(feed.arguments[0])))
        return np.stack([terms[features].sum(axis=0) for features in self.features])

    def _terms(self, values: np.ndarray) -> np.ndarray:
        """(feature, row, output); NaN for a row that is missing a value or is off the grid."""
        step = self.reach / 2**51
        with np.errstate(invalid="ignore", over="ignore"):
            terms = np.multiply(values.T[..., None], (self.weights / step)[:, None], order="C")
            on_grid = (np.abs(values) @ np.abs(self.weights) < self.reach).all(axis=1)
        terms[:, ~on_grid] = np.nan
        return np.rint(terms, out=terms) * step

    def _finished(self, sums: np.ndarray) -> np.ndarray:
        flat = sums.reshape(-1, sums.shape[-1]) + self.intercept
        found = self.read(self.inverse_link(flat), len(flat))
        found[np.isnan(flat[:, 0])] = np.nan  # a function as `output` may not pass it on
        return found.reshape(*sums.shape[:-1], -1)
