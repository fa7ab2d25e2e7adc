"""BoundInputs a block to the kernel, a batch of rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._inputs.block import Argument, Block, Swap, Tick
from patchimp._routes.forest.trees import Forest, pack
from patchimp._routes.preparation import Preparation, features_in
from patchimp._routes.route import Predictions, Workload

_BATCH_BYTES = 8 << 20
_MOST_SWAPS = 65_534  # in one walk, as the kernel numbers them in 16 bits


class ForestRoute:
    name = "forest"

    def __init__(self, forest: Forest, preparation: Preparation, workload: Workload) -> None:
        self.trees = pack(forest.trees)
        self.preparation, self.encode = preparation, forest.encode
        self.finish, self.read = forest.finish, workload.read
        self.precision, self.takes_missing = forest.precision, forest.takes_missing
        self.outputs = int(self.trees.first_outputs.max()) + self.trees.leaves.shape[1]
        self.features = [preparation.features_of(unit) for unit in workload.units]

    def predict(self, block: Block, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        from patchimp._routes.forest.kernel import MAX_DRAWS, MAX_ROWS

        values = self._values(block.arguments[0])
        sums = np.empty((block.size, self.outputs))
        swapped = np.empty((len(swaps), block.draws, block.size, self.outputs))
        for chosen, swap_of in self._rounds(swaps):
            row_bytes = (
                8 * min(block.draws, MAX_DRAWS) * (len(swap_of) + len(chosen) * self.outputs)
            )
            for rows in even_slices(block.size, min(MAX_ROWS, max(1, _BATCH_BYTES // row_bytes))):
                for draws in even_slices(block.draws, MAX_DRAWS):
                    donated = values[block.donors[draws, rows]]
                    found = self._walk(values[rows], donated, swap_of, len(chosen))
                    sums[rows], swapped[chosen, draws, rows] = found
                    tick(len(chosen) * donated.shape[0] * donated.shape[1])
        predictions = Predictions(self._finished(sums), self._finished(swapped))
        self._decline(predictions, values[:, ::2], block.donors)
        return predictions

    def _rounds(self, swaps: Sequence[Swap]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Swaps that share no feature, as one walk needs, and each column's swap among them."""
        left = {number: features_in(self.features, swap) for number, swap in enumerate(swaps)}
        while left:
            chosen: list[int] = []
            swap_of = np.full(len(self.preparation.sources), _MOST_SWAPS, np.uint16)
            for number, features in list(left.items()):
                if len(chosen) < _MOST_SWAPS and (swap_of[features] == _MOST_SWAPS).all():
                    swap_of[left.pop(number)] = len(chosen)
                    chosen.append(number)
            yield chosen, swap_of.clip(max=len(chosen)).repeat(2)

    def _values(self, table: Argument) -> np.ndarray:
        """Each feature as the model rounds it, in the two columns that the splits read."""
        features = self.encode(self.preparation(table))
        with np.errstate(over="ignore"):
            rounded = features.astype(self.precision)
        values = np.empty((*rounded.shape, 2))
        values[..., 0], values[..., 1] = rounded, np.where(np.isnan(rounded), -np.inf, rounded)
        return values.reshape(len(values), -1)

    def _walk(
        self, own: np.ndarray, donated: np.ndarray, swap_of: np.ndarray, swaps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        from patchimp._routes.forest.kernel import new_batch, walk_forest

        kept = swap_of == swaps
        donated[..., kept] = own[:, kept]
        by_row = np.ascontiguousarray(donated.transpose(1, 2, 0))
        batch = new_batch(own, by_row, swap_of, swaps + 1, self.outputs)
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
