"""Cut a network into what runs once for a row, and what runs again for each swap."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.pool import Swap
from patchimp._routes.first_layer.changes import Change, Exchange, FirstLayer, Update
from patchimp._routes.first_layer.graph import (
    Array,
    Graph,
    Linear,
    Step,
    inputs_of,
    outputs_of,
    to_channels_first,
    to_channels_last,
    trace_back,
)
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.origins import Head, find_head
from patchimp._routes.route import Unsupported, Workload

# For a swap of more than this share of its channels, running a layer is quicker than updating it.
_MOST_CHANNELS = 1 / 4

# Taking a term back out of a float32 sum leaves about 1e-7 of it behind. A term may be this many
# times the usual largest one, and this many times 1, the scale on which activations bend.
_LARGEST_TERM = 200

# A row is declined for any of its donors too, so below this share hardly any would be left.
_FEWEST_ORDINARY = 3 / 4

# A shallow network is soon through a batch, and threads need long calls. So its largest value may
# take the first of these multiples of a batch's bytes, while all its values stay within the second.
_LONG_CALL_LARGEST = 7 / 4
_LONG_CALL_TOTAL = 16


class Piece:
    """The steps that lead from known values to wanted ones, compiled."""

    def __init__(
        self, network: Network, graph: Graph, wanted: Sequence[str], known: Collection[str]
    ) -> None:
        """Compile the steps that lead from the ``known`` values to the ``wanted`` ones."""
        steps, self.inputs = trace_back(graph.steps, wanted, known)
        self._outputs = [name for name in dict.fromkeys(wanted) if name not in self.inputs]
        self._function = None
        if steps:
            self._function = network.compile(graph.piece(steps, self.inputs, self._outputs))

    def __call__(self, values: dict[str, Array]) -> dict[str, Array]:
        """Return these values together with the wanted ones."""
        if self._function is None:
            return dict(values)
        outputs = self._function(*[values[name] for name in self.inputs])
        return values | dict(zip(self._outputs, outputs, strict=True))


class SwapGroup(NamedTuple):
    """The swaps that change the same values, and what must run again after them."""

    rest: Piece
    changes_by_swap: dict[int, list[Change]]  # one for each of those values, by the swap's position

    @property
    def changed_names(self) -> list[str]:
        """The names of the values that each of its swaps changes."""
        first_swap = next(iter(self.changes_by_swap.values()))
        return [change.name for change in first_swap]


class Schedule(NamedTuple):
    """How some swaps are predicted."""

    once_per_row: Piece  # all that is computed just once for a row
    groups: list[SwapGroup]


class CutNetwork:
    """A network that knows where a workload's swaps enter it, and compiles the pieces they need.

    Swaps enter the rest by the `first_layers`, and by the `bypassing_values`: the head's values
    that reach it in any other way, such as a skip, a gate or a norm.
    """

    def __init__(self, network: Network, workload: Workload) -> None:
        """Find a network's head and first layers, and compile the pieces for the units' swaps.

        The values that leave the head are the first layers' inputs, and any that bypass those
        layers. A swapper makes swaps' changes to one value. A term limit bounds the product of
        an input and a weight; a row within it, with no missing value, is ordinary.
        """
        self.network = network
        if not network.graph.all_have_row_axis([*network.graph.inputs, *network.graph.outputs]):
            raise Unsupported("an output has no axis of rows")
        self._head = find_head(network, workload.sample, workload.units)
        self._graph, self.first_layers = _with_first_layers(network, self._head)
        if not self.first_layers and not network.on_gpu:
            raise Unsupported("its channels are first mixed by something other than a linear layer")
        self._steps_after_head = [
            step for step in self._graph.steps if step.outputs[0] not in self._head.origins
        ]
        self.bypassing_values = self._find_bypassing_values()
        self._leaving_head = [
            *(layer.input_name for layer in self.first_layers),
            *self.bypassing_values,
        ]

        self._cutting_lock = threading.Lock()
        self._pieces: dict[tuple[tuple[str, ...], frozenset[str]], Piece] = {}
        # Every feed asks for the same swaps, so what is worked out for them is kept.
        remembered = lru_cache(maxsize=2 * len(workload.units))
        self._changes_of = remembered(self._find_changes)
        self.swapper_for = remembered(self._new_swapper)

        self.unit_schedule = self.schedule(workload.single_unit_swaps)
        sample_inputs = network.load(workload.sample.arguments)
        sample = self.unit_schedule.once_per_row(
            dict(zip(self._graph.inputs, sample_inputs, strict=True))
        )
        self._term_limits = [_term_limit(layer, sample) for layer in self.first_layers]
        if self.ordinary_rows(sample).mean() < _FEWEST_ORDINARY:
            raise Unsupported("many rows have missing, extreme or unscaled values")

    def _find_bypassing_values(self) -> list[str]:
        """Return the head's values that are outputs, or are read by anything but a linear layer."""
        steps = [step for step in self._steps_after_head if not isinstance(step.operation, Linear)]
        read_after_head = dict.fromkeys([*self._graph.outputs, *inputs_of(steps)])
        return [name for name in read_after_head if name in self._head.origins]

    def schedule(self, swaps: Sequence[Swap]) -> Schedule:
        """Return the pieces that predict these swaps.

        These are the piece that runs once for a row, and a rest for each group of swaps that
        change the same values.
        """
        with self._cutting_lock:
            groups = self._grouped([self._changes_of(swap) for swap in swaps])
            reused_names = [name for group in groups for name in group.rest.inputs]
            return Schedule(self._once_per_row(reused_names), groups)

    def cut_at(self, changed: frozenset[str]) -> tuple[Piece, Piece]:
        """Return what runs once for a row, and what runs again whenever these values change."""
        with self._cutting_lock:
            rest = self._rest(changed)
            return self._once_per_row(rest.inputs), rest

    def covered_elements(self) -> dict[str, np.ndarray]:
        """Return a (unit, *row shape) mask of units' elements for each value leaving the head."""
        return {
            name: self._head.is_covered[:, self._head.origins[name]] for name in self._leaving_head
        }

    def batch_rows(self, reused: Iterable[str]) -> int:
        """Return how many rows make a batch, for a rest that starts from the `reused` values.

        The largest value of a batch fits the batch's bytes. On a CPU, a network with few values
        gets a longer call, as threads gain from that.
        """
        graph = self._graph
        names = [name for name in outputs_of(self._steps_after_head) if name in graph.shapes]
        row_bytes_by_value = [graph.row_bytes(name) for name in (*names, *reused)]
        batch_bytes = self.network.batch_bytes()
        rows = max(batch_bytes // max(row_bytes_by_value), 1)
        if self.network.on_gpu:
            return rows
        most_for_one_value = min(int(_LONG_CALL_LARGEST * batch_bytes), BATCH_BYTES)
        most_for_all_values = _LONG_CALL_TOTAL * batch_bytes
        long_call_rows = min(
            most_for_one_value // max(row_bytes_by_value),
            most_for_all_values // sum(row_bytes_by_value),
        )
        return max(rows, long_call_rows)

    def ordinary_rows(self, values: dict[str, Array]) -> np.ndarray:
        """Return whether each row is free of missing and extreme values, such as nodata codes.

        For those rows the shortcut rounds no worse than the model itself.

        The head's values that bypass the first layers must be finite. In
        each first layer, no product of an input and a weight may pass that layer's limit.
        """
        network = self.network
        row_count = len(next(iter(values.values())))
        is_ordinary = np.ones(row_count, bool)
        for name in self.bypassing_values:
            is_finite = network.xp.isfinite(values[name]).reshape(row_count, -1)
            is_ordinary &= network.to_numpy(is_finite.all(1))
        for layer, limit in zip(self.first_layers, self._term_limits, strict=True):
            is_ordinary &= layer.largest_terms(values) <= limit
        return is_ordinary

    def _find_changes(self, swap: Swap) -> list[Change]:
        """Return what a swap changes in each value by which it enters the rest, sorted by name.

        A first layer's result is updated if few of its channels are swapped. Otherwise its
        input's elements are exchanged for the donor's, as are those of the ``bypassing_values``:
        the head's values that bypass the first layers.
        """
        origins_by_name = self._head.origins
        is_swapped = np.logical_or.reduce(self._head.is_covered[list(swap)])  # for each origin
        exchanged_names = set(self.bypassing_values)
        changes = []
        for layer in self.first_layers:
            is_element_swapped = is_swapped[origins_by_name[layer.input_name]]
            (is_cell_swapped,) = layer.by_channel(is_element_swapped[None])  # (channel, cell)
            channels = np.flatnonzero(is_cell_swapped.any(axis=1))
            if not _is_quicker_to_update(len(channels), layer.layer.channels):
                exchanged_names.add(layer.input_name)
            elif len(channels):
                changes.append(
                    Change(layer.result_name, channels, layer, is_cell_swapped[channels])
                )
        for name in exchanged_names:
            elements = np.flatnonzero(is_swapped[origins_by_name[name]])
            if len(elements):
                changes.append(Change(name, elements))
        return sorted(changes, key=lambda change: change.name)

    def _new_swapper(self, changes: tuple[Change, ...], slots: int) -> Update | Exchange:
        """Return what makes several swaps' changes to one value, `slots` swaps to a call.

        An `Update` adds to a first layer's result, and an `Exchange` copies the donor's elements.
        """
        first_layer = changes[0].first_layer
        if first_layer is None:
            return Exchange(self.network, changes, slots)
        return Update(first_layer, changes, slots)

    def _grouped(self, changes_by_swap: Sequence[list[Change]]) -> list[SwapGroup]:
        """Group swaps by the values that they change, with the smallest swaps first."""
        # Neighbours share their work, which goes by the largest of them.
        sizes = [sum(len(change.indices) for change in changes) for changes in changes_by_swap]
        swaps_by_changed_names: dict[frozenset[str], dict[int, list[Change]]] = defaultdict(dict)
        for position in sorted(range(len(sizes)), key=lambda position: sizes[position]):
            changed = frozenset(change.name for change in changes_by_swap[position])
            swaps_by_changed_names[changed][position] = changes_by_swap[position]
        if len(swaps_by_changed_names) > self.network.most_pieces:
            raise Unsupported("its features enter it in too many different places")
        return [
            SwapGroup(self._rest(changed), changes)
            for changed, changes in swaps_by_changed_names.items()
        ]

    def _once_per_row(self, reused: Sequence[str]) -> Piece:
        """Return the piece that runs once for a row, from the inputs to what the rest needs.

        That is the ``reused`` values, and those that leave the head.
        """
        return self._piece(sorted({*reused, *self._leaving_head}), known=self._graph.inputs)

    def _rest(self, changed: frozenset[str]) -> Piece:
        """Return the piece to the outputs from the `changed` values and any unaffected ones."""
        affected_names = set(changed)
        for step in self._steps_after_head:
            if affected_names.intersection(step.inputs):
                affected_names.update(step.outputs)
        unaffected_names = self._graph.shapes.keys() - affected_names
        return self._piece(self._graph.outputs, known=unaffected_names | changed)

    def _piece(self, wanted: Sequence[str], known: Collection[str]) -> Piece:
        """Return the piece from the `known` values to the `wanted` ones, compiling it only once."""
        key = tuple(wanted), frozenset(known)
        if key not in self._pieces:
            self._pieces[key] = Piece(self.network, self._graph, wanted, known)
        return self._pieces[key]


def _with_first_layers(network: Network, head: Head) -> tuple[Graph, list[FirstLayer]]:
    """Find the linear layers that read the head, and give each a channels-last result.

    Return the graph with those results added, and the layers. The rest reads a layer's result
    through that copy, which is the one that swaps update.
    """
    shapes = dict(network.graph.shapes)
    steps, first_layers = [], []
    for step in network.graph.steps:
        layer = step.operation
        if not isinstance(layer, Linear) or step.inputs[0] not in head.origins:
            steps.append(step)
            continue
        (input_name,), (result_name,) = step.inputs, step.outputs
        if layer.channels_last:
            steps.append(step)
            first_layers.append(FirstLayer(network, layer, input_name, result_name))
            continue
        channels_first_name, channels_last_name = f"{result_name}:first", f"{result_name}:last"
        to_last = to_channels_last(layer.weight.ndim)
        to_first = to_channels_first(layer.weight.ndim)
        shapes[channels_first_name] = shapes[result_name]
        shapes[channels_last_name] = to_last.shape_after(shapes[result_name])
        steps.append(Step(layer, (input_name,), (channels_first_name,)))
        steps.append(Step(to_last, (channels_first_name,), (channels_last_name,)))
        steps.append(Step(to_first, (channels_last_name,), (result_name,)))
        first_layers.append(FirstLayer(network, layer, input_name, channels_last_name))
    return replace(network.graph, steps=steps, shapes=shapes), first_layers


def _is_quicker_to_update(swapped_count: int, channel_count: int) -> bool:
    """Return whether updating a layer for some of its channels beats running it anew."""
    return swapped_count < channel_count and swapped_count <= max(channel_count * _MOST_CHANNELS, 1)


def _term_limit(layer: FirstLayer, sample: dict[str, Array]) -> float:
    """Return the largest product of an input and a weight that a layer takes without declining.

    It is a multiple of the usual largest one in a row of the ``sample``, which is values by name.
    """
    largest_products = layer.largest_terms(sample)
    largest_products = largest_products[np.isfinite(largest_products) & (largest_products > 0)]
    usual_product = np.median(largest_products) if largest_products.size else 1
    return _LARGEST_TERM * min(usual_product, 1)
