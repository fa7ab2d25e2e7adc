"""Pass a feed to the kernels, a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._inputs.pool import Argument, Feed, Swap, Tick
from patchimp._routes.forest.trees import Forest, pack
from patchimp._routes.preparation import Preparation, features_in
from patchimp._routes.route import Predictions, Unsupported, Workload

_BATCH_BYTES = 8 << 20
_MOST_SWAPS = 65_534  # in one walk, as the kernel numbers them in 16 bits
_PAIRS_IN_CACHE = 256
_MOST_FORKS = 1 << 20  # of a few pairs in one tree


class ForestRoute:
    name = "forest"

    def __init__(self, forest: Forest, preparation: Preparation, workload: Workload) -> None:
        self.trees = pack(forest.trees)
        self.preparation, self.encode = preparation, forest.encode
        self.finish, self.read = forest.finish, workload.read
        self.precision, self.takes_missing = forest.precision, forest.takes_missing
        self.has_link, self.is_sum = forest.has_link or not workload.keeps_sums, forest.is_sum
        self.outputs = int(self.trees.first_outputs.max()) + self.trees.leaves.shape[1]
        self.any_sums = np.zeros(self.outputs)  # that `finish` and `read` accept
        self.any_sums[: self.trees.leaves.shape[1]] = self.trees.leaves[0] * len(self.trees.roots)
        self.features = [preparation.features_of(unit) for unit in workload.units]

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        from patchimp._routes.forest.kernel import MAX_DRAWS, MAX_ROWS

        values = self._values(feed.arguments[0])
        width = self._finished(self.any_sums[None]).shape[1]
        predictions = Predictions(
            np.empty((feed.size, width)), np.empty((len(swaps), feed.draws, feed.size, width))
        )
        for chosen, swap_of in self._rounds(swaps):
            row_bytes = 8 * min(feed.draws, MAX_DRAWS) * (len(swap_of) + len(chosen) * self.outputs)
            for rows in even_slices(feed.size, min(MAX_ROWS, max(1, _BATCH_BYTES // row_bytes))):
                for draws in even_slices(feed.draws, MAX_DRAWS):
                    donated = values[feed.donors[draws, rows]]
                    found = self._walk(values[rows], donated, swap_of, len(chosen))
                    predictions.baseline[rows] = self._finished(found[0])
                    predictions.swapped[chosen, draws, rows] = self._finished(found[1])
                    tick(len(chosen) * donated.shape[0] * donated.shape[1])
        predictions.baseline[self._doubtful(values, np.arange(feed.size)[None])[0]] = np.nan
        predictions.swapped[:, self._doubtful(values, feed.donors)] = np.nan
        return predictions

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        from patchimp._routes.forest import pair_kernels as kernels

        if not self.is_sum:
            raise Unsupported("each tree's value at each step would take too much memory")
        values, steps = self._values(feed.arguments[0]), orders.shape[1] + 1
        room = kernels.new_room(kernels.STRETCH, kernels.PAIRS_AT_ONCE * steps + 1)
        changes = np.zeros((feed.draws, 2, feed.size, steps + 1, self.outputs))
        for draw, step_of in enumerate(np.argsort(orders, axis=1)[:, self._unit_of()] + 1):
            ends = np.stack([np.arange(feed.size), feed.donors[draw]])
            for way, rows in product((0, 1), even_slices(feed.size, _PAIRS_IN_CACHE)):
                pairs = kernels.Pairs(values, ends[way, rows], ends[1 - way, rows])
                kernels.add_steps(self.trees, pairs, step_of.copy(), room, changes[draw, way, rows])
                tick(len(pairs.rows) * steps)
        walks = self._finished(changes[..., :-1, :].cumsum(axis=3).swapaxes(2, 3))
        return np.where(self._doubtful(values, feed.donors)[:, None, None, :, None], np.nan, walks)

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        from patchimp._routes.forest import pair_kernels as kernels

        if self.has_link:
            raise Unsupported("its predictions are not sums of leaves")
        values, units = self._values(feed.arguments[0]), len(self.features)
        if self._doubtful(values, feed.donors).any():
            raise Unsupported("the model may refuse some values")
        rows, donors = np.arange(feed.size).repeat(feed.draws), feed.donors.T.flatten()
        sums = np.zeros((len(rows), units, self.outputs))
        unit_of, room = self._unit_of(), kernels.new_room(kernels.FORK, 1 << 12, units)
        for some in even_slices(len(rows), _PAIRS_IN_CACHE):
            pairs = kernels.Pairs(values, rows[some], donors[some])
            while not kernels.add_shares(self.trees, pairs, unit_of, room, sums[some]):
                if len(room.ways) >= _MOST_FORKS:
                    raise Unsupported("its trees fork too often")
                sums[some], room = 0, kernels.new_room(kernels.FORK, 4 * len(room.ways), units)
            tick(len(pairs.rows) * 2 * (units + 1))
        # Added to any real leaves, the shares are scaled and arranged as predictions are.
        shares = self._finished(self.any_sums + sums) - self._finished(self.any_sums[None])
        return shares.reshape(feed.size, feed.draws, units, -1).transpose(1, 2, 0, 3)

    def _unit_of(self) -> np.ndarray:
        """Of each column that the splits read."""
        units = np.zeros(len(self.preparation.sources), np.intp)
        for unit, features in enumerate(self.features):
            units[features] = unit
        return units.repeat(2)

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

    def _doubtful(self, values: np.ndarray, donors: np.ndarray) -> np.ndarray:
        """The (draw, row) pairs with a value that the model may refuse, and is left to judge."""
        own = values[:, ::2]
        rows = (np.isinf(own) if self.takes_missing else ~np.isfinite(own)).any(axis=1)
        return rows[: donors.shape[1]] | rows[donors]
