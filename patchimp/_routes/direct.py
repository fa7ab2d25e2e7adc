"""The direct route: make each swapped batch, and call the model on it."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import even_slices, even_step
from patchimp._inputs.parts import as_index
from patchimp._inputs.pool import Argument, Cells, Feed, Swap, Tick, UnitCells, no_tick
from patchimp._routes.route import Predictions

_Edit = tuple[int, Cells, np.ndarray]  # a slot of the batch, its cells to replace, their donors


@dataclass(frozen=True)
class Direct:
    call: Callable[[Sequence[Argument]], np.ndarray]  # one batch to (row, output)
    units: Sequence[UnitCells]
    batch_rows: int
    # Stacking swaps saves calls, but the baseline then needs a whole call of its own.
    fewest_calls: int = 8
    name: str = "direct"

    def plain(self, arguments: Sequence[Argument]) -> np.ndarray:
        """Predict rows as they are."""
        no_donors = np.empty((0, len(arguments[0])), int)
        feed = Feed(tuple(arguments), (1,) * len(arguments), no_donors)
        return self.predict(feed, [], no_tick).baseline

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        makers = list(map(_batch_maker, feed.arguments, feed.channel_axes))
        return Predictions.joined(
            self._predict_rows(makers, rows, feed, swaps, tick)
            for rows in even_slices(feed.size, self.batch_rows)
        )

    def _predict_rows(
        self, makers: list[Any], rows: slice, feed: Feed, swaps: Sequence[Swap], tick: Tick
    ) -> Predictions:
        size = rows.stop - rows.start
        cases = [(swap, donors) for swap in swaps for donors in feed.donors[:, rows]]
        slots = even_step(len(cases), min(self.batch_rows // size, len(cases) // self.fewest_calls))

        def run(stacked: Sequence[tuple[Swap, np.ndarray]]) -> np.ndarray:
            edits: list[list[_Edit]] = [[] for _ in makers]
            for slot, (swap, donors) in enumerate(stacked):
                for position, cells in chain.from_iterable(self.units[n].items() for n in swap):
                    edits[position].append((slot, cells, donors))
            batch = [
                maker.batch(rows, slots, own) for maker, own in zip(makers, edits, strict=True)
            ]
            return self.call(batch).reshape(slots, size, -1)

        baseline = run([])
        swapped = np.empty((len(cases), *baseline.shape[1:]), baseline.dtype)
        for start in range(0, len(cases), slots):
            stacked = cases[start : start + slots]
            predicted = run(stacked)
            if slots > 1:
                # Rounding can depend on a row's place in the batch; no change must stay no change.
                predicted = np.where(predicted == baseline, baseline[0], predicted)
            swapped[start : start + slots] = predicted[: len(stacked)]
            tick(len(stacked) * size)
        shape = (len(swaps), feed.draws, *baseline.shape[1:])
        return Predictions(baseline[0], swapped.reshape(shape))

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """A `Route`'s walks. Each keeps its place in one batch, which gains a unit at each step."""
        makers = list(map(_batch_maker, feed.arguments, feed.channel_axes))
        ends = np.stack(np.broadcast_arrays(np.arange(feed.size), feed.donors), axis=1)
        starts, givers = ends.reshape(-1, feed.size), ends[:, ::-1].reshape(-1, feed.size)
        turns = orders.repeat(2, axis=0)
        walks = None
        for rows in even_slices(feed.size, self.batch_rows):
            for ways in even_slices(len(starts), self.batch_rows // (rows.stop - rows.start)):
                steps = self._steps(makers, starts[ways, rows], givers[ways, rows], turns[ways])
                for step, found in enumerate(steps):
                    if walks is None:
                        shape = len(starts), orders.shape[1] + 1, feed.size, found.shape[1]
                        walks = np.empty(shape, found.dtype)
                    walks[ways, step, rows] = found.reshape(walks[ways, step, rows].shape)
                    tick(len(found))
        assert walks is not None
        return walks.reshape(feed.draws, 2, *walks.shape[1:])

    def _steps(
        self, makers: list[Any], starts: np.ndarray, givers: np.ndarray, orders: np.ndarray
    ) -> Iterator[np.ndarray]:
        drafts = [maker.draft(starts) for maker in makers]
        steps: list[list[int]] = [[], *orders.T.tolist()]
        for units in steps:
            for slot, unit in enumerate(units):
                for position, cells in self.units[unit].items():
                    makers[position].edit(drafts[position], (slot, cells, givers[slot]))
            # Copies, as a model may change its arguments.
            pairs = zip(makers, drafts, strict=True)
            yield self.call([maker.argument(copy(draft)) for maker, draft in pairs])


def _batch_maker(argument: Argument, channel_axis: int) -> "_Arrays | _Columns":
    if isinstance(argument, np.ndarray):
        return _Arrays(argument, channel_axis)
    first, *others = set(argument.dtypes)
    if not others and isinstance(first, np.dtype) and first.kind in "biuf":
        return _Arrays(np.asfortranarray(argument.to_numpy()), 1, argument.columns)
    return _Columns(argument)


class _Arrays:
    """Makes batches of an array, or of a table whose columns are all alike."""

    def __init__(self, values: np.ndarray, axis: int, columns: pd.Index | None = None) -> None:
        self.values, self.columns = values, columns
        self.channels_first = (0, axis, *(a for a in range(1, values.ndim) if a != axis))

    def draft(self, rows: np.ndarray) -> np.ndarray:
        """A batch of some (slot, row) positions, still to be edited."""
        if self.columns is None:
            return self.values.take(rows.ravel(), axis=0)
        return self.values.T.take(rows.ravel(), axis=1).T  # a table's columns stay contiguous

    def edit(self, draft: np.ndarray, edit: _Edit) -> None:
        slot, (channels, where), donors = edit
        target, source = (array.transpose(self.channels_first) for array in (draft, self.values))
        index = int(channels[0]) if len(channels) == 1 else as_index(channels)
        cells = slice(slot * len(donors), (slot + 1) * len(donors)), index
        given = source[donors[:, None] if isinstance(index, np.ndarray) else donors, index]
        target[cells] = given if where is None else np.where(where, given, target[cells])

    def argument(self, draft: np.ndarray) -> Argument:
        if self.columns is None:
            return draft
        return pd.DataFrame(draft, columns=self.columns, copy=False)

    def batch(self, rows: slice, slots: int, edits: Sequence[_Edit]) -> Argument:
        draft = np.concatenate([self.values[rows]] * slots)
        for edit in edits:
            self.edit(draft, edit)
        return self.argument(draft)


class _Columns:
    """Makes batches of a table column by column, so that each keeps its dtype."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.columns = {name: column.values for name, column in table.items()}

    def draft(self, rows: np.ndarray) -> list[np.ndarray]:
        """The (slot, row) positions that each column is to be taken from."""
        return [rows] * len(self.columns)

    def edit(self, draft: list[np.ndarray], edit: _Edit) -> None:
        slot, cells, donors = edit
        for position in cells.channels.tolist():
            draft[position] = draft[position].copy()
            draft[position][slot] = donors

    def argument(self, draft: list[np.ndarray]) -> Argument:
        pairs = zip(self.columns.items(), draft, strict=True)
        columns = {name: values.take(rows.ravel()) for (name, values), rows in pairs}
        return pd.DataFrame(columns, copy=False)

    def batch(self, rows: slice, slots: int, edits: Sequence[_Edit]) -> Argument:
        draft = self.draft(np.tile(np.arange(rows.start, rows.stop), (slots, 1)))
        for edit in edits:
            self.edit(draft, edit)
        return self.argument(draft)
