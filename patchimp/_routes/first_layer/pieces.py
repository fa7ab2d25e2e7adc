"""Cut a network into what runs once for a row, and what runs again for each swap."""

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from patchimp._inputs.pool import Swap
from patchimp._routes.first_layer.changes import Change, Exchange, FirstLayer, Update
from patchimp._routes.first_layer.graph import (
    Array,
    Linear,
    Step,
    to_channels_first,
    to_channels_last,
    trace_back,
)
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.origins import Origins
from patchimp._routes.route import Unsupported, Workload

# For a swap of more than this share of its channels, running a layer is quicker than updating it.
_MOST_CHANNELS = 1 / 4
# A row is declined for any of its donors too, so below this share hardly any would be left.
_FEWEST_ORDINARY = 3 / 4
_MOST_BYTES = 16 << 20  # larger values are mapped and zeroed anew in each call


class Piece:
    """The steps that lead from known values to wanted ones."""

    def __init__(self, network: Network, wanted: Iterable[str], known: Collection[str]) -> None:
        wanted = dict.fromkeys(wanted)
        steps, self.inputs = trace_back(network.graph.steps, wanted, known)
        self._made = [name for name in wanted if name not in self.inputs]
        self._run = network.compile(steps, self.inputs, self._made) if steps else lambda *_: []

    def __call__(self, values: dict[str, Array]) -> dict[str, Array]:
        made = self._run(*[values[name] for name in self.inputs])
        return values | dict(zip(self._made, made, strict=True))


class Group(NamedTuple):
    """The swaps that change the same values, and what must run again after them."""

    rest: Piece
    changes: dict[int, list[Change]]  # by the swap's position


class Schedule(NamedTuple):
    """How some swaps are predicted."""

    once: Piece  # all that is computed just once for a row
    groups: list[Group]


class CutNetwork:
    def __init__(self, network: Network, workload: Workload) -> None:
        self.network, graph = network, network.graph
        if not graph.shapes.keys() >= {*graph.inputs, *graph.outputs}:
            raise Unsupported("an output has no axis of rows")
        origins = Origins(network, workload.sample, workload.units)
        self._head = origins.head
        self._origins_of = [origins.swapped(unit) for unit in workload.units]
        self.layers = self._find_first_layers()
        if not self.layers and not network.on_gpu:
            raise Unsupported("its channels are first mixed by something other than a linear layer")
        self.other_entries = self._find_other_entries()
        self._pieces: dict[Any, Piece] = {}
        self._changes_of = lru_cache(2 * len(workload.units))(self._changes)
        self.stacked = lru_cache(2 * len(workload.units))(self._stacked)
        self._cutting = threading.Lock()

        self.by_unit = self.schedule(workload.each_unit)
        sample = network.load(workload.sample.arguments)
        self._calibrate(self.by_unit.once(dict(zip(graph.inputs, sample, strict=True))))

    def schedule(self, swaps: Sequence[Swap]) -> Schedule:
        with self._cutting:
            groups = self._group(map(self._changes_of, swaps))
            reused = [name for group in groups for name in group.rest.inputs]
            return Schedule(self._once(reused), groups)

    def around(self, changed: frozenset[str]) -> tuple[Piece, Piece]:
        """What runs once for a row, and what runs again whenever these values change."""
        with self._cutting:
            rest = self._rest(changed)
            return self._once(rest.inputs), rest

    def covered(self) -> dict[str, np.ndarray]:
        """Whether each unit covers each element, for the values by which the head is left."""
        units = np.array(self._origins_of)
        names = [*(layer.source for layer in self.layers), *self.other_entries]
        return {name: units[:, self._head[name]] for name in names}

    def _once(self, reused: list[str]) -> Piece:
        wanted = {*reused, *(layer.source for layer in self.layers), *self.other_entries}
        return self._piece(sorted(wanted), self.network.graph.inputs)

    def _piece(self, wanted: list[str], known: Collection[str]) -> Piece:
        key = tuple(wanted), frozenset(known)
        if key not in self._pieces:
            self._pieces[key] = Piece(self.network, wanted, known)
        return self._pieces[key]

    def batch_rows(self, reused: Iterable[str]) -> int:
        """How many rows of the largest value that a swap changes make a batch."""
        shapes = self.network.graph.shapes
        names = [name for step in self._after_head() for name in step.outputs if name in shapes]
        names += reused
        sizes = [4 * math.prod(shapes[name]) for name in names]
        allowed = self.network.batch_bytes()
        # A shallow network is soon through a batch, and threads need long calls.
        longer = min(min(7 * allowed // 4, _MOST_BYTES) // max(sizes), 16 * allowed // sum(sizes))
        return max(allowed // max(sizes), 1 if self.network.on_gpu else longer, 1)

    def ordinary(self, values: dict[str, Array]) -> np.ndarray:
        """The rows for which the shortcut rounds no worse than the model itself."""
        network, rows = self.network, len(next(iter(values.values())))
        finite = (
            network.xp.isfinite(values[name]).reshape(rows, -1) for name in self.other_entries
        )
        checks = [network.to_numpy(each.all(1)) for each in finite]
        checks += [layer.ordinary(values) for layer in self.layers]
        return np.all([np.ones(rows, bool), *checks], axis=0)

    def _calibrate(self, sample: dict[str, Array]) -> None:
        for layer in self.layers:
            layer.calibrate(sample)
        if self.ordinary(sample).mean() < _FEWEST_ORDINARY:
            raise Unsupported("many rows have missing, extreme or unscaled values")

    def _group(self, swaps: Iterable[list[Change]]) -> list[Group]:
        grouped: dict[frozenset[str], dict[int, list[Change]]] = defaultdict(dict)
        # Neighbours share their work, which goes by the largest of them.
        by_size = sorted(enumerate(swaps), key=lambda swap: sum(len(c.positions) for c in swap[1]))
        for position, changes in by_size:
            grouped[frozenset(change.name for change in changes)][position] = changes
        if len(grouped) > self.network.most_pieces:
            raise Unsupported("its features enter it in too many different places")
        return [Group(self._rest(names), changes) for names, changes in grouped.items()]

    def _find_first_layers(self) -> list[FirstLayer]:
        """Also give each a channels-last copy of its result, through which the rest reads it."""
        graph, layers, steps = self.network.graph, [], []
        for step in graph.steps:
            if not isinstance(layer := step.operation, Linear) or step.inputs[0] not in self._head:
                steps.append(step)
                continue
            result = step.outputs[0]
            if layer.channels_last:
                steps.append(step)
            else:
                first, last, rank = f"{result}:first", f"{result}:last", layer.weight.ndim
                graph.shapes[first] = graph.shapes[result]
                steps.append(Step(layer, step.inputs, (first,)))
                steps.append(graph.transposed(first, to_channels_last(rank), last))
                steps.append(graph.transposed(last, to_channels_first(rank), result))
                result = last
            layers.append(FirstLayer(self.network, layer, step.inputs[0], result))
        graph.steps = steps
        return layers

    def _after_head(self) -> Iterator[Step]:
        return (step for step in self.network.graph.steps if step.outputs[0] not in self._head)

    def _find_other_entries(self) -> list[str]:
        """The head's values that reach the rest by any other way: a skip, a gate, a norm."""
        steps = (step for step in self._after_head() if not isinstance(step.operation, Linear))
        used = [*self.network.graph.outputs, *(name for step in steps for name in step.inputs)]
        return [name for name in dict.fromkeys(used) if name in self._head]

    def _changes(self, swap: Swap) -> list[Change]:
        swapped = np.any([self._origins_of[number] for number in swap], axis=0)
        exchanged = dict.fromkeys(self.other_entries)
        changes: list[Change] = []
        for layer in self.layers:
            cells = layer.by_channel(swapped[self._head[layer.source]][None])[0]
            channels = np.flatnonzero(cells.any(axis=1))
            if len(channels) > max(len(cells) * _MOST_CHANNELS, 1) or len(channels) == len(cells):
                exchanged[layer.source] = None
            elif len(channels):
                changes.append(Change(layer.result, channels, layer, cells[channels]))
        masks = ((name, swapped[self._head[name]]) for name in exchanged)
        changes += [Change(name, np.flatnonzero(mask)) for name, mask in masks if mask.any()]
        return sorted(changes, key=lambda change: change.name)

    def _stacked(self, changes: tuple[Change, ...], slots: int) -> Update | Exchange:
        """What makes some swaps' changes to one value."""
        if first := changes[0].first:
            return Update(first, changes, slots)
        return Exchange(self.network, changes, slots)

    def _rest(self, changed: frozenset[str]) -> Piece:
        graph, affected = self.network.graph, set(changed)
        for step in self._after_head():
            if affected.intersection(step.inputs):
                affected.update(step.outputs)
        return self._piece(graph.outputs, (graph.shapes.keys() - affected) | changed)
