"""Measure a map's error at some of its own cells, and add draws until it is small enough.

Cells that share their donors share their error too, so the map cannot show it. A *check* gives
each of a few cells several *estimates* of its true values that are noisy, but unbiased and
independent. Their spread tells how noisy their mean is. A value's squared distance from that mean,
less that noise, is the square of the value's own error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from patchimp._core.errors import warn
from patchimp._inputs.pool import Pool
from patchimp._maps.explainer import Attributor, Explainer
from patchimp._maps.models import MappedModels
from patchimp._maps.refusals import Sieve
from patchimp._maps.tasks import ModelTasks
from patchimp._methods import Shapley

CHECKED_CELLS = 256
CELLS_IN_A_CHECK = 32
# The draws that are tried. Steps this coarse give most parts of a map the draws of the whole.
DRAWS_TO_TRY = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)

# The estimates of a cell. A smaller error is seen only through less noise, so they go by the draws.
_FEWEST_ESTIMATES = 16
_FEWEST_FOR_A_DRAW = 2
_MOST_FOR_A_DRAW = 32
_MOST_ESTIMATES = 1024
_ROUNDING = 1e-3  # a relative noise that is not worth removing
_SEEN_THROUGH_NOISE = 1 / 9  # the least squared error that a check can see, as a share of its noise

# Shares of the goal. The measure has an error of its own, so it must be clearly under the goal.
_ENOUGH = 0.9
_AIM = 0.85


class MapError(NamedTuple):
    """The root mean square error of a map's attributions."""

    by_feature: np.ndarray  # (feature, output), in the attributions' own units
    relative: float  # to the true values, over all features and classes; of the worst target

    @classmethod
    def none(cls, models: MappedModels) -> "MapError":
        """Return the error of exact values."""
        return cls(np.zeros((len(models.question.names), models.question.width)), 0.0)


@dataclass(frozen=True)
class Check:
    """Some cells, each with a donor for each of its estimates."""

    cells: Pool
    pairs: Pool  # the same cells, with (estimate, cell) donors
    orders: np.ndarray  # (estimate, unit)
    # The donors' own attributions, as (unit, donor, output). A pair's shares lead from the donor
    # to the cell, so with these they estimate the cell's. None if the donor is the starting point.
    donor_values: np.ndarray | None = None


class _Squares(NamedTuple):
    """Sums of squares over the cells of some checks. Each array is (feature, output)."""

    cell_count: int  # that could be attributed
    errors: np.ndarray  # which the noise may take below 0
    noise: np.ndarray  # the variance of the mean of a cell's estimates
    true_values: np.ndarray


Fit = TypeVar("Fit")


def within_error(
    method: Shapley,
    fit: Callable[[int], Fit],
    measure: Callable[[Fit], MapError],
    draws_to_try: Sequence[int],
) -> tuple[Fit, MapError]:
    """Prepare an attributor with ever more draws, until its error meets the method's goal.

    ``fit`` prepares one for a number of draws, and ``measure`` finds its error. Draws that the user
    gave are taken as they are. Return the last that was prepared, with its error.
    """
    draws = method.draws or draws_to_try[0]
    while True:
        fitted = fit(draws)
        error = measure(fitted)
        next_draws = method.draws or draws_to_meet_goal(method, error, draws, draws_to_try)
        if next_draws == draws:
            return fitted, error
        draws = next_draws


def draws_to_meet_goal(
    method: Shapley, error: MapError, draws: int, draws_to_try: Sequence[int]
) -> int:
    """Return the draws that should meet the goal, or the most that are tried, given one error.

    ``error`` was measured with ``draws``, and falls as their square root. The aim is a little under
    the goal, as the measure has an error of its own.
    """
    if error.relative <= _ENOUGH * method.error:
        return draws
    needed = draws * (error.relative / (_AIM * method.error)) ** 2
    return next((count for count in draws_to_try if count >= needed), draws_to_try[-1])


def warn_if_short(method: Shapley, error: MapError, draws: int) -> None:
    """Warn if the cap on the draws kept a map from meeting its goal."""
    if method.draws is None and error.relative > method.error:
        needed = int(draws * (error.relative / method.error) ** 2) + 1
        warn(
            f"The map's attributions are {100 * error.relative:.2g}% off, which is over "
            f"error={method.error:g}, as a map takes at most {DRAWS_TO_TRY[-1]} draws unless told "
            f"to. It would take about Shapley(draws={needed})."
        )


def random_orders(count: int, models: MappedModels, random: np.random.Generator) -> np.ndarray:
    """Return (count, unit) orders of the units, each drawn anew."""
    return random.permuted(models.orders(1).repeat(count, axis=0), axis=1)


def measure_error(
    attributor: Attributor,
    make_checks: Callable[[int], Sequence[Check]],
    witness: Pool,
    tasks: ModelTasks,
) -> MapError:
    """Measure an attributor's error at some cells, against noisy but unbiased estimates.

    ``make_checks`` takes a number of estimates, and returns batches of cells with a random donor
    for each. Estimates are added until their noise is less than the error. ``squares`` holds
    (feature, output) sums over the cells: of that noise, the errors and the true values.
    """
    # Classes share one unit, so they are summed with the features. Each target has its own.
    sum_by_target = partial(np.sum, axis=0 if tasks.models.question.by_target else None)
    estimate_count = max(_FEWEST_FOR_A_DRAW * attributor.draws, _FEWEST_ESTIMATES)
    estimate_count = min(estimate_count, _MOST_ESTIMATES)
    most_estimates = min(_MOST_FOR_A_DRAW * attributor.draws, _MOST_ESTIMATES)
    while True:
        squares = _run_checks(attributor, make_checks(estimate_count), witness, tasks)
        # Sums of squares, each by target, or one number for all classes.
        noise, true_values = sum_by_target(squares.noise), sum_by_target(squares.true_values)
        errors = np.maximum(sum_by_target(squares.errors), _SEEN_THROUGH_NOISE * noise)
        excess_noise = _largest_ratio(noise, np.maximum(errors, _ROUNDING**2 * true_values))
        if excess_noise <= 1 or estimate_count >= most_estimates:
            break
        estimate_count = min(estimate_count * (int(excess_noise) + 1), most_estimates)
    by_feature = np.maximum(squares.errors, _SEEN_THROUGH_NOISE * squares.noise)
    relative = np.sqrt(_largest_ratio(errors, np.maximum(true_values, errors)))
    return MapError(np.sqrt(by_feature / (squares.cell_count or 1)), float(relative))


def _largest_ratio(dividends: np.ndarray, divisors: np.ndarray) -> float:
    """Return the largest ratio among the targets, taking 0 / 0 as 0."""
    return float(np.max(dividends / np.where(divisors > 0, divisors, 1)))


def _run_checks(
    attributor: Attributor, checks: Sequence[Check], witness: Pool, tasks: ModelTasks
) -> _Squares:
    """Compare an attributor with independent estimates at each check's cells, in tasks.

    Return the sums of squares of its errors, of the estimates' noise and of the true values.
    """
    calls = [
        (partial(_squares_of_check, attributor, witness, check), check.cells) for check in checks
    ]
    by_field = zip(*tasks.run("Measuring the error", calls), strict=True)
    return _Squares(*(np.sum(by_check, axis=0) for by_check in by_field))


def _squares_of_check(
    attributor: Attributor, witness: Pool, check: Check, models: MappedModels, cells: Pool
) -> _Squares:
    """Compare the attributor's values at some cells with the mean of their noisy estimates.

    Return (feature, output) sums of squares: of the errors, the noise and the true values. An
    estimate is a cell's shares against a random donor, plus that donor's own values. ``cells`` are
    the check's own, with the tick of the task. The `Sieve` leaves refused cells NaN.
    """
    cell_count, pairs = len(cells.rows), check.pairs.metered(cells.tick)
    values = Explainer(models, witness).attribute(cells, attributor, np.ones(cell_count, bool))
    shape = len(check.orders), *values.shape  # (estimate, unit, cell, output)
    estimates = np.full(shape, np.nan)
    Sieve(partial(models.shares_by_draw, orders=check.orders), witness).fill(estimates, pairs)
    if check.donor_values is not None:
        donor_of_pair = pairs.donors - cell_count  # as the donors follow the cells in a pool
        estimates += check.donor_values[:, donor_of_pair].swapaxes(0, 1)

    is_known = ~np.isnan(values[0, :, 0] + estimates[0, 0, :, 0])  # (cell,)
    reported = slice(len(models.question.names))
    mean = estimates.mean(axis=0)[reported, is_known]  # (feature, cell, output)
    noise = estimates.var(axis=0, ddof=1)[reported, is_known] / len(estimates)
    # The square of a noisy number is too large by the noise's variance.
    errors = (values[reported, is_known] - mean) ** 2 - noise
    true_values = mean**2 - noise  # squared, as the errors are
    known_count = int(is_known.sum())
    return _Squares(known_count, errors.sum(axis=1), noise.sum(axis=1), true_values.sum(axis=1))
