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
from patchimp._inputs.pool import Feed, Tick, pool_of
from patchimp._routes.first_layer.changes import FirstLayer
from patchimp._routes.first_layer.graph import Array
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.pieces import CutNetwork
from patchimp._routes.route import Unsupported, Workload

_MOST_INPUT_BYTES = 64 << 20  # of the pairs in one batch


class _Pairs(NamedTuple):
    values: dict[str, Array]  # of some rows and their donors
    ends: Array  # (way, draw, row): where among the values each walk starts
    orders: np.ndarray  # (draw, step)

    def starts(self, network: Network, name: str) -> Array:
        """A copy of a value, as (way * draw * row, ...)."""
        return network.take(self.values[name], self.ends.reshape(-1), 0)


class _RunningSum:
    """A first layer's result at each step."""

    def __init__(self, first: FirstLayer, covered: np.ndarray) -> None:
        self.first, asarray = first, first.network.asarray
        cells = first.by_channel(covered)  # (unit, channel, cell)
        touched = cells.any(axis=2)
        self.counts = np.maximum(touched.sum(axis=1), 1)
        # Each unit's channels come first in its line. Those that fill it up are masked.
        self.channels = np.argsort(~touched, axis=1, kind="stable")[:, : self.counts.max()]
        self.masks = np.take_along_axis(cells, self.channels[..., None], axis=1)
        weight = first.layer.weight
        self.weight = asarray(weight.reshape(*weight.shape[:2], -1).transpose(1, 2, 0).copy())

    def steps(self, pairs: _Pairs) -> Iterator[Array]:
        """The same array each time, edited in place."""
        first, network = self.first, self.first.network
        state, draws = pairs.starts(network, first.result), len(pairs.orders)
        yield state
        outward, back = state.reshape(2, draws, -1, state.shape[-1])
        difference = self._difference(pairs)
        # What the kernel sees is cut out for many steps at once, as threads queue at each call.
        seen = 4 * len(state) // 2 * len(first.taps) * self.counts.max()
        for steps in even_slices(pairs.orders.shape[1], network.batch_bytes() // seen):
            units = pairs.orders.T[steps]
            for windows, weight in zip(*self._factors(difference, units), strict=True):
                term = windows @ weight
                outward += term
                back -= term
                yield state

    def _difference(self, pairs: _Pairs) -> Array:
        """Donor minus own, as (draw, channel, row, cell)."""
        network, (own, donors) = self.first.network, pairs.ends
        source = pairs.values[self.first.source]
        difference = network.take(source, donors.reshape(-1), 0).reshape(len(own), own.shape[1], -1)
        difference -= network.take(source, own[0], 0).reshape(own.shape[1], -1)
        cells = self.first.by_channel(difference.reshape(-1, *source.shape[1:]))
        return cells.reshape(*own.shape, *cells.shape[1:]).swapaxes(1, 2)

    def _factors(self, difference: Array, units: np.ndarray) -> tuple[Array, Array]:
        """For each (step, draw) unit, the (row * position, tap) and (tap, filter) of its term."""
        network, count = self.first.network, self.counts[units].max()
        xp, chosen = network.xp, network.asarray(self.channels[units, :count])
        cells = difference[network.asarray(np.arange(len(difference))[:, None]), chosen]
        if not (masks := self.masks[units, :count]).all():
            cells *= network.asarray(masks[..., None, :])
        cells = xp.moveaxis(cells, 2, 4).reshape(-1, cells.shape[4], count)
        cells = self.first.at_taps(cells, axis=1)
        weight = self.weight[chosen].swapaxes(2, 3).reshape(*units.shape, -1, self.weight.shape[2])
        return cells.reshape(*units.shape, -1, weight.shape[2]), weight


class _Exchanges:
    """A value at each step, if it is in the head and reaches the rest by another way."""

    def __init__(self, network: Network, name: str, covered: np.ndarray) -> None:
        self.network, self.name, self.covered = network, name, covered.reshape(len(covered), 1, -1)

    def steps(self, pairs: _Pairs) -> Iterator[Array]:
        network = self.network
        start = pairs.starts(network, self.name)
        yield start
        state = start.reshape(*pairs.ends.shape, -1)
        end = network.xp.stack([state[1], state[0]])
        for units in pairs.orders.T:
            if (swapped := self.covered[units]).any():
                state = network.xp.where(network.asarray(swapped), end, state)
            yield state.reshape(start.shape)


class Walker:
    def __init__(self, cut: CutNetwork, workload: Workload) -> None:
        self._cut, self._workload, self._network = cut, workload, cut.network
        covered = cut.covered()
        if any((each.sum(axis=0) > 1).any() for each in covered.values()):
            raise Unsupported("its features overlap")
        self._moving: dict[str, _RunningSum | _Exchanges] = {
            name: _Exchanges(cut.network, name, covered[name]) for name in cut.other_entries
        }
        for layer in cut.layers:
            self._moving[layer.result] = _RunningSum(layer, covered[layer.source])
        self._once, self._rest = cut.around(frozenset(self._moving))

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        arguments = self._network.load(feed.arguments)
        rows, draws = self._batch_shape(feed, arguments)
        parts = []
        for part in np.array_split(np.arange(feed.size), math.ceil(feed.size / rows)):
            walked = [
                self._walk(arguments, part, feed.donors[some, part], orders[some], tick)
                for some in even_slices(feed.draws, draws)
            ]
            parts.append(np.concatenate(walked))
        return np.concatenate(parts, axis=3)

    def _batch_shape(self, feed: Feed, arguments: list[Array]) -> tuple[int, int]:
        """The rows and draws of a batch. More draws share more of what is done once for a row."""
        fitting = min(
            self._cut.batch_rows(self._rest.inputs) // 2,
            _MOST_INPUT_BYTES // sum(each[:1].nbytes for each in arguments),
        )
        most = (self._workload.batch_size or math.inf) / 2
        if most < 1:
            raise Unsupported("a batch cannot hold both ways of a walk")
        pairs = int(min(max(fitting, 1), most))
        draws = max(n for n in range(1, min(feed.draws, pairs) + 1) if feed.draws % n == 0)
        return even_step(feed.size, pairs // draws), draws

    def _walk(
        self,
        arguments: list[Array],
        rows: np.ndarray,
        donors: np.ndarray,
        orders: np.ndarray,
        tick: Tick,
    ) -> np.ndarray:
        network, join = self._network, self._network.xp.concatenate
        pool, donors = pool_of(rows, donors)
        ends = np.stack(np.broadcast_arrays(np.arange(len(rows)), donors))
        # Filled up to one size, as some frameworks compile each size anew.
        pool = network.asarray(pool.take(np.arange(len(rows) + donors.size), mode="clip"))
        taken = (network.take(each, pool, 0) for each in arguments)
        values = self._once(dict(zip(network.graph.inputs, taken, strict=True)))
        pairs = _Pairs(values, network.asarray(ends), orders)

        fixed = {n: pairs.starts(network, n) for n in self._rest.inputs if n not in self._moving}
        calls = []
        for state in zip(*(each.steps(pairs) for each in self._moving.values()), strict=True):
            made = self._rest(fixed | dict(zip(self._moving, state, strict=True)))
            # A copy, as an output may be a view of a value that the next step edits.
            calls.append([join([made[name]]) for name in network.graph.outputs])
            tick(ends.size)
        outputs = [network.to_numpy(join(each)) for each in zip(*calls, strict=True)]
        found = self._workload.read(network.assemble(outputs), len(calls) * ends.size)
        found = found.reshape(len(calls), *ends.shape, -1)
        found[:, :, ~self._cut.ordinary(values)[ends].all(axis=0)] = np.nan
        return found.transpose(2, 1, 0, 3, 4)
