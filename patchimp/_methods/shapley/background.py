"""The points that a model's values are measured from, and which pairs of them it predicts.

A background is all the points of a family. The solve from shares to values holds for one function,
so each fold's model has a graph of its own over all of them. It predicts only the pairs that hold
one of its scored points, and the whole first cycle, which ties every other point to those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._methods.donors import Donors, check_pairs
from patchimp._methods.shapley.donor_graph import DonorGraph


def fresh_cycles(rows: np.ndarray, labels: np.ndarray, draws: int, seed: int) -> Donors:
    """Draw a new cycle for each draw, as steps along one cycle would join the points badly.

    ``labels`` are those of all the store's rows. Rows at one location may meet, because they belong
    to the mean prediction like any other.
    """
    check_pairs(draws, len(rows))
    rows = rows[np.argsort(labels[rows], kind="stable")]  # so the store's order does not matter
    cycles = [
        generator(seed, Stream.SHAPLEY_CYCLES, draw).permutation(len(rows)) for draw in range(draws)
    ]
    donors = np.empty((draws, len(rows)), np.intp)
    for draw, cycle in enumerate(cycles):
        donors[draw, cycle] = rows[np.roll(cycle, -1)]
    return Donors(rows[cycles[0]], donors[:, cycles[0]])


def donor_positions(cycles: Donors) -> np.ndarray:
    """Return the (draw, row) position of each donor, with the rows in the store's order.

    A position counts among those rows, and not in the store.
    """
    store_order = np.argsort(cycles.rows)
    position_of_row = np.empty(cycles.rows.max() + 1, np.intp)
    position_of_row[cycles.rows[store_order]] = np.arange(len(store_order))
    return position_of_row[cycles.donors[:, store_order]]


class DrawBatch(NamedTuple):
    """Some of a pool's rows, with their donors in some draws."""

    pool: Pool  # of just those pairs
    draws: slice
    rows_in_pool: slice | np.ndarray  # their positions in the whole pool
    is_scored: bool  # whether they are the model's scored rows, which come with every draw


@dataclass(frozen=True, eq=False)
class FamilyBackground:
    """One model's view of its family's points."""

    rows: np.ndarray  # sorted positions in the store
    donors: np.ndarray  # (draw, row) positions among the rows
    is_scored: np.ndarray  # (row,): whether this model scores it

    @property
    def scored_index(self) -> slice | np.ndarray:
        """An index that takes the model's scored rows from all the rows."""
        return slice(None) if self.is_scored.all() else np.flatnonzero(self.is_scored)

    def is_measured(self, positions: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Mark the (draw, row) pairs that the model predicts, for the rows at these positions.

        They are those in which it scores the row or the donor, and all those of the first draw.
        """
        is_measured = self.is_scored[positions] | self.is_scored[self.donors[:, positions]]
        is_measured[0] = True
        return is_measured

    def graph(self) -> DonorGraph:
        """Return the graph that joins each row to its donors, in the pairs that are predicted."""
        return DonorGraph(self.donors, self.is_measured())

    def batches(self, pool: Pool) -> Iterator[DrawBatch]:
        """Cut the pairs that the model predicts for a pool into batches with no pair missing.

        Its scored rows come with every draw. The family's other rows come one draw at a time.
        """
        positions = np.searchsorted(self.rows, pool.rows)
        is_scored = self.is_scored[positions]
        every_draw = slice(0, len(pool.donors))
        if is_scored.all():
            yield DrawBatch(pool, every_draw, slice(None), is_scored=True)
            return
        if is_scored.any():
            scored = np.flatnonzero(is_scored)
            yield DrawBatch(pool.subset(scored), every_draw, scored, is_scored=True)
        for draw, is_measured in enumerate(self.is_measured(positions)):
            unscored = np.flatnonzero(is_measured & ~is_scored)
            if unscored.size:
                one_draw = slice(draw, draw + 1)
                pairs = replace(pool, donors=pool.donors[one_draw]).subset(unscored)
                yield DrawBatch(pairs, one_draw, unscored, is_scored=False)
