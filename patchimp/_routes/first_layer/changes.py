"""The two ways in which a swap enters the rest of a network."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from patchimp._routes.first_layer.graph import Array, Linear
from patchimp._routes.first_layer.network import Network

# Taking a term back out of a float32 sum leaves about 1e-7 of it behind. A term may be this many
# times the usual largest one, and this many times 1, the scale on which activations bend.
_LARGEST_TERM = 200


class Batch(NamedTuple):
    """Some rows, which come first in the values, and their donors in a few groups of draws."""

    values: dict[str, Array]
    rows: int
    donors: list[Array]  # each (draw * row,)


class FirstLayer:
    """A linear layer whose input is in the head, and whose result is kept channels-last."""

    def __init__(self, network: Network, layer: Linear, source: str, result: str) -> None:
        self.network, self.layer, self.source, self.result = network, layer, source, result
        shape = network.graph.shapes[source]
        self.taps = network.asarray(_taps(layer, shape[:-1] if layer.channels_last else shape[1:]))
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


class Update:
    """Adds to a first layer's result what the swapped channels change in it."""

    def __init__(self, first: FirstLayer, swapped: np.ndarray, channels: np.ndarray) -> None:
        asarray = first.network.asarray
        self.first, self.name, self.channels = first, first.result, asarray(channels)
        cells = swapped[channels]
        self.cells = None if cells.all() else asarray(cells)
        weight = first.layer.weight[:, channels]
        self.weight = asarray(np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-1, -2))))

    def apply(self, batch: Batch) -> Iterator[Array]:
        network, own = self.first.network, batch.values[self.name][: batch.rows]
        filters = own.shape[-1]
        weight, base = self.weight.reshape(-1, filters), own.reshape(-1, filters)
        windows = self._windows(batch.values[self.first.source])
        for donors in batch.donors:
            change = network.take(windows, donors, 0).reshape(-1, batch.rows, windows.shape[1])
            change -= windows[: batch.rows]
            change = change.reshape(len(change), len(base), len(weight))
            yield network.add_product(base, change, weight).reshape(-1, *own.shape[1:])

    def _windows(self, source: Array) -> Array:
        """What the kernel sees of the swapped cells, as (row, position * tap * channel)."""
        first, xp = self.first, self.first.network.xp
        cells = first.by_channel(source)[:, self.channels]
        cells = (cells if self.cells is None else cells * self.cells).swapaxes(1, 2)
        if first.layer.kernel:
            padded = xp.concatenate([xp.zeros_like(cells[:, :1]), cells], 1)
            cells = first.network.take(padded, first.taps, 1)
        return cells.reshape(len(source), -1)


class Exchange:
    """Takes the swapped elements of a value in the head from the donor."""

    def __init__(self, network: Network, name: str, swapped: np.ndarray) -> None:
        self.network, self.name = network, name
        self.elements = network.asarray(np.flatnonzero(swapped))

    def apply(self, batch: Batch) -> Iterator[Array]:
        network, value = self.network, batch.values[self.name]
        flat = value.reshape(len(value), -1)
        given = network.take(flat, self.elements, 1)
        for donors in batch.donors:
            swapped = network.xp.concatenate([flat[: batch.rows]] * (len(donors) // batch.rows))
            swapped[:, self.elements] = network.take(given, donors, 0)
            yield swapped.reshape(-1, *value.shape[1:])


Change: TypeAlias = Update | Exchange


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
