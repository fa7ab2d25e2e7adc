"""A sum of trees needs no donors: `forest/terms.py` gives its values against a whole background."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from patchimp._core.budgets import PROCESS_BYTES
from patchimp._inputs.pool import Pool
from patchimp._routes.forest.route import ForestRoute
from patchimp._routes.runner import Runner

if TYPE_CHECKING:
    from patchimp._routes.forest.term_kernels import Tables
    from patchimp._routes.forest.terms import Terms

_TABLE_BYTES_OF_A_MODEL = PROCESS_BYTES // 2
_TABLE_BYTES_OF_ALL_MODELS = 2 * PROCESS_BYTES
# A background's effect is judged by the tops of the trees, which hold their strong interactions.
_SLOTS_FOR_EFFECTS = 5


def is_sum_of_trees(runner: Runner) -> bool:
    """Return whether a model's shortcut reads it as a sum of leaves, with no link after them."""
    return isinstance(runner.shortcut, ForestRoute) and runner.shortcut.is_additive


@dataclass(frozen=True, eq=False)
class ExactTrees:
    """The Shapley values of one model against one background.

    It does not ask whether the model would refuse a row, so the caller must have predicted it.
    """

    runner: Runner
    route: ForestRoute
    terms: "Terms"
    tables: "Tables"

    @classmethod
    def of(cls, runner: Runner, background: Iterable[Pool], model_count: int = 1) -> "ExactTrees":
        """Pass once over a background, for a sum of trees that shares memory with other models."""
        route = runner.shortcut
        assert isinstance(route, ForestRoute)
        table_bytes = min(_TABLE_BYTES_OF_A_MODEL, _TABLE_BYTES_OF_ALL_MODELS // model_count)
        terms = route.terms(table_bytes)
        tables = terms.tables(_lanes_of_rows(runner, route, pool) for pool in background)
        return cls(runner, route, terms, tables)

    @property
    def is_cut(self) -> bool:
        """Whether the trees were too deep for their tables, and so leave a remainder to sample."""
        return self.terms.remainder is not None

    def values(self, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) values of a pool's rows, but for any remainder."""
        lanes = _lanes_of_rows(self.runner, self.route, pool)
        return self.runner.for_every_unit(self.terms.values(self.tables, lanes))

    def remainder_shares(self, pool: Pool) -> np.ndarray:
        """Return the remainder's (draw, unit, row, output) shares of a pool's pairs."""
        assert self.terms.remainder is not None
        lanes = _lanes(self.runner, self.route, pool)
        shares = self.route.shares_in(self.terms.remainder, lanes, pool.donors, pool.tick)
        return self.runner.for_every_unit(shares)

    def pair_shares(self, pool: Pool) -> np.ndarray:
        """Return (draw, unit, row, output) stand-ins for the shares of a pool's pairs.

        They add up as shares do, and have the same mean over the background, with less noise.
        """
        lanes = _lanes(self.runner, self.route, pool)
        values = self.terms.values(self.tables, lanes)  # (unit, row of the pool, output)
        shares = values[:, : len(pool.rows)] - values[:, pool.donors].swapaxes(0, 1)
        if self.terms.remainder is not None:
            shares += self.route.shares_in(self.terms.remainder, lanes, pool.donors, pool.tick)
        return self.runner.for_every_unit(shares)

    def background_effects(self, probes: Pool) -> "BackgroundEffects":
        """Prepare to find what each point does, as part of the background, to rows like these."""
        lanes = _lanes_of_rows(self.runner, self.route, probes)
        signs = np.sign(self.terms.values(self.tables, lanes))
        weights = (signs - signs.mean(axis=1, keepdims=True)) / len(lanes)
        most_slots = min(_SLOTS_FOR_EFFECTS, self.terms.most_slots)
        tops = self.route.terms(_TABLE_BYTES_OF_A_MODEL, most_slots)
        return BackgroundEffects(self, tops, lanes, weights)


@dataclass(frozen=True, eq=False)
class BackgroundEffects:
    """How a point of the background moves the mean size of other rows' values, by interactions.

    An interval needs this, and would otherwise see it in the draws. It is the mean, over some
    *probes*, of a probe's shares against the point, each times the centred sign of its value.
    """

    trees: ExactTrees
    tops: "Terms"  # the trees, cut short
    probes: np.ndarray  # (probe, lane)
    weights: np.ndarray  # (unit, probe, output)

    def __call__(self, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) effects of a pool's rows, but for a constant."""
        lanes = _lanes_of_rows(self.trees.runner, self.trees.route, pool)
        # Shares change sign when a pair changes places.
        effects = -self.tops.values_by_unit_weights(self.probes, self.weights, lanes)
        return self.trees.runner.for_every_unit(effects)


def _lanes(runner: Runner, route: ForestRoute, pool: Pool) -> np.ndarray:
    """Return the (row of the pool, lane) values of a pool's rows and donors."""
    with runner.bound.thread_settings():
        return route.lanes(runner.bound.inputs.feed(pool))


def _lanes_of_rows(runner: Runner, route: ForestRoute, pool: Pool) -> np.ndarray:
    """Return the (row, lane) values of a pool's rows, without their donors."""
    values = {source: array[: len(pool.rows)] for source, array in pool.values.items()}
    return _lanes(runner, route, Pool.alone(values, pool.rows, pool.labels))
