"""The two ways in which a swap enters the rest of a network."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._routes.first_layer.graph import Array, Linear
from patchimp._routes.first_layer.network import Network

# Taking a term back out of a float32 sum leaves about 1e-7 of it behind. A term may be this many
# times the usual largest one, and this many times 1, the scale on which activations bend.
_LARGEST_TERM = 200


class Batch(NamedTuple):
    """Some rows, which come first in the values, and their donors.

    A call of the network takes a round of draws of these rows, for each of a few swaps.
    """

    values: dict[str, Array]
    rows: int
    size: int  # draws * rows, in a round
    donors: list[Array]  # each (round * draw * row,), for a few rounds


class FirstLayer:
    """A linear layer whose input is in the head, and whose result is kept channels-last."""

    def __init__(self, network: Network, layer: Linear, source: str, result: str) -> None:
        self.network, self.layer, self.source, self.result = network, layer, source, result
        shape = network.graph.shapes[source]
        self.taps = network.asarray(_taps(layer, shape[:-1] if layer.channels_last else shape[1:]))
        self.cells = math.prod(shape) // layer.weight.shape[1]
        self.taps_per_channel = len(self.taps)
        self._gain = network.asarray(
            np.abs(layer.weight).max(axis=(0, *range(2, layer.weight.ndim)))
        )
        self._limit = math.inf

    def by_channel(self, array: Array) -> Array:
        """Rows of the layer's input as (row, channel, cell)."""
        channels = self.layer.weight.shape[1]
        if self.layer.channels_last:
            return array.reshape(len(array), -1, channels).swapaxes(1, 2)
        return array.reshape(len(array), channels, -1)

    def at_taps(self, cells: Array, axis: int) -> Array:
        """An axis of cells as what each tap of the kernel reads at each position."""
        if not self.layer.kernel:
            return cells
        xp = self.network.xp
        padding = xp.zeros_like(cells[(*[slice(None)] * axis, slice(1))])
        return self.network.take(xp.concatenate([padding, cells], axis), self.taps, axis)

    def calibrate(self, sample: dict[str, Array]) -> None:
        terms = self._largest_terms(sample)
        terms = terms[np.isfinite(terms) & (terms > 0)]
        self._limit = _LARGEST_TERM * min(np.median(terms) if terms.size else 1, 1)

    def ordinary(self, values: dict[str, Array]) -> np.ndarray:
        """The rows with no missing or extreme value, such as a nodata code."""
        return self._largest_terms(values) <= self._limit

    def _largest_terms(self, values: dict[str, Array]) -> np.ndarray:
        xp, cells = self.network.xp, self.by_channel(values[self.source])
        if cells.shape[2] == 1:
            largest = abs(cells[:, :, 0])
        else:  # without a copy of every cell
            largest = xp.maximum(xp.amax(cells, 2), -xp.amin(cells, 2))
        return self.network.to_numpy(xp.amax(largest * self._gain, 1))


@dataclass(frozen=True, eq=False)
class Change:
    """What one swap changes: some elements of a value, or some channels of a first layer."""

    name: str
    positions: np.ndarray  # of the elements or the channels
    first: FirstLayer | None = None
    cells: np.ndarray | None = None  # (channel, cell), for those channels

    def row_bytes(self) -> int:
        """Of what a first layer's kernel sees of it."""
        return 4 * len(self.positions) * self.first.taps_per_channel if self.first else 0


class Update:
    """Adds to a first layer's result what some swaps change in it, `slots` of them to a call."""

    def __init__(self, first: FirstLayer, changes: Sequence[Change], slots: int) -> None:
        self.first, self.name, self.slots = first, first.result, slots
        # Swaps with fewer channels than the others are filled up with ones that change nothing.
        width = max(len(each.positions) for each in changes)
        counts = np.array([len(each.positions) for each in changes])
        used = np.arange(width) < counts[:, None]
        channels, cells = np.zeros(used.shape, int), np.zeros((*used.shape, first.cells), bool)
        channels[used] = np.concatenate([each.positions for each in changes])
        channels = np.where(used, channels, channels[:, :1])
        cells[used] = np.concatenate([each.cells for each in changes])
        asarray, weight = first.network.asarray, first.layer.weight
        self._channels, self._width = asarray(channels.ravel()), width
        self._cells = None if cells.all() else asarray(cells.reshape(-1, first.cells))
        weight = weight.reshape(*weight.shape[:2], -1)[:, channels].transpose(1, 3, 2, 0)
        weight = np.ascontiguousarray(weight).reshape(
            -1, slots, width * weight.shape[1], weight.shape[3]
        )
        self._weights = list(asarray(weight))

    def apply(self, batch: Batch, own: Array) -> Iterator[Array]:
        """For each stack of swaps and each round of draws, what takes the place of `own`."""
        network, shape = self.first.network, tuple(own.shape)
        base = own.reshape(self.slots, -1, shape[-1])[0]
        windows = self._windows(batch.values[self.first.source])
        unswapped = windows[:, None, : batch.rows]
        for donors in batch.donors:
            rounds = len(donors) // batch.size
            draws = len(donors) // batch.rows
            change = network.take(windows, donors, 1).reshape(len(windows), draws, batch.rows, -1)
            change -= unswapped
            change = change.reshape(len(self._weights), self.slots, rounds, len(base), -1)
            for stack, weight in enumerate(self._weights):
                for number in range(rounds):
                    yield network.add_product(base, change[stack, :, number], weight).reshape(shape)

    def _windows(self, source: Array) -> Array:
        """What the kernel sees of the swapped cells, as (swap, row, position * tap * channel)."""
        first, xp = self.first, self.first.network.xp
        cells = first.by_channel(source)[:, self._channels]
        cells = cells if self._cells is None else cells * self._cells
        cells = cells.reshape(len(source), -1, self._width, first.cells)
        cells = xp.moveaxis(cells, (1, 2), (0, 3))
        return first.at_taps(cells, axis=2).reshape(len(cells), len(source), -1)


class Exchange:
    """Takes the swapped elements of a value in the head from the donor, likewise."""

    def __init__(self, network: Network, changes: Sequence[Change], slots: int) -> None:
        self.network, self.name = network, changes[0].name
        elements = [network.asarray(each.positions) for each in changes]
        self._stacks = [elements[at : at + slots] for at in range(0, len(changes), slots)]

    def apply(self, batch: Batch, own: Array) -> Iterator[Array]:
        network, value = self.network, batch.values[self.name]
        flat = value.reshape(len(value), -1)
        rounds = [each for some in batch.donors for each in some.reshape(-1, batch.size)]
        for stack in self._stacks:
            given = [network.take(flat, elements, 1) for elements in stack]
            for donors in rounds:
                swapped = network.xp.concatenate([own.reshape(len(stack), batch.size, -1)])
                for slot, elements in enumerate(stack):
                    swapped[slot][:, elements] = network.take(given[slot], donors, 0)
                yield swapped.reshape(own.shape)


def _taps(layer: Linear, sizes: tuple[int, ...]) -> np.ndarray:
    """The cell that each tap reads at each position, counting from 1; padding is 0."""
    cells = np.arange(1, math.prod(sizes) + 1).reshape(sizes)
    if not layer.kernel:
        return cells.ravel()
    spans = [(size - 1) * gap + 1 for size, gap in zip(layer.kernel, layer.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(cells, layer.padding), tuple(spans))
    return windows[
        tuple(slice(None, None, step) for step in layer.stride + layer.dilation)
    ].flatten()
