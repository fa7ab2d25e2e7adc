"""The two ways in which a swap enters the rest of a network: an update, or an exchange.

Small batches share a call. A call then holds a *swap set*, each in a *slot* of its own, and
for each of them the same *draw set* of the same rows: its rows are (slot, draw, row).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._routes.first_layer.graph import FLOAT_BYTES, Array, Linear, Shape
from patchimp._routes.first_layer.network import Network


class PooledValues(NamedTuple):
    """All that is computed once for a row, for some rows followed by their donors."""

    values: dict[str, Array]  # each (pooled row, ...)
    row_count: int  # how many, from the first, are predicted
    slot_size: int  # the predictions of one swap in one call: its draws times the rows
    # Positions among the pooled rows. Each array is (draw set * draw * row,), for a few draw sets.
    donor_chunks: list[Array]


class FirstLayer:
    """A linear layer whose input is in the head, and whose result is kept channels-last.

    A *tap* is a cell of its kernel, and a *position* is a cell of its result.
    """

    def __init__(self, network: Network, layer: Linear, input_name: str, result_name: str) -> None:
        """Note which cells a linear layer reads, between the graph's values of these names.

        A tap is a cell of its kernel, and a position is a cell of its result.
        """
        self.network, self.layer = network, layer
        self.input_name, self.result_name = input_name, result_name
        row_shape = network.graph.shapes[input_name]
        sizes = row_shape[:-1] if layer.channels_last else row_shape[1:]
        self.cell_count = math.prod(sizes)  # in one channel of its input
        self._cells_read = network.asarray(_cells_read(layer, sizes))
        self.reads_per_channel = len(self._cells_read)  # positions times taps
        largest_weights = np.abs(layer.weight_by_tap).max(axis=(0, 2))
        self._largest_weights = network.asarray(largest_weights)  # (channel,)

    def by_channel(self, array: Array) -> Array:
        """Return rows of the layer's input as (row, channel, cell)."""
        if self.layer.channels_last:
            return array.reshape(len(array), -1, self.layer.channels).swapaxes(1, 2)
        return array.reshape(len(array), self.layer.channels, -1)

    def at_taps(self, cells: Array, axis: int) -> Array:
        """Replace an axis of cells by what the kernel reads: (result's cell * kernel's cell)."""
        if not self.layer.kernel:
            return cells
        xp = self.network.xp
        earlier_axes = [slice(None)] * axis
        first_cell = cells[(*earlier_axes, slice(1))]
        padded = xp.concatenate([xp.zeros_like(first_cell), cells], axis)  # cell 0 is the padding
        return self.network.take(padded, self._cells_read, axis)

    def largest_terms(self, values: dict[str, Array]) -> np.ndarray:
        """Return, for each row, a bound on any one product of an input and a weight.

        ``values`` has the graph's (row, ...) arrays by name, among them this layer's input.
        """
        xp = self.network.xp
        cells = self.by_channel(values[self.input_name])
        if self.cell_count == 1:
            largest_inputs = abs(cells[:, :, 0])
        else:  # without a copy of every cell
            largest_inputs = xp.maximum(xp.amax(cells, 2), -xp.amin(cells, 2))
        return self.network.to_numpy(xp.amax(largest_inputs * self._largest_weights, 1))


def _cells_read(layer: Linear, sizes: Shape) -> np.ndarray:
    """Return the input cell that a layer reads at each (result's cell * kernel's cell).

    Cells count from 1, and 0 is the padding. ``sizes`` are those of the input's axes of cells. A
    tap is a cell of the kernel.
    """
    cell_numbers = np.arange(1, math.prod(sizes) + 1).reshape(sizes)
    if not layer.kernel:
        return cell_numbers.ravel()
    reach = [(size - 1) * gap + 1 for size, gap in zip(layer.kernel, layer.dilation, strict=True)]
    padded = np.pad(cell_numbers, layer.padding)
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(reach))
    position_slices = [slice(None, None, step) for step in layer.stride]
    tap_slices = [slice(None, None, gap) for gap in layer.dilation]
    return windows[(*position_slices, *tap_slices)].flatten()


@dataclass(frozen=True, eq=False)
class Change:
    """What one swap changes in one value: its elements, or those channels of a first layer."""

    name: str  # of the value; for a first layer, of its result
    indices: np.ndarray  # of the elements in a flattened row, or of the layer's input channels
    first_layer: FirstLayer | None = None
    cells: np.ndarray | None = None  # (channel, cell): which cells of those channels are swapped

    def row_bytes(self) -> int:
        """Return the size of what a first layer's kernel reads of the change, for one row."""
        if self.first_layer is None:
            return 0
        return FLOAT_BYTES * len(self.indices) * self.first_layer.reads_per_channel


class Update:
    """Adds to a first layer's result what some swaps change in it, `slots` swaps to a swap set."""

    def __init__(self, first_layer: FirstLayer, changes: Sequence[Change], slots: int) -> None:
        """Gather the channels and weights by which some swaps change a first layer's result.

        Each change is one swap's, and has its input channels and a (channel, cell) mask. A swap set
        is the ``slots`` swaps that share a call, and a tap is a cell of the kernel.
        """
        self.name = first_layer.result_name
        self._first_layer, self._slots = first_layer, slots
        network, layer = first_layer.network, first_layer.layer

        # Swaps with fewer channels than the others are filled up with ones that change no cell.
        self._channels_per_swap = max(len(change.indices) for change in changes)
        channels = np.empty((len(changes), self._channels_per_swap), int)
        is_swapped = np.zeros((len(changes), self._channels_per_swap, first_layer.cell_count), bool)
        for swap, change in enumerate(changes):
            count = len(change.indices)
            channels[swap, :count] = change.indices
            channels[swap, count:] = change.indices[0]
            is_swapped[swap, :count] = change.cells
        self._channels = network.asarray(channels.ravel())  # (swap * channel,)
        self._is_swapped = None  # (swap * channel, cell), or None if every cell is
        if not is_swapped.all():
            self._is_swapped = network.asarray(is_swapped.reshape(-1, first_layer.cell_count))

        # From (filter, swap, channel, tap) to (swap, tap, channel, filter).
        weights = np.ascontiguousarray(layer.weight_by_tap[:, channels].transpose(1, 3, 2, 0))
        by_set = weights.reshape(len(changes) // slots, slots, -1, layer.filters)
        self._weights_by_set = list(network.asarray(by_set))  # each (slot, tap * channel, filter)

    def apply(self, pooled: PooledValues, unswapped: Array) -> Iterator[Array]:
        """Yield the layer's result for each swap set and then each draw set.

        `unswapped` is that result for the (slot * draw * row) rows of a call, with no swap made.

        A swap set is the swaps that share a call, and a draw set the draws that do. The result is
        the row's own plus the weights times (donor - own). A window is what the kernel reads of a
        swap's cells, at each position of the result and each tap, or cell, of the kernel.
        """
        network, swap_set_count = self._first_layer.network, len(self._weights_by_set)
        call_shape, filter_count = tuple(unswapped.shape), unswapped.shape[-1]
        # Every slot holds the same (draw * row * position, filter) sums, so the first serves.
        own_sums = unswapped.reshape(self._slots, -1, filter_count)[0]
        windows = self._windows(pooled.values[self._first_layer.input_name])
        own_windows = windows[:, None, : pooled.row_count]  # (swap, any draw, row, window)
        for donors in pooled.donor_chunks:
            draw_set_count = len(donors) // pooled.slot_size
            draw_count = len(donors) // pooled.row_count
            differences = network.take(windows, donors, axis=1)
            differences = differences.reshape(len(windows), draw_count, pooled.row_count, -1)
            differences -= own_windows
            # (swap set, slot, draw set, draw * row * position, tap * channel)
            by_call = differences.reshape(
                swap_set_count, self._slots, draw_set_count, len(own_sums), -1
            )
            for swap_set, weights in enumerate(self._weights_by_set):
                for draw_set in range(draw_set_count):
                    sums = network.add_product(own_sums, by_call[swap_set, :, draw_set], weights)
                    yield sums.reshape(call_shape)

    def _windows(self, layer_input: Array) -> Array:
        """Return the swapped cells as the kernel reads them.

        The axes are (swap, row, position * tap * channel), where a position is a cell of the
        layer's result and a tap is a cell of its kernel. Cells that are not swapped are 0.
        """
        first_layer, row_count = self._first_layer, len(layer_input)
        cells = first_layer.by_channel(layer_input)[:, self._channels]
        if self._is_swapped is not None:
            cells = cells * self._is_swapped
        cells = cells.reshape(row_count, -1, self._channels_per_swap, first_layer.cell_count)
        # From (row, swap, channel, cell) to (swap, row, cell, channel).
        cells = first_layer.network.xp.moveaxis(cells, (1, 2), (0, 3))
        return first_layer.at_taps(cells, axis=2).reshape(len(cells), row_count, -1)


class Exchange:
    """Takes the swapped elements of a value in the head from the donor, `slots` to a swap set."""

    def __init__(self, network: Network, changes: Sequence[Change], slots: int) -> None:
        """Note which elements of one value each swap takes from the donor.

        Each change is one swap's. A swap set is the ``slots`` swaps that share a call.
        """
        self.name = changes[0].name
        self._network = network
        elements = [network.asarray(change.indices) for change in changes]
        # For each swap set and slot, the positions in a flattened row that its swap replaces.
        self._elements_by_set = [
            elements[start : start + slots] for start in range(0, len(changes), slots)
        ]

    def apply(self, pooled: PooledValues, unswapped: Array) -> Iterator[Array]:
        """Yield the value for each swap set and then each draw set.

        `unswapped` is that value for the (slot * draw * row) rows of a call, with no swap made.

        A swap set is the swaps that share a call, and a draw set the draws that do. Each swap's
        elements are taken from the donors.
        """
        network, pooled_value = self._network, pooled.values[self.name]
        flat_rows = pooled_value.reshape(len(pooled_value), -1)  # (pooled row, element)
        donors_by_draw_set = []
        for donors in pooled.donor_chunks:
            donors_by_draw_set.extend(donors.reshape(-1, pooled.slot_size))
        for elements_by_slot in self._elements_by_set:
            # For each slot, the (pooled row, swapped element) values that a row would donate.
            donatable = [network.take(flat_rows, elements, axis=1) for elements in elements_by_slot]
            for donors in donors_by_draw_set:
                by_slot = network.copy(
                    unswapped.reshape(len(elements_by_slot), pooled.slot_size, -1)
                )
                for slot, elements in enumerate(elements_by_slot):
                    by_slot[slot][:, elements] = network.take(donatable[slot], donors, axis=0)
                yield by_slot.reshape(unswapped.shape)
