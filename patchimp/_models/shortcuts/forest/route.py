"""Feed a block to the kernel, a batch of rows at a time."""

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._models.adapters.base import Workload
from patchimp._models.route import Argument, Block, Predictions, Tick
from patchimp._models.shortcuts.forest.trees import Forest, pack
from patchimp._models.shortcuts.preparation import Preparation

_BATCH_BYTES = 8 << 20


class ForestRoute:
    name = "forest"

    def __init__(self, forest: Forest, preparation: Preparation, workload: Workload) -> None:
        self.trees = pack(forest.trees)
        self.preparation, self.encode = preparation, forest.encode
        self.finish, self.read = forest.finish, workload.read
        self.precision, self.takes_missing = forest.precision, forest.takes_missing
        self.outputs = int(self.trees.first_outputs.max()) + self.trees.leaves.shape[1]
        self.swaps = len(workload.swaps)
        # The kernel gives a feature to one swap, so any later swap that shares it is declined.
        self.swap_of = np.full(len(preparation.sources), self.swaps)
        self.declined = np.zeros(self.swaps, bool)
        for number, swap in enumerate(workload.swaps):
            touched = preparation.features_of(swap)
            self.declined[number] = (self.swap_of[touched] < number).any()
            if not self.declined[number]:
                self.swap_of[touched] = number

    def predict(self, block: Block, tick: Tick) -> Predictions:
        from patchimp._models.shortcuts.forest.kernel import MAX_DRAWS, MAX_ROWS

        values = self._values(block.arguments[0])
        sums = np.empty((block.size, self.outputs))
        swapped = np.empty((self.swaps, block.draws, block.size, self.outputs))
        row_bytes = 8 * min(block.draws, MAX_DRAWS) * (values.shape[1] + self.swaps * self.outputs)
        for rows in even_slices(block.size, min(MAX_ROWS, max(1, _BATCH_BYTES // row_bytes))):
            for draws in even_slices(block.draws, MAX_DRAWS):
                donated = values[block.donors[draws, rows]]
                sums[rows], swapped[:, draws, rows] = self._walk(values[rows], donated)
                tick(self.swaps * donated.shape[0] * donated.shape[1])
        predictions = Predictions(self._finished(sums), self._finished(swapped))
        self._decline(predictions, values[:, ::2], block.donors)
        return predictions

    def _values(self, table: Argument) -> np.ndarray:
        """Each feature as the model rounds it, in the two columns that the splits read."""
        features = self.encode(self.preparation(table))
        with np.errstate(over="ignore"):
            rounded = features.astype(self.precision)
        values = np.empty((*rounded.shape, 2))
        values[..., 0], values[..., 1] = rounded, np.where(np.isnan(rounded), -np.inf, rounded)
        return values.reshape(len(values), -1)

    def _walk(self, own: np.ndarray, donated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from patchimp._models.shortcuts.forest.kernel import new_batch, walk_forest

        swap_of = self.swap_of.repeat(2).astype(np.uint16)
        kept = swap_of == self.swaps
        donated[..., kept] = own[:, kept]
        by_row = np.ascontiguousarray(donated.transpose(1, 2, 0))
        batch = new_batch(own, by_row, swap_of, self.swaps + 1, self.outputs)
        walk_forest(self.trees, batch)
        return batch.sums, batch.changes[:, :-1].transpose(1, 3, 0, 2) + batch.sums

    def _finished(self, sums: np.ndarray) -> np.ndarray:
        flat = sums.reshape(-1, self.outputs)
        return self.read(self.finish(flat), len(flat)).reshape(*sums.shape[:-1], -1)

    def _decline(self, predictions: Predictions, values: np.ndarray, donors: np.ndarray) -> None:
        """Leave to the model itself the values that it may refuse."""
        doubtful = (np.isinf(values) if self.takes_missing else ~np.isfinite(values)).any(axis=1)
        own = doubtful[: donors.shape[1]]
        predictions.baseline[own] = np.nan
        predictions.swapped[:, own | doubtful[donors]] = np.nan
        predictions.swapped[self.declined] = np.nan
