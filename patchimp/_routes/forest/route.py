"""Pass a feed to the kernels, a batch of rows at a time.

The kernels are imported by the methods that use them, as Numba is optional and slow to load.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.pool import Feed, Swap, Tick
from patchimp._routes.forest.trees import LANES_PER_COLUMN, Forest, PackedTrees, as_lanes, pack
from patchimp._routes.preparation import Preparation, swapped_columns
from patchimp._routes.route import Predictions, Unsupported, Workload

if TYPE_CHECKING:
    from patchimp._routes.forest.terms import Terms

_MOST_SWAPS = 65_534  # in one pass, as the kernel numbers them in 16 bits
_PAIRS_IN_CACHE = 256  # of a row and its donor, whose values the processor's cache can hold
# Room for the paths of a few pairs through one tree starts small, and grows as it is outrun.
_FIRST_PATHS = 1 << 12
_MOST_PATHS = 1 << 20
_GROWTH = 4
# A small change is enlarged before it is added to a prediction, which may be only a float32.
_MAGNIFICATION = 2.0**20
_CERTAIN_LOG_ODDS = 100  # which outweigh any constant that a booster starts from


class _SwapPass(NamedTuple):
    """Swaps that share no column, so that one pass through the trees can make them all."""

    swaps: list[int]  # their positions among all the swaps
    swap_of_lane: np.ndarray  # a position in `swaps`; its length for a lane that none replaces


def outputs_are_leaf_sums(forest: Forest, workload: Workload) -> bool:
    """Return whether the scored outputs are sums of a forest's leaves, but for scale and shift.

    They are if nothing follows that is not linear, or if the ``workload`` scores the log odds of
    a logistic model.
    """
    if workload.reads_log_odds:
        return forest.log_odds_per_sum is not None
    return workload.has_linear_outputs and not forest.has_link


class ForestRoute:
    """Predicts swaps from the sums of leaves. It declines values that the model may refuse."""

    name = "forest"

    def __init__(self, forest: Forest, preparation: Preparation, workload: Workload) -> None:
        """Pack a forest's trees for the kernels, and note how its sums of leaves become outputs.

        ``preparation`` is a pipeline's steps before the trees. ``workload`` has the units to
        swap, and the function that reads the model's raw output as (row, output).
        """
        # The forest is not kept, so that its trees travel to workers only in their packed form.
        self.trees = pack(forest.trees)
        self.table_to_numbers = forest.table_to_numbers
        self.comparison_dtype = forest.comparison_dtype
        self.takes_missing = forest.takes_missing
        self.sums_to_raw_output = forest.sums_to_raw_output
        self.has_output_per_tree = forest.has_output_per_tree  # not added up, as for quantiles
        self.is_slow_to_predict = forest.is_slow_to_predict
        self.is_additive = not forest.has_link and workload.has_linear_outputs
        # Set only if the outputs are log odds, and so are sums of leaves in spite of the link.
        self.log_odds_per_sum = forest.log_odds_per_sum if workload.reads_log_odds else None
        self.outputs_are_leaf_sums = outputs_are_leaf_sums(forest, workload)
        self.preparation = preparation
        self.read_outputs = workload.read_outputs
        self.columns_by_unit = [preparation.columns_of(unit) for unit in workload.units]

        outputs_per_tree = self.trees.leaves.shape[1]
        self.n_sums = self.trees.n_sums
        # One row of sums that can be turned into outputs, such as a class's full vote.
        self.example_sums = np.zeros((1, self.n_sums))
        self.example_sums[0, :outputs_per_tree] = self.trees.leaves[0] * len(self.trees.roots)

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Return the predictions for the feed's rows as they are, and for each swap and draw.

        Swaps that share no column are all made in one pass through the trees. A prediction is
        NaN where the row or its donor is doubtful: it has a value that the model may refuse.
        """
        from patchimp._routes.forest.swap_kernel import MAX_DRAWS, MAX_ROWS, sum_leaves

        lanes = self.lanes(feed)  # (row of the pool, lane)
        n_outputs = self._predictions_from(self.example_sums).shape[1]
        baseline = np.empty((feed.size, n_outputs))
        swapped = np.empty((len(swaps), feed.draws, feed.size, n_outputs))
        for swap_positions, swap_of_lane in self._passes(swaps):
            n_swaps = len(swap_positions)
            floats_per_draw = len(swap_of_lane) + n_swaps * self.n_sums
            row_bytes = lanes.itemsize * floats_per_draw * min(feed.draws, MAX_DRAWS)
            batch_rows = min(MAX_ROWS, BATCH_BYTES // row_bytes)
            for rows in even_slices(feed.size, batch_rows):
                for draws in even_slices(feed.draws, MAX_DRAWS):
                    donors = feed.donors[draws, rows]
                    own_sums, swapped_sums = sum_leaves(
                        self.trees, lanes[rows], lanes[donors], swap_of_lane, n_swaps, self.n_sums
                    )
                    baseline[rows] = self._predictions_from(own_sums)
                    swapped[swap_positions, draws, rows] = self._predictions_from(swapped_sums)
                    tick(n_swaps * donors.size)
        baseline[self._doubtful_rows(lanes[: feed.size])] = np.nan
        swapped[:, self._doubtful_pairs(lanes, feed)] = np.nan
        return Predictions(baseline, swapped)

    def predict_unswapped(self, lanes: np.ndarray) -> np.ndarray | None:
        """Return (row, output) predictions for (row, lane) values; None if any may be refused."""
        from patchimp._routes.forest.swap_kernel import sum_own_leaves

        if self._doubtful_rows(lanes).any():
            return None
        return self._predictions_from(sum_own_leaves(self.trees, lanes))

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return the (draw, way, step, row, output) predictions for (draw, unit) orders.

        ``room`` is the kernel's scratch space. A walk is NaN where the row or its donor is
        doubtful: it has a value that the model may refuse.
        """
        from patchimp._routes.forest.shapley_kernels import PairBatch, add_steps, room_for_steps

        if self.has_output_per_tree:
            raise Unsupported("each tree's value at each step would take too much memory")
        lanes = self.lanes(feed)  # (row of the pool, lane)
        n_steps = orders.shape[1] + 1
        room = room_for_steps(n_steps)
        unit_of_lane = self._unit_of_lane()
        own_rows = np.arange(feed.size)
        # What each step adds to the sums of the step before. The kernel needs one spare step.
        changes = np.zeros((feed.draws, 2, feed.size, n_steps + 1, self.n_sums))
        for draw, (order, donors) in enumerate(zip(orders, feed.donors, strict=True)):
            step_of_unit = np.argsort(order) + 1  # step 0 is the start, where nothing is swapped
            step_of_lane = step_of_unit[unit_of_lane]
            for way, (starts, ends) in enumerate([(own_rows, donors), (donors, own_rows)]):
                for rows in even_slices(feed.size, _PAIRS_IN_CACHE):
                    pairs = PairBatch.of(lanes, starts[rows], ends[rows])
                    add_steps(self.trees, pairs, step_of_lane, room, changes[draw, way, rows])
                    tick(len(pairs.rows) * n_steps)
        sums = changes[..., :n_steps, :].cumsum(axis=3)  # (draw, way, row, step, sum)
        walks = self._predictions_from(sums.swapaxes(2, 3))
        # New axes stand for the way, the step and the output.
        is_doubtful = np.expand_dims(self._doubtful_pairs(lanes, feed), axis=(1, 2, 4))
        return np.where(is_doubtful, np.nan, walks)

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        """Return the exact (draw, unit, row, output) Shapley values of rows against donors."""
        if not self.is_additive:
            raise Unsupported("its predictions are not sums of leaves")
        lanes = self.lanes(feed)  # (row of the pool, lane)
        if self._doubtful_pairs(lanes, feed).any():
            raise Unsupported("the model may refuse some values")
        return self.shares_in(self.trees, lanes, feed.donors, tick, _MOST_PATHS)

    def shares_in(
        self,
        trees: PackedTrees,
        lanes: np.ndarray,
        donors: np.ndarray,
        tick: Tick,
        most_paths: float = np.inf,
    ) -> np.ndarray:
        """Return the (draw, unit, row, output) shares of some trees that add to the forest's sums.

        ``lanes`` is (row of the pool, lane), and ``donors`` has (draw, row) positions in it.
        ``room`` is the kernel's scratch space for paths down a tree. It grows until it suffices,
        or until it holds ``most_paths``.
        """
        from patchimp._routes.forest.shapley_kernels import PairBatch, add_shares, room_for_shares

        n_draws, n_rows = donors.shape
        n_units = len(self.columns_by_unit)
        unit_of_lane = self._unit_of_lane()
        # A row's pairs are adjacent, as they take much the same paths.
        row_of_pair = np.arange(n_rows).repeat(n_draws)
        donor_of_pair = donors.T.flatten()
        shares_of_sums = np.zeros((donors.size, n_units, self.n_sums))  # (pair, unit, sum)
        room = room_for_shares(_FIRST_PATHS, n_units)
        for batch in even_slices(donors.size, _PAIRS_IN_CACHE):
            pairs = PairBatch.of(lanes, row_of_pair[batch], donor_of_pair[batch])
            while not add_shares(trees, pairs, unit_of_lane, room, shares_of_sums[batch]):
                if len(room.paths) >= most_paths:
                    raise Unsupported("its trees fork too often")
                shares_of_sums[batch] = 0
                room = room_for_shares(_GROWTH * len(room.paths), n_units)
            tick(len(pairs.rows) * 2 * (n_units + 1))  # as many as the walks that this replaces
        by_row = self._to_output_changes(shares_of_sums).reshape(n_rows, n_draws, n_units, -1)
        return np.moveaxis(by_row, 0, 2)

    def terms(self, table_bytes: int, most_slots: int | None = None) -> "Terms":
        """Write the trees as a sum of terms, one for each split, for exact Shapley values.

        The outputs must be sums of leaves. Deep paths are cut until the terms' tables fit in
        ``table_bytes``, and until no path tests more than ``most_slots`` units.
        """
        from patchimp._routes.forest.terms import terms_of

        n_units, unit_of_lane = len(self.columns_by_unit), self._unit_of_lane()
        return terms_of(
            self.trees, unit_of_lane, n_units, self._to_output_changes, table_bytes, most_slots
        )

    def _to_output_changes(self, changes: np.ndarray) -> np.ndarray:
        """Turn (..., sum) changes in the sums of leaves into (..., output) changes.

        The outputs must be linear in the sums, as log odds are. A change is tried on
        ``example_sums``, one row of sums that the model could give.
        """
        if self.log_odds_per_sum is not None:
            # Probabilities round too coarsely to show more than which way each sum moves them.
            one_sum_raised = _CERTAIN_LOG_ODDS / self.log_odds_per_sum * np.eye(self.n_sums)
            when_raised = self._predictions_from(one_sum_raised)  # (sum, output)
            when_lowered = self._predictions_from(-one_sum_raised)
            return changes @ (
                self.log_odds_per_sum * np.sign(when_raised - when_lowered, dtype=float)
            )
        unchanged = self._predictions_from(self.example_sums)
        if not changes.size:
            return np.empty((*changes.shape[:-1], unchanged.shape[1]))
        changed = self._predictions_from(self.example_sums + _MAGNIFICATION * changes)
        return np.subtract(changed, unchanged, dtype=float) / _MAGNIFICATION

    def _unit_of_lane(self) -> np.ndarray:
        """Return the (lane,) number of each lane's unit; it is 0 for a lane of no unit."""
        unit_of_column = np.zeros(len(self.preparation.origins), np.intp)
        for unit, columns in enumerate(self.columns_by_unit):
            unit_of_column[columns] = unit
        return unit_of_column.repeat(LANES_PER_COLUMN)

    def _passes(self, swaps: Sequence[Swap]) -> Iterator[_SwapPass]:
        """Group the swaps into passes through the trees, in which no two replace one column."""
        unclaimed = _MOST_SWAPS  # marks a column that no swap of the pass replaces
        columns_by_swap = [swapped_columns(self.columns_by_unit, swap) for swap in swaps]
        waiting_positions = list(range(len(swaps)))
        while waiting_positions:
            chosen_positions: list[int] = []
            put_off_positions = []
            swap_of_column = np.full(len(self.preparation.origins), unclaimed, np.uint16)
            for position in waiting_positions:
                columns = columns_by_swap[position]
                if (
                    len(chosen_positions) < _MOST_SWAPS
                    and (swap_of_column[columns] == unclaimed).all()
                ):
                    swap_of_column[columns] = len(chosen_positions)
                    chosen_positions.append(position)
                else:
                    put_off_positions.append(position)
            swap_of_column[swap_of_column == unclaimed] = len(chosen_positions)
            yield _SwapPass(chosen_positions, swap_of_column.repeat(LANES_PER_COLUMN))
            waiting_positions = put_off_positions

    def lanes(self, feed: Feed) -> np.ndarray:
        """Return the (row of the pool, lane) values that the splits read."""
        prepared = self.preparation(feed.arguments[0])
        return as_lanes(self.table_to_numbers(prepared), self.comparison_dtype)

    def _predictions_from(self, sums: np.ndarray) -> np.ndarray:
        """Turn (..., sum) sums of leaves into (..., output) predictions."""
        flat_sums = sums.reshape(-1, self.n_sums)
        predictions = self.read_outputs(self.sums_to_raw_output(flat_sums), len(flat_sums))
        return predictions.reshape(*sums.shape[:-1], -1)

    def _doubtful_rows(self, lanes: np.ndarray) -> np.ndarray:
        """Return whether each row has a value that the model may refuse, so must judge itself."""
        table = lanes[:, ::LANES_PER_COLUMN]  # the lanes in which a missing value is NaN
        may_be_refused = np.isinf(table) if self.takes_missing else ~np.isfinite(table)
        return may_be_refused.any(axis=1)

    def _doubtful_pairs(self, lanes: np.ndarray, feed: Feed) -> np.ndarray:
        """Return a (draw, row) mask of where a row or its donor has a value that may be refused."""
        is_doubtful = self._doubtful_rows(lanes)
        return is_doubtful[: feed.size] | is_doubtful[feed.donors]
