"""Walk from a row to its donor and back, a unit at a time, with a running first-layer sum.

``layer(step k) = layer(step k - 1) ± layer_on_unit_k(donor - own)``

A batch holds both ways of some rows and draws, and each keeps its place in it from step to step.
So a step that changes nothing rounds as the last one did, and is exactly 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import even_slices, even_step
from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.pool import Feed, Tick, pool_of
from patchimp._routes.first_layer.changes import FirstLayer
from patchimp._routes.first_layer.graph import FLOAT_BYTES, Array
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.pieces import CutNetwork
from patchimp._routes.route import Unsupported, Workload

_WAYS = 2  # outward from the row, and back from its donor
_MOST_INPUT_BYTES = 4 * BATCH_BYTES  # of the pairs in one batch


class _WalkBatch(NamedTuple):
    """The walks that are taken together: both ways, for some draws of some rows."""

    values: dict[str, Array]  # all that is computed once for a row, for the rows and their donors
    starts: Array  # (way, draw, row): the position among the values at which each walk starts
    orders: np.ndarray  # (draw, step): the unit that each step swaps

    def at_start(self, network: Network, name: str) -> Array:
        """Return a copy of a value before the first step, as (way * draw * row, ...).

        ``starts`` has the (way, draw, row) position among the values at which each walk starts.
        """
        return network.take(self.values[name], self.starts.reshape(-1), axis=0)


class _RunningSum:
    """Follows a first layer's result from step to step."""

    def __init__(self, first_layer: FirstLayer, covered: np.ndarray) -> None:
        """Find each unit's channels and cells in a first layer's input, to update its result.

        ``covered`` is a (unit, *row shape) mask of each unit's elements of that input. A tap is
        a cell of the layer's kernel.
        """
        self._first_layer, self._network = first_layer, first_layer.network
        covered_cells = first_layer.by_channel(covered)  # (unit, channel, cell)
        is_touched = covered_cells.any(axis=2)
        self._channel_counts = np.maximum(is_touched.sum(axis=1), 1)  # (unit,)
        # Each unit's channels come first in its line. Those that fill it up cover no cell.
        touched_first = np.argsort(~is_touched, axis=1, kind="stable")
        self._channels = touched_first[:, : self._channel_counts.max()]  # (unit, channel)
        self._covered_cells = np.take_along_axis(covered_cells, self._channels[..., None], axis=1)
        weight = first_layer.layer.weight_by_tap.transpose(1, 2, 0)
        self._weight = self._network.asarray(weight.copy())  # (channel, tap, filter)

    def steps(self, batch: _WalkBatch) -> Iterator[Array]:
        """Yield a first layer's result at the start of some walks and after each step.

        It is one (way * draw * row, ...) array, edited in place. A step adds the weights times
        (donor - own) for one unit on the way out, and subtracts that on the way back. A window
        is what the kernel reads of the difference at each position of the result.
        """
        first_layer, network = self._first_layer, self._network
        sums = batch.at_start(network, first_layer.result_name)  # (way * draw * row, ...)
        yield sums
        draws, step_count = batch.orders.shape
        outward, back = sums.reshape(_WAYS, draws, -1, first_layer.layer.filters)  # views
        difference = self._donor_minus_own(batch)
        # What the kernel reads is cut out for many steps at once, as threads queue at each call.
        pair_count = len(sums) // _WAYS
        step_bytes = (
            FLOAT_BYTES * pair_count * first_layer.reads_per_channel * self._channels.shape[1]
        )
        for steps in even_slices(step_count, network.batch_bytes() // step_bytes):
            units = batch.orders.T[steps]  # (step, draw)
            windows, weights = self._windows_and_weights(difference, units)
            for step_windows, step_weights in zip(windows, weights, strict=True):
                change = step_windows @ step_weights  # (draw, row * position, filter)
                outward += change
                back -= change
                yield sums

    def _donor_minus_own(self, batch: _WalkBatch) -> Array:
        """Return the difference of the layer's inputs, as (draw, channel, row, cell)."""
        network, layer_input = self._network, batch.values[self._first_layer.input_name]
        own_rows, donors = batch.starts  # each (draw, row); the own rows are alike in all draws
        draw_count, row_count = donors.shape
        difference = network.take(layer_input, donors.reshape(-1), axis=0).reshape(
            draw_count, row_count, -1
        )
        difference -= network.take(layer_input, own_rows[0], axis=0).reshape(row_count, -1)
        cells = self._first_layer.by_channel(difference.reshape(-1, *layer_input.shape[1:]))
        return cells.reshape(draw_count, row_count, *cells.shape[1:]).swapaxes(1, 2)

    def _windows_and_weights(self, difference: Array, units: np.ndarray) -> tuple[Array, Array]:
        """Return the two factors of what each of some (step, draw) units adds to a layer's result.

        ``difference`` is the donor's input less the row's, (draw, channel, row, cell). The
        windows are what the kernel reads of it, (step, draw, row * position, tap * channel), and
        the weights are (step, draw, tap * channel, filter). A position is a cell of the result,
        and a tap is one of the kernel.
        """
        network, first_layer = self._network, self._first_layer
        step_count, draw_count = units.shape
        most_channels = self._channel_counts[units].max()
        channels = network.asarray(self._channels[units, :most_channels])  # (step, draw, channel)
        draw_numbers = network.asarray(np.arange(draw_count)[:, None])
        cells = difference[draw_numbers, channels]  # (step, draw, channel, row, cell)
        is_covered = self._covered_cells[units, :most_channels]  # (step, draw, channel, cell)
        if not is_covered.all():
            cells *= network.asarray(is_covered[..., None, :])
        channels_last = network.xp.moveaxis(cells, 2, -1)  # (step, draw, row, cell, channel)
        by_pair = channels_last.reshape(-1, first_layer.cell_count, most_channels)
        windows = first_layer.at_taps(by_pair, axis=1)

        weights = self._weight[channels].swapaxes(2, 3)  # (step, draw, tap, channel, filter)
        weights = weights.reshape(step_count, draw_count, -1, first_layer.layer.filters)
        return windows.reshape(step_count, draw_count, -1, weights.shape[2]), weights


class _RunningExchange:
    """Follows from step to step a value in the head that reaches the rest by another way."""

    def __init__(self, network: Network, name: str, covered: np.ndarray) -> None:
        """Prepare to swap, a unit at a time, the elements of the graph's value of this name.

        ``covered`` is a (unit, *row shape) mask of each unit's elements of the value.
        """
        self._network, self._name = network, name
        self._covered = covered.reshape(len(covered), 1, -1)  # (unit, any row, element)

    def steps(self, batch: _WalkBatch) -> Iterator[Array]:
        """Yield a value at the start of some walks and after each step, (way * draw * row, ...).

        At each step, one unit's elements are taken from the walk's other end.
        """
        network = self._network
        start = batch.at_start(network, self._name)
        yield start
        elements = start.reshape(*batch.starts.shape, -1)  # (way, draw, row, element)
        of_rows, of_donors = elements
        at_end = network.xp.stack([of_donors, of_rows])  # each way ends where the other starts
        for units in batch.orders.T:
            is_swapped = self._covered[units]
            if is_swapped.any():
                elements = network.xp.where(network.asarray(is_swapped), at_end, elements)
            yield elements.reshape(start.shape)


class Walker:
    """Takes the walks of a feed through a cut network."""

    def __init__(self, cut: CutNetwork, workload: Workload) -> None:
        """Prepare to follow each value that a walk's steps change, in a network cut into pieces.

        These are the first layers' results, and the ``bypassing_values``: the head's values that
        bypass those layers. ``_once_per_row`` runs once for a row, and ``_rest`` again at each
        step.
        """
        self._cut, self._network, self._workload = cut, cut.network, workload
        covered = cut.covered_elements()  # a (unit, *row shape) mask, by the value's name
        if any((by_unit.sum(axis=0) > 1).any() for by_unit in covered.values()):
            raise Unsupported("its features overlap")
        # What follows each value that a step changes, by that value's name.
        self._followers: dict[str, _RunningSum | _RunningExchange] = {}
        for name in cut.bypassing_values:
            self._followers[name] = _RunningExchange(cut.network, name, covered[name])
        for layer in cut.first_layers:
            self._followers[layer.result_name] = _RunningSum(layer, covered[layer.input_name])
        self._once_per_row, self._rest = cut.cut_at(frozenset(self._followers))

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return (draw, way, step, row, output), for a (draw, unit) order of swapping the units."""
        inputs = self._network.load(feed.arguments)
        batch_rows, batch_draws = self._batch_shape(feed, inputs)
        by_rows = []
        for rows in np.array_split(np.arange(feed.size), math.ceil(feed.size / batch_rows)):
            by_draws = [
                self._walk_batch(inputs, rows, feed.donors[draws, rows], orders[draws], tick)
                for draws in even_slices(feed.draws, batch_draws)
            ]
            by_rows.append(np.concatenate(by_draws))
        return np.concatenate(by_rows, axis=3)

    def _batch_shape(self, feed: Feed, inputs: list[Array]) -> tuple[int, int]:
        """Return a batch's (rows, draws) counts. Draws fill it first, as they share a head."""
        row_bytes = sum(array[:1].nbytes for array in inputs)
        pairs_that_suit_the_rest = self._cut.batch_rows(self._rest.inputs) // _WAYS
        pairs_whose_inputs_fit = _MOST_INPUT_BYTES // row_bytes
        pair_count = max(min(pairs_that_suit_the_rest, pairs_whose_inputs_fit), 1)
        if self._workload.batch_size:
            pair_count = min(pair_count, self._workload.batch_size // _WAYS)
        if pair_count == 0:
            raise Unsupported("a batch cannot hold both ways of a walk")
        draw_count = largest_divisor(feed.draws, most=pair_count)
        return even_step(feed.size, pair_count // draw_count), draw_count

    def _walk_batch(
        self,
        inputs: list[Array],
        rows: np.ndarray,
        donors: np.ndarray,
        orders: np.ndarray,
        tick: Tick,
    ) -> np.ndarray:
        """Return (draw, way, step, row, output) for rows, and (draw, row) donors, of `inputs`.

        A pair is NaN throughout if the row or its donor has a missing or extreme value.
        ``_once_per_row`` computes what no step changes, and each follower yields one changed value
        step by step.
        """
        network = self._network
        pool_rows, donors_in_pool = pool_of(rows, donors)
        rows_in_pool = np.broadcast_to(np.arange(len(rows)), donors_in_pool.shape)
        starts = np.stack([rows_in_pool, donors_in_pool])  # (way, draw, row)
        # Filled up to one size, as some frameworks compile each size anew.
        filled_pool = pool_rows.take(np.arange(len(rows) + donors.size), mode="clip")
        values = self._once_per_row(network.inputs_at(inputs, filled_pool))
        batch = _WalkBatch(values, network.asarray(starts), orders)

        unchanging = {
            name: batch.at_start(network, name)
            for name in self._rest.inputs
            if name not in self._followers
        }
        steps_by_value = [follower.steps(batch) for follower in self._followers.values()]
        outputs_by_step = []
        for values_at_step in zip(*steps_by_value, strict=True):
            changed = dict(zip(self._followers, values_at_step, strict=True))
            computed = self._rest(unchanging | changed)
            # A copy, as an output may be a view of a value that the next step edits.
            outputs_by_step.append([network.copy(computed[name]) for name in network.graph.outputs])
            tick(starts.size)

        predictions = self._workload.read_outputs(
            network.join_calls(outputs_by_step), len(outputs_by_step) * starts.size
        )
        predictions = predictions.reshape(len(outputs_by_step), *starts.shape, -1)
        is_ordinary_pair = self._cut.ordinary_rows(values)[starts].all(axis=0)  # (draw, row)
        predictions[:, :, ~is_ordinary_pair] = np.nan
        return predictions.swapaxes(0, 2)  # from (step, way, draw, row, output)


def largest_divisor(number: int, most: int) -> int:
    """Return the largest divisor of a number that is no more than `most`."""
    return max(divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0)
