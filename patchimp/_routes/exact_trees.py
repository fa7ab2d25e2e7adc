"""A sum of trees needs no donors: `forest/terms.py` gives its values against a whole background."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from patchimp._core.budgets import PROCESS_BYTES
from patchimp._inputs.pool import Pool
from patchimp._models.rescaled import LARGEST_LOGIT
from patchimp._routes.forest.route import ForestRoute
from patchimp._routes.runner import Runner

if TYPE_CHECKING:
    from patchimp._routes.forest.term_kernels import Tables
    from patchimp._routes.forest.terms import Terms

_TABLE_BYTES_OF_A_MODEL = PROCESS_BYTES
_TABLE_BYTES_OF_ALL_MODELS = 2 * PROCESS_BYTES
# A background's effect is judged by the tops of the trees, which hold their strong interactions.
_SLOTS_FOR_EFFECTS = 5


def exact_trees(
    runners: Sequence[Runner], background_of: Callable[[int], Iterable[Pool]]
) -> list["ExactTrees | None"]:
    """Prepare the exact Shapley values of each model that is a sum of trees; None for any other.

    ``background_of(model_number)`` gives a model's background in parts. It may be called twice.
    Each model's tables sum up its background, for each term. The list is in the runners' order.
    """
    route_by_model = {}
    for model_number, runner in enumerate(runners):
        route = runner.shortcut
        if not isinstance(route, ForestRoute) or not route.outputs_are_leaf_sums:
            continue
        if route.log_odds_per_sum is None or not _has_clipped_logit(
            runner, background_of(model_number)
        ):
            route_by_model[model_number] = route

    by_model: list[ExactTrees | None] = [None] * len(runners)
    for model_number, route in route_by_model.items():
        runner = runners[model_number]
        terms = route.terms(
            min(_TABLE_BYTES_OF_A_MODEL, _TABLE_BYTES_OF_ALL_MODELS // len(route_by_model))
        )
        tables = terms.tables(
            _lanes_of_rows(runner, route, pool) for pool in background_of(model_number)
        )
        by_model[model_number] = ExactTrees(runner, route, terms, tables)
    return by_model


def _has_clipped_logit(runner: Runner, background: Iterable[Pool]) -> bool:
    """Return whether any point's logit is held at its bound, where it is no sum of leaves."""
    logits_by_pool = (runner.bound.predict_unswapped(pool) for pool in background)
    return any(np.isclose(np.abs(of_pool), LARGEST_LOGIT).any() for of_pool in logits_by_pool)


@dataclass(frozen=True, eq=False)
class ExactTrees:
    """The Shapley values of one model against one background.

    It does not ask whether the model would refuse a row, so the caller must have predicted it.
    """

    runner: Runner
    route: ForestRoute
    terms: "Terms"
    tables: "Tables"

    @property
    def is_cut(self) -> bool:
        """Whether the trees were too deep for their tables, and so leave a remainder to sample."""
        return self.terms.remainder is not None

    def predict(self, pool: Pool) -> np.ndarray:
        """Return the (row, output) predictions for a pool's rows, in the quickest way."""
        if self.route.is_slow_to_predict:
            by_route = self.route.predict_unswapped(_lanes_of_rows(self.runner, self.route, pool))
            if by_route is not None:
                return by_route
        return self.runner.bound.predict_unswapped(pool)

    def values(self, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) Shapley values of a pool's rows, but for any remainder."""
        lanes = _lanes_of_rows(self.runner, self.route, pool)
        return self.runner.for_every_unit(self.terms.values(self.tables, lanes))

    def remainder_shares(self, pool: Pool) -> np.ndarray:
        """Return the remainder's (draw, unit, row, output) shares of a pool's pairs."""
        if self.terms.remainder is None:
            draws, row_count = pool.donors.shape
            return np.zeros(
                (draws, len(self.runner.units), row_count, self.terms.term_values.shape[1])
            )
        lanes = _lanes(self.runner, self.route, pool)
        shares = self.route.shares_in(self.terms.remainder, lanes, pool.donors, pool.tick)
        return self.runner.for_every_unit(shares)

    def pair_shares(self, pool: Pool) -> np.ndarray:
        """Return (draw, unit, row, output) stand-ins for the shares of a pool's pairs.

        They add up as shares do, and have the same mean over the background, with less noise.

        Each is the row's exact Shapley value less its donor's, plus the remainder's share.
        """
        lanes = _lanes(self.runner, self.route, pool)
        values = self.terms.values(self.tables, lanes)  # (unit, row of the pool, output)
        shares = values[:, : len(pool.rows)] - values[:, pool.donors].swapaxes(0, 1)
        if self.terms.remainder is not None:
            shares += self.route.shares_in(self.terms.remainder, lanes, pool.donors, pool.tick)
        return self.runner.for_every_unit(shares)

    def background_effects(self, probes: Pool) -> "BackgroundEffects":
        """Prepare to find how a background point moves the mean absolute Shapley value of rows.

        The ``probes`` stand for those rows. The mean absolute value changes with each probe's
        value by that value's sign, so the (unit, probe, output) signs, centred and divided by
        the number of probes, are the probes' weights. The trees are cut short, as their first
        splits hold the strong interactions.
        """
        lanes = _lanes_of_rows(self.runner, self.route, probes)
        signs = np.sign(self.terms.values(self.tables, lanes))
        weights = (signs - signs.mean(axis=1, keepdims=True)) / len(lanes)
        most_slots = min(_SLOTS_FOR_EFFECTS, self.terms.most_slots)
        shallow_terms = self.route.terms(_TABLE_BYTES_OF_A_MODEL, most_slots)
        # The remainder is not used, and is as large as the forest.
        shallow_terms = replace(shallow_terms, remainder=None)
        return BackgroundEffects(self, shallow_terms, lanes, weights)


@dataclass(frozen=True, eq=False)
class BackgroundEffects:
    """How a point of the background moves the mean size of other rows' values, by interactions.

    An interval needs this, and would otherwise see it in the draws. It is the mean, over some
    *probes*, of a probe's shares against the point, each times the centred sign of its value.
    """

    trees: ExactTrees
    shallow_terms: "Terms"  # the trees, cut short
    probe_lanes: np.ndarray  # (probe, lane)
    probe_weights: np.ndarray  # (unit, probe, output)

    def __call__(self, pool: Pool) -> np.ndarray:
        """Return how each of a pool's rows, as background, moves the mean absolute Shapley value.

        The effects are (unit, row, output), and average about 0. The probes are (probe, lane)
        rows that stand for those being explained, and their weights the centred signs of their
        values.
        """
        lanes = _lanes_of_rows(self.trees.runner, self.trees.route, pool)
        with_probes = np.vstack([lanes, self.probe_lanes])
        shares = self.shallow_terms.weighted_shares(
            with_probes, donor_lanes=self.probe_lanes, donor_weights=self.probe_weights
        )
        of_rows, of_probes = np.split(shares, [len(lanes)], axis=1)
        # Shares change sign when a pair changes places.
        effects = of_probes.mean(axis=1, keepdims=True) - of_rows
        return self.trees.runner.for_every_unit(effects)


def _lanes(runner: Runner, route: ForestRoute, pool: Pool) -> np.ndarray:
    """Return the (row of the pool, lane) values of a pool's rows and donors."""
    with runner.bound.thread_settings():
        return route.lanes(runner.bound.inputs.feed(pool))


def _lanes_of_rows(runner: Runner, route: ForestRoute, pool: Pool) -> np.ndarray:
    """Return the (row, lane) values of a pool's rows, without their donors."""
    array_by_source = {source: array[: len(pool.rows)] for source, array in pool.values.items()}
    return _lanes(runner, route, Pool.alone(array_by_source, pool.rows, pool.labels))
