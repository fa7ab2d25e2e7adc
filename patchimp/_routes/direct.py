"""The direct route: make each swapped batch, and call the model on it.

To save calls, a batch may hold the same rows several times over, each time with another swap or
draw. Each such repeat is a *slot* of the batch. A *draft* is a batch that is still being edited.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import pandas as pd

from patchimp._core.arrays import even_slices, even_step
from patchimp._inputs.parts import as_index
from patchimp._inputs.pool import Argument, Cells, Feed, Swap, Tick, UnitCells, no_tick
from patchimp._routes.rounding import keep_unchanged
from patchimp._routes.route import Predictions

_Draft = TypeVar("_Draft")


class _SwapCase(NamedTuple):
    """One draw of one swap, which fills one slot."""

    swap: Swap
    donors: np.ndarray  # (row,) positions in the feed


class _BatchMaker(Protocol[_Draft]):
    """Makes batches of one of the model's arguments."""

    def repeat(self, rows: slice, n_slots: int) -> _Draft:
        """Start a batch to edit, which has the same rows of the feed in every slot."""

    def gather(self, rows: np.ndarray) -> _Draft:
        """Start a batch to edit, of the rows at some (slot, row) positions in the feed."""

    def swap(self, draft: _Draft, slot: int, cells: Cells, donors: np.ndarray) -> None:
        """Give each row in one slot these cells of its donor, which is a position in the feed."""

    def finish(self, draft: _Draft) -> Argument:
        """Return the edited batch in the form that the model takes, perhaps sharing its memory."""


@dataclass(frozen=True)
class Direct:
    """The route that every model has. It declines nothing."""

    call: Callable[[Sequence[Argument]], np.ndarray]  # predicts one batch, as (row, output)
    units: Sequence[UnitCells]
    batch_rows: int  # the most rows in one call
    # The baseline takes a whole call however many slots there are. Spreading the swaps over at
    # least this many calls keeps that a small share of the work.
    fewest_calls: int = 8
    name: str = "direct"

    def predict_unswapped(self, arguments: Sequence[Argument]) -> np.ndarray:
        """Return the (row, output) predictions for rows as they are."""
        no_donors = np.empty((0, len(arguments[0])), int)
        channel_axes = (1,) * len(arguments)  # any will do, as nothing is swapped
        feed = Feed(tuple(arguments), channel_axes, no_donors)
        return self.predict(feed, swaps=[], tick=no_tick).baseline

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Return the predictions for the feed's rows as they are, and for each swap and draw."""
        batch_makers = _batch_makers_for(feed)
        return Predictions.joined(
            self._predict_rows(batch_makers, rows, feed, swaps, tick)
            for rows in even_slices(feed.size, self.batch_rows)
        )

    def _predict_rows(
        self,
        batch_makers: Sequence[_BatchMaker],
        rows: slice,
        feed: Feed,
        swaps: Sequence[Swap],
        tick: Tick,
    ) -> Predictions:
        """Predict the baseline and every swap for a stretch of rows that fits in one batch.

        There is a batch maker for each of the model's arguments. A call holds the rows once in
        each slot, and the swaps are spread over at least ``fewest_calls`` calls.
        """
        n_rows = rows.stop - rows.start
        swap_cases: list[_SwapCase] = []  # one for each draw of each swap
        for swap in swaps:
            swap_cases += [_SwapCase(swap, donors) for donors in feed.donors[:, rows]]
        most_slots = min(self.batch_rows // n_rows, len(swap_cases) // self.fewest_calls)
        n_slots = even_step(len(swap_cases), most_slots)

        # Rounding can depend on a row's place in the batch, so each slot has its own baseline.
        slot_baselines = self._predict_slots(batch_makers, rows, n_slots, cases=[])
        baseline = slot_baselines[0]
        swapped = np.empty((len(swap_cases), *baseline.shape), baseline.dtype)
        for start in range(0, len(swap_cases), n_slots):
            batch_cases = swap_cases[start : start + n_slots]
            predicted = self._predict_slots(batch_makers, rows, n_slots, batch_cases)
            if n_slots > 1:
                predicted = keep_unchanged(predicted, unswapped=slot_baselines, baseline=baseline)
            swapped[start : start + n_slots] = predicted[: len(batch_cases)]
            tick(len(batch_cases) * n_rows)
        return Predictions(baseline, swapped.reshape(len(swaps), feed.draws, *baseline.shape))

    def _predict_slots(
        self,
        batch_makers: Sequence[_BatchMaker],
        rows: slice,
        n_slots: int,
        cases: Sequence[_SwapCase],
    ) -> np.ndarray:
        """Return the (slot, row, output) predictions of one call, with a case in each slot.

        Any slots that are left over hold the rows as they are. There is a batch maker for each
        of the model's arguments, and a draft is its batch while that is being edited.
        """
        drafts = [maker.repeat(rows, n_slots) for maker in batch_makers]
        for slot, case in enumerate(cases):
            for unit in case.swap:
                for argument_number, cells in self.units[unit].items():
                    batch_makers[argument_number].swap(
                        drafts[argument_number], slot, cells, case.donors
                    )
        batch = [maker.finish(draft) for maker, draft in zip(batch_makers, drafts, strict=True)]
        return self.call(batch).reshape(n_slots, rows.stop - rows.start, -1)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return the (draw, way, step, row, output) predictions for (draw, unit) orders."""
        batch_makers = _batch_makers_for(feed)
        # Each draw has two ways: from the row to its donor, and from the donor to the row.
        own_rows = np.broadcast_to(np.arange(feed.size), feed.donors.shape)
        # The (draw * way, row) positions in the feed at which the walks start and end.
        starts = np.stack([own_rows, feed.donors], axis=1).reshape(-1, feed.size)
        ends = np.stack([feed.donors, own_rows], axis=1).reshape(-1, feed.size)
        way_orders = orders.repeat(2, axis=0)  # (draw * way, unit)
        n_ways, n_steps = len(starts), orders.shape[1] + 1

        walks = None  # made once the first prediction shows the outputs' number and dtype
        for rows in even_slices(feed.size, self.batch_rows):
            n_rows = rows.stop - rows.start
            for ways in even_slices(n_ways, self.batch_rows // n_rows):
                steps = self._predictions_by_step(
                    batch_makers, starts[ways, rows], ends[ways, rows], way_orders[ways]
                )
                for step, predicted in enumerate(steps):
                    n_outputs = predicted.shape[1]
                    if walks is None:
                        walks = np.empty((n_ways, n_steps, feed.size, n_outputs), predicted.dtype)
                    walks[ways, step, rows] = predicted.reshape(-1, n_rows, n_outputs)
                    tick(len(predicted))
        assert walks is not None
        return walks.reshape(feed.draws, 2, *walks.shape[1:])

    def _predictions_by_step(
        self,
        batch_makers: Sequence[_BatchMaker],
        starts: np.ndarray,
        ends: np.ndarray,
        orders: np.ndarray,
    ) -> Iterator[np.ndarray]:
        """Yield the (slot * row, output) predictions at each step of some walks.

        ``starts`` and ``ends`` are (slot, row) positions in the feed, and ``orders`` is
        (slot, unit). At each step, a slot takes the next unit in its order from its ends. A walk
        keeps its place in one batch throughout, so that it is always rounded alike.
        """
        drafts = [maker.gather(starts) for maker in batch_makers]

        def predict_drafts() -> np.ndarray:
            """Predict the batches as they stand at this step of the walks."""
            # The model is given copies, as it may change its arguments.
            makers_and_drafts = zip(batch_makers, drafts, strict=True)
            return self.call([maker.finish(copy(draft)) for maker, draft in makers_and_drafts])

        yield predict_drafts()
        for unit_by_slot in orders.T.tolist():
            for slot, unit in enumerate(unit_by_slot):
                for argument_number, cells in self.units[unit].items():
                    batch_makers[argument_number].swap(
                        drafts[argument_number], slot, cells, ends[slot]
                    )
            yield predict_drafts()


def _batch_makers_for(feed: Feed) -> list[_BatchMaker]:
    """Return a maker of batches for each of the model's arguments."""
    batch_makers: list[_BatchMaker] = []
    for argument, channel_axis in zip(feed.arguments, feed.channel_axes, strict=True):
        if isinstance(argument, np.ndarray):
            batch_makers.append(_ArrayBatchMaker(argument, channel_axis))
        elif _has_one_numeric_dtype(argument):
            column_major = np.asfortranarray(argument.to_numpy())
            batch_makers.append(
                _ArrayBatchMaker(column_major, channel_axis=1, column_names=argument.columns)
            )
        else:
            batch_makers.append(_MixedTableBatchMaker(argument))
    return batch_makers


def _has_one_numeric_dtype(table: pd.DataFrame) -> bool:
    """Return whether one NumPy array of numbers or booleans can hold a table unchanged."""
    dtype, *other_dtypes = set(table.dtypes)
    return not other_dtypes and isinstance(dtype, np.dtype) and dtype.kind in "biuf"


class _ArrayBatchMaker:
    """A `_BatchMaker` for an array, or a table of one dtype. A draft holds the batch's values."""

    def __init__(
        self, array: np.ndarray, channel_axis: int, column_names: pd.Index | None = None
    ) -> None:
        """Make batches from this array, which is one of a feed's arguments."""
        self.array = array
        self.column_names = column_names  # if the model takes a DataFrame
        other_axes = [axis for axis in range(1, array.ndim) if axis != channel_axis]
        self.axes_with_channels_first = (0, channel_axis, *other_axes)

    def repeat(self, rows: slice, n_slots: int) -> np.ndarray:
        """Start a batch to edit, which has the same rows of the feed in every slot."""
        return np.concatenate([self.array[rows]] * n_slots)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Start a batch to edit, of the rows at some (slot, row) positions in the feed."""
        if self.column_names is None:
            return self.array.take(rows.ravel(), axis=0)
        return self.array.T.take(rows.ravel(), axis=1).T  # a table's columns stay contiguous

    def swap(self, draft: np.ndarray, slot: int, cells: Cells, donors: np.ndarray) -> None:
        """Give each row in one slot these cells of its donor, which is a position in the feed."""
        feed_view = self.array.transpose(self.axes_with_channels_first)
        draft_view = draft.transpose(self.axes_with_channels_first)
        slot_view = draft_view[slot * len(donors) : (slot + 1) * len(donors)]
        # A number or a slice indexes faster than an array does.
        channels = int(cells.channels[0]) if len(cells.channels) == 1 else as_index(cells.channels)
        if isinstance(channels, np.ndarray):
            donated = feed_view[donors[:, None], channels]
        else:
            donated = feed_view[donors, channels]
        if cells.where is None:
            slot_view[:, channels] = donated
        else:
            slot_view[:, channels] = np.where(cells.where, donated, slot_view[:, channels])

    def finish(self, draft: np.ndarray) -> Argument:
        """Return the edited batch in the form that the model takes, without a copy."""
        if self.column_names is None:
            return draft
        return pd.DataFrame(draft, columns=self.column_names, copy=False)


class _MixedTableBatchMaker:
    """A `_BatchMaker` for a table whose columns must each keep their dtype.

    A draft holds no values. For each column, it has the (slot, row) positions in the feed from
    which that column will be taken.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        """Make batches from the columns of this table, which is one of a feed's arguments."""
        self.columns = {name: column.values for name, column in table.items()}

    def repeat(self, rows: slice, n_slots: int) -> list[np.ndarray]:
        """Start a batch to edit, which has the same rows of the feed in every slot."""
        return self.gather(np.tile(np.arange(rows.start, rows.stop), (n_slots, 1)))

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        """Start a batch as a list of positions, these (slot, row) ones for every column."""
        return [rows] * len(self.columns)

    def swap(self, draft: list[np.ndarray], slot: int, cells: Cells, donors: np.ndarray) -> None:
        """Note that in one slot, the columns of these cells come from the donors' positions.

        The ``draft`` has, for each column, the (slot, row) positions in the feed to take it from.
        """
        for column in cells.channels.tolist():
            draft[column] = draft[column].copy()  # it may be shared with other columns
            draft[column][slot] = donors

    def finish(self, draft: list[np.ndarray]) -> Argument:
        """Return a table in which each column is taken from the positions noted in the draft."""
        batch_columns = {}
        for (name, column), rows in zip(self.columns.items(), draft, strict=True):
            batch_columns[name] = column.take(rows.ravel())
        return pd.DataFrame(batch_columns, copy=False)
