"""Label cells: walk between each and a point of the background that is drawn at random."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES, PROCESS_BYTES
from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._maps.error import CELLS_IN_A_CHECK, random_orders
from patchimp._maps.models import MappedModels
from patchimp._maps.refusals import Sieve
from patchimp._maps.tasks import ModelTasks, rows_of

_MOST_DRAWS_IN_A_TASK = 8


@dataclass(frozen=True, eq=False)
class Labels:
    """Some cells, and their shares against random points. Each stage may add draws."""

    cells: Pool
    points: Pool
    shares: np.ndarray  # (draw, unit, cell, output); NaN where a model refused the walk
    donors: np.ndarray  # (draw, cell) positions among the points

    @classmethod
    def none(cls, cells: Pool, points: Pool, models: MappedModels) -> "Labels":
        """Return some cells that have no labels yet."""
        question, cell_count = models.question, len(cells.rows)
        shares = np.empty((0, len(question.units), cell_count, question.width), np.float32)
        return cls(cells, points, shares, np.empty((0, cell_count), np.intp))

    @property
    def draws(self) -> int:
        """How many labels each cell has, each against its own random donor."""
        return len(self.donors)

    @property
    def is_known(self) -> np.ndarray:
        """Whether each cell has all its labels."""
        return np.isfinite(self.shares).all(axis=(0, 1, 3))

    def with_draws(self, draws: int, witness: Pool, tasks: ModelTasks) -> "Labels":
        """Return the same cells with at least so many labels each.

        Each new label is a walk to a random one of the background's ``points``, made in tasks.
        """
        if draws <= self.draws:
            return self
        models, cell_count = tasks.models, len(self.cells.rows)
        new_draws = min(draws - self.draws, _MOST_DRAWS_IN_A_TASK)
        random = generator(models.question.method.seed, Stream.MAP_LABELS, self.draws)
        rows_by_label = np.argsort(self.points.labels)  # so that the store's order does not matter
        donors = random.choice(rows_by_label, (new_draws, cell_count))
        shares = np.empty((new_draws, *self.shares.shape[1:]), np.float32)

        # Each pair brings its own donor, so only one budget of pairs is made at a time.
        task_cells = min(CELLS_IN_A_CHECK, models.batch_rows(new_draws))
        task_cells = max(min(task_cells, BATCH_BYTES // (new_draws * models.row_bytes)), 1)
        batches = even_slices(cell_count, task_cells)
        tasks_at_once = PROCESS_BYTES // BATCH_BYTES
        for simultaneous in even_slices(len(batches), tasks_at_once):
            calls = []
            for cells in batches[simultaneous]:
                walk = partial(_shares, random_orders(new_draws, models, random), witness)
                calls.append((walk, self._pairs(cells, donors[:, cells])))
            for cells, answer in zip(
                batches[simultaneous], tasks.run("Labels", calls), strict=True
            ):
                shares[:, :, cells] = answer

        all_shares, all_donors = np.vstack([self.shares, shares]), np.vstack([self.donors, donors])
        return replace(self, shares=all_shares, donors=all_donors).with_draws(draws, witness, tasks)

    def _pairs(self, cell_slice: slice, donors: np.ndarray) -> Pool:
        """Return the pool of some cells with their (draw, cell) donors among the points."""
        donor_of_pair = np.arange(donors.size).reshape(donors.shape)
        donor_values = rows_of(self.points, donors.ravel()).values
        return rows_of(self.cells, cell_slice).donated_by(donor_values, donor_of_pair)


def _shares(orders: np.ndarray, witness: Pool, models: MappedModels, pairs: Pool) -> np.ndarray:
    """Return the (draw, unit, cell, output) shares of some pairs, or NaN for cells refused."""
    blanks = np.full((*orders.shape, len(pairs.rows), models.question.width), np.nan, np.float32)
    return Sieve(partial(models.shares_by_draw, orders=orders), witness).fill(blanks, pairs)
