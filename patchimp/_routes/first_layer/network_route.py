"""Take a feed through a network's pieces, a cache-sized batch at a time."""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from patchimp._core.arrays import even_slices, even_step
from patchimp._inputs.pool import Feed, Swap, Tick, pool_of
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.first_layer.changes import Change, PooledValues
from patchimp._routes.first_layer.graph import Array
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.pieces import CutNetwork, Schedule, SwapGroup
from patchimp._routes.first_layer.walks import Walker, largest_divisor
from patchimp._routes.rounding import keep_unchanged
from patchimp._routes.route import Predictions, Unsupported, Workload

if TYPE_CHECKING:
    from patchimp._models.adapters.keras import KerasAdapter
    from patchimp._models.adapters.onnx import OnnxAdapter
    from patchimp._models.adapters.torch import TorchAdapter

_READING_LOCK = threading.RLock()  # never asked for during a turn on a GPU, which could deadlock

# What the first layers read of the swaps is cut out for several calls at once, up to this many
# times the bytes of a batch.
_WINDOW_BATCHES = 3


def first_layer_route(adapter: NetworkAdapter, workload: Workload) -> "FirstLayerRoute":
    """Return a network's shortcut, or raise `Unsupported` with the reason that it has none."""
    return FirstLayerRoute(adapter, workload, _cut_network(adapter, workload))


def _cut_network(adapter: NetworkAdapter, workload: Workload) -> CutNetwork:
    """Split a network into what runs once for a row and what runs again for each swap.

    Raise `Unsupported` if the workload's predictions are too few to earn back the compiling.
    """
    with _READING_LOCK:
        network = _read_network(adapter, workload.sample)
        # At the least, one piece runs once for a row and one runs for each swap.
        _check_worth_compiling(network, workload, pieces=2)
        with network.running():
            cut = CutNetwork(network, workload)
    _check_worth_compiling(network, workload, pieces=len(cut.unit_schedule.groups) + 1)
    return cut


def _read_network(adapter: NetworkAdapter, sample: Feed) -> Network:
    """Read an adapter's model into a graph. Only its own framework is imported."""
    if adapter.framework == "Torch":
        from patchimp._routes.first_layer.torch.network import TorchNetwork

        return TorchNetwork(cast("TorchAdapter", adapter), sample)
    if adapter.framework == "Keras":
        from patchimp._routes.first_layer.keras.network import KerasNetwork

        return KerasNetwork(cast("KerasAdapter", adapter), sample)
    from patchimp._routes.first_layer.onnx.network import OnnxNetwork

    return OnnxNetwork(cast("OnnxAdapter", adapter), sample)


def _check_worth_compiling(network: Network, workload: Workload, pieces: int) -> None:
    """Raise `Unsupported` if compiling so many pieces would outlast predicting directly."""
    direct_seconds = workload.prediction_count * network.graph.seconds_for_a_row()
    if pieces * network.seconds_per_piece > direct_seconds:
        raise Unsupported("the job is too small to earn back the set-up")


class _CallSize(NamedTuple):
    """How much one call of the rest of a network holds."""

    rows: int
    draws_per_call: int
    most_predictions: int  # where several swaps share the call


class _CallLayout(NamedTuple):
    """How a group's swaps fill its calls: there is one call for each swap set and each draw set."""

    swap_sets: int
    draw_sets: int
    slots: int  # the swaps in a swap set
    draws: int  # in a draw set
    rows: int

    @classmethod
    def of(cls, swap_count: int, pooled: PooledValues, most_predictions: int) -> "_CallLayout":
        """Lay out calls of at most so many predictions, each with as many swaps as fit.

        A swap set is the swaps that share a call, and a draw set the draws that do. ``slot_size``
        is a draw set's draws times its rows.
        """
        slots = even_step(swap_count, most_predictions // pooled.slot_size)
        (donors,) = pooled.donor_chunks
        return cls(
            swap_sets=math.ceil(swap_count / slots),
            draw_sets=len(donors) // pooled.slot_size,
            slots=slots,
            draws=pooled.slot_size // pooled.row_count,
            rows=pooled.row_count,
        )

    def by_swap(self, by_call: np.ndarray) -> np.ndarray:
        """Turn (call, slot, draw in the set, row, output) into (swap, draw, row, output).

        There is a call for each swap set and, within it, each draw set.
        """
        by_set = by_call.reshape(
            self.swap_sets, self.draw_sets, self.slots, self.draws, self.rows, -1
        )
        by_slot = by_set.swapaxes(1, 2)  # (swap set, slot, draw set, draw in the set, row, output)
        return by_slot.reshape(
            self.swap_sets * self.slots, self.draw_sets * self.draws, self.rows, -1
        )


class FirstLayerRoute:
    """The route that reuses a network's first layer, or at least swaps on its GPU."""

    def __init__(self, adapter: NetworkAdapter, workload: Workload, cut: CutNetwork) -> None:
        """Keep a network that has been cut into pieces, and what is needed to cut it again.

        With no first layer to reuse, the route only makes its swaps on a GPU, and is named
        "device".
        """
        self.name = "first_layer" if cut.first_layers else "device"
        self._adapter, self._workload = adapter, workload
        # Compiled pieces cannot be pickled, so a worker makes these two again when it needs them.
        self._cut: CutNetwork | None = cut
        self._walker: Walker | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled, which leaves out the compiled pieces."""
        return self.__dict__ | {"_cut": None, "_walker": None}

    def _ready_cut(self) -> CutNetwork:
        """Return the network cut into pieces, which a worker first has to read and compile."""
        with _READING_LOCK:
            if self._cut is None:
                self._cut = _cut_network(self._adapter, self._workload)
            return self._cut

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Predict a feed's rows as they are and under each swap; NaN for a row that is declined.

        ``cut`` is the network in pieces, and the ``schedule`` has those that these swaps need.
        """
        cut = self._ready_cut()
        with cut.network.running():
            schedule = cut.schedule(swaps)
            call_size = self._call_size(cut, schedule, feed)
            inputs = cut.network.load(feed.arguments)
            parts = []
            for rows in np.array_split(np.arange(feed.size), math.ceil(feed.size / call_size.rows)):
                donors = feed.donors[:, rows]
                parts.append(
                    self._predict_rows(cut, schedule, inputs, rows, donors, call_size, tick)
                )
            return Predictions.joined(parts)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return (draw, way, step, row, output), for a (draw, unit) order of swapping the units.

        Way 0 starts at the row and takes the donor's units; way 1 starts at the donor.
        """
        cut = self._ready_cut()
        with _READING_LOCK, cut.network.running():
            if self._walker is None:
                self._walker = Walker(cut, self._workload)
        with cut.network.running():
            return self._walker.walk(feed, orders, tick)

    def _call_size(self, cut: CutNetwork, schedule: Schedule, feed: Feed) -> _CallSize:
        """Return the rows and draws in one call of the network's rest, filled with rows first.

        The ``schedule`` has a group for each set of swaps that run the same rest.
        """
        reused_names = [name for group in schedule.groups for name in group.rest.inputs]
        most_predictions = min(
            cut.batch_rows(reused_names), self._workload.batch_size or sys.maxsize
        )
        row_count = even_step(feed.size, most_predictions)
        # Never more than fits, as the allocator gives larger batches fresh pages in every call.
        draw_count = largest_divisor(feed.draws, most=most_predictions // row_count)
        return _CallSize(row_count, draw_count, most_predictions)

    def _predict_rows(
        self,
        cut: CutNetwork,
        schedule: Schedule,
        inputs: list[Array],
        rows: np.ndarray,
        donors: np.ndarray,
        call_size: _CallSize,
        tick: Tick,
    ) -> Predictions:
        """Predict some rows under every swap. They and their (draw, row) donors index `inputs`.

        ``schedule.once_per_row`` computes what no swap changes, and each of its groups is the swaps
        that run the same rest. A row is NaN unless it and its donors are ordinary: free of missing
        and extreme values.
        """
        network = cut.network
        pool_rows, donors_in_pool = pool_of(rows, donors)
        value_by_name = schedule.once_per_row(network.inputs_at(inputs, pool_rows))
        pooled = PooledValues(
            value_by_name,
            row_count=len(rows),
            slot_size=call_size.draws_per_call * len(rows),
            donor_chunks=[network.asarray(donors_in_pool.ravel())],  # one, of all the draws
        )
        by_group = [
            self._predict_group(cut, group, pooled, call_size.most_predictions, tick)
            for group in schedule.groups
        ]
        predictions = _in_order_of_swaps(schedule.groups, by_group)
        # A whole row is declined, so that its baseline and its swaps come by one route.
        is_ordinary = cut.ordinary_rows(value_by_name)
        has_ordinary_donors = is_ordinary[donors_in_pool].all(axis=0)
        is_declined = ~(is_ordinary[: len(rows)] & has_ordinary_donors)
        predictions.baseline[is_declined] = np.nan
        predictions.swapped[:, :, is_declined] = np.nan
        return predictions

    def _predict_group(
        self,
        cut: CutNetwork,
        group: SwapGroup,
        pooled: PooledValues,
        most_predictions: int,
        tick: Tick,
    ) -> Predictions:
        """Predict the rows as they are, in a first call, and then under each of a group's swaps.

        The group's swaps change the same values, and so run the same rest. Each swap is a list
        of changes, one for each value. ``pooled`` has what was computed once for the rows and
        donors. A later call holds a swap set, one to a slot, for one draw set.
        """
        network, change_lists = cut.network, list(group.changes_by_swap.values())
        layout = _CallLayout.of(len(change_lists), pooled, most_predictions)
        # The last swap set is filled up with copies of the last swap.
        spare_slots = layout.swap_sets * layout.slots - len(change_lists)
        padded_change_lists = change_lists + [change_lists[-1]] * spare_slots

        unswapped = _unswapped_values(network, group, pooled, copies=layout.slots * layout.draws)
        outputs_by_call = [network.outputs_among(group.rest(unswapped))]
        changed_by_call = _changed_values(cut, padded_change_lists, pooled, layout, unswapped)
        for call, changed in enumerate(changed_by_call):
            outputs_by_call.append(network.outputs_among(group.rest(unswapped | changed)))
            swap_set = call // layout.draw_sets
            swaps_in_call = min(layout.slots, len(change_lists) - swap_set * layout.slots)
            tick(pooled.slot_size * swaps_in_call)

        returned = network.join_calls(outputs_by_call)  # only here is a GPU waited for
        call_count = len(outputs_by_call)
        prediction_count = call_count * layout.slots * pooled.slot_size
        predictions = self._workload.read_outputs(returned, prediction_count)
        by_call = predictions.reshape(call_count, layout.slots, layout.draws, layout.rows, -1)
        first_call, later_calls = by_call[0], by_call[1:]
        baseline = first_call[0, 0].copy()  # of its first slot and draw
        swapped = layout.by_swap(
            keep_unchanged(later_calls, unswapped=first_call, baseline=baseline)
        )
        return Predictions(baseline, swapped[: len(change_lists)])


def _unswapped_values(
    network: Network, group: SwapGroup, pooled: PooledValues, copies: int
) -> dict[str, Array]:
    """Return what a group's rest takes for the rows as they are, repeated to fill a call.

    The group is the swaps that change the same values. ``pooled`` has what was computed once for
    the rows and then their donors.
    """
    unswapped = {}
    for name in group.rest.inputs:
        of_rows = pooled.values[name][: pooled.row_count]
        unswapped[name] = network.xp.concatenate([of_rows] * copies)
    for name in group.changed_names:
        # Laid out in memory as the changed values will be, as the layout bears on rounding.
        flattened = unswapped[name].reshape(-1)
        unswapped[name] = flattened.reshape(unswapped[name].shape)
    return unswapped


def _changed_values(
    cut: CutNetwork,
    swaps: list[list[Change]],
    pooled: PooledValues,
    layout: _CallLayout,
    unswapped: dict[str, Array],
) -> Iterator[dict[str, Array]]:
    """Yield, for each swap set and then each draw set, what replaces some `unswapped` values.

    Each of the `swaps` lists one change for each of those values. What the first layers read of
    them is worked out for as many calls at once as fits.

    A swap set is the swaps that share a call, and a draw set the draws that do. A swapper makes the
    changes to one value.
    """
    row_bytes = max(sum(change.row_bytes() for change in changes) for changes in swaps)
    call_bytes = max(row_bytes * layout.slots * pooled.slot_size, 1)
    calls_at_once = max(_WINDOW_BATCHES * cut.network.batch_bytes() // call_bytes, 1)

    # Either several swap sets fit with all their draws, or one takes a few draw sets at a time.
    swaps_at_once = layout.slots * max(calls_at_once // layout.draw_sets, 1)
    (donors,) = pooled.donor_chunks
    donors_by_draw_set = donors.reshape(layout.draw_sets, pooled.slot_size)
    donor_chunks = [
        donors_by_draw_set[draw_sets].reshape(-1)
        for draw_sets in even_slices(layout.draw_sets, calls_at_once)
    ]
    pooled = pooled._replace(donor_chunks=donor_chunks)

    for start in range(0, len(swaps), swaps_at_once):
        changes_by_value = zip(*swaps[start : start + swaps_at_once], strict=True)
        swappers = [cut.swapper_for(changes, layout.slots) for changes in changes_by_value]
        names = [swapper.name for swapper in swappers]
        calls_by_value = [swapper.apply(pooled, unswapped[swapper.name]) for swapper in swappers]
        for changed in zip(*calls_by_value, strict=True):
            yield dict(zip(names, changed, strict=True))


def _in_order_of_swaps(groups: list[SwapGroup], by_group: list[Predictions]) -> Predictions:
    """Join the predictions of groups of swaps, in the order in which the swaps were asked for.

    A group's changes are keyed by the swap's position. Each group rounds in its own way, so a
    swap that changed nothing is given the first group's baseline.
    """
    baseline = by_group[0].baseline
    swapped_by_group = [
        keep_unchanged(predictions.swapped, unswapped=predictions.baseline, baseline=baseline)
        for predictions in by_group
    ]
    swap_positions = [position for group in groups for position in group.changes_by_swap]
    return Predictions(baseline, np.concatenate(swapped_by_group)[np.argsort(swap_positions)])
