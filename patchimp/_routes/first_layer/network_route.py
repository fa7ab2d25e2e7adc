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

_READING = threading.RLock()  # never asked for during a turn on a GPU, which could deadlock

# What the first layers read of the swaps is cut out for several calls at once, up to this many
# times the bytes of a batch.
_WINDOW_BATCHES = 3


def first_layer_route(adapter: NetworkAdapter, workload: Workload) -> "FirstLayerRoute":
    """Return a network's shortcut, or raise `Unsupported` with the reason that it has none."""
    return FirstLayerRoute(adapter, workload, _cut_network(adapter, workload))


def _cut_network(adapter: NetworkAdapter, workload: Workload) -> CutNetwork:
    """Read a network and cut it for a workload, if that is large enough to earn back the time."""
    with _READING:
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
    direct_seconds = workload.predictions * network.graph.seconds_for_a_row()
    if pieces * network.seconds_per_piece > direct_seconds:
        raise Unsupported("the job is too small to earn back the set-up")


class _CallSize(NamedTuple):
    """How much one call of the rest of a network holds."""

    rows: int
    draws: int  # in a round
    most_predictions: int  # where several swaps share the call


class FirstLayerRoute:
    """The route that reuses a network's first layer, or at least swaps on its GPU."""

    def __init__(self, adapter: NetworkAdapter, workload: Workload, cut: CutNetwork) -> None:
        self.name = "first_layer" if cut.first_layers else "device"
        self._adapter, self._workload = adapter, workload
        # Compiled pieces cannot be pickled, so a worker makes these two again when it needs them.
        self._cut: CutNetwork | None = cut
        self._walker: Walker | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cut": None, "_walker": None}

    def _ready_cut(self) -> CutNetwork:
        with _READING:
            if self._cut is None:
                self._cut = _cut_network(self._adapter, self._workload)
            return self._cut

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Predict a feed's rows as they are and under each swap; NaN for a row that is declined."""
        cut = self._ready_cut()
        with cut.network.running():
            schedule = cut.schedule(swaps)
            size = self._call_size(cut, schedule, feed)
            inputs = cut.network.load(feed.arguments)
            parts = []
            for rows in np.array_split(np.arange(feed.size), math.ceil(feed.size / size.rows)):
                donors = feed.donors[:, rows]
                parts.append(self._predict_rows(cut, schedule, inputs, rows, donors, size, tick))
            return Predictions.joined(parts)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return (draw, way, step, row, output), for a (draw, unit) order of swapping the units.

        Way 0 starts at the row and takes the donor's units; way 1 starts at the donor.
        """
        cut = self._ready_cut()
        with _READING, cut.network.running():
            if self._walker is None:
                self._walker = Walker(cut, self._workload)
        with cut.network.running():
            return self._walker.walk(feed, orders, tick)

    def _call_size(self, cut: CutNetwork, schedule: Schedule, feed: Feed) -> _CallSize:
        """Fill a call with rows first, and then with draws of them."""
        reused = [name for group in schedule.groups for name in group.rest.inputs]
        most_predictions = min(cut.batch_rows(reused), self._workload.batch_size or sys.maxsize)
        rows = even_step(feed.size, most_predictions)
        # Never more than fits, as the allocator gives larger batches fresh pages in every call.
        draws = largest_divisor(feed.draws, most=most_predictions // rows)
        return _CallSize(rows, draws, most_predictions)

    def _predict_rows(
        self,
        cut: CutNetwork,
        schedule: Schedule,
        inputs: list[Array],
        rows: np.ndarray,
        donors: np.ndarray,
        size: _CallSize,
        tick: Tick,
    ) -> Predictions:
        """Predict some rows under every swap. They and their (draw, row) donors index `inputs`."""
        network = cut.network
        pool, donors_in_pool = pool_of(rows, donors)
        values = schedule.once(network.inputs_at(inputs, pool))
        pooled = PooledValues(
            values,
            rows=len(rows),
            round_size=size.draws * len(rows),
            donors=[network.asarray(donors_in_pool.ravel())],
        )
        by_group = [
            self._predict_group(cut, group, pooled, size.most_predictions, tick)
            for group in schedule.groups
        ]
        predictions = _in_order_of_swaps(schedule.groups, by_group)
        # A whole row is declined, so that its baseline and its swaps come by one route.
        is_ordinary = cut.ordinary_rows(values)
        declined = ~(is_ordinary[: len(rows)] & is_ordinary[donors_in_pool].all(axis=0))
        predictions.baseline[declined] = np.nan
        predictions.swapped[:, :, declined] = np.nan
        return predictions

    def _predict_group(
        self,
        cut: CutNetwork,
        group: SwapGroup,
        pooled: PooledValues,
        most_predictions: int,
        tick: Tick,
    ) -> Predictions:
        """Predict the rows as they are, in a first call, and then under each of a group's swaps."""
        network, swaps = cut.network, list(group.changes.values())
        slots = even_step(len(swaps), most_predictions // pooled.round_size)
        stacks = math.ceil(len(swaps) / slots)
        rounds = len(pooled.donors[0]) // pooled.round_size
        draws = pooled.round_size // pooled.rows
        # The last stack is filled up with copies of the last swap.
        stacked_swaps = swaps + [swaps[-1]] * (stacks * slots - len(swaps))

        own = _unswapped_values(network, group, pooled, copies=slots * draws)
        calls = [network.outputs_among(group.rest(own))]
        for call, changed in enumerate(_changed_values(cut, stacked_swaps, pooled, slots, own)):
            calls.append(network.outputs_among(group.rest(own | changed)))
            swaps_left = len(swaps) - call // rounds * slots
            tick(pooled.round_size * min(slots, swaps_left))

        returned = network.join_calls(calls)  # only here is a GPU waited for
        by_call = self._workload.read(returned, len(calls) * slots * pooled.round_size)
        by_call = by_call.reshape(len(calls), slots, draws, pooled.rows, -1)
        unswapped, swapped = by_call[0], by_call[1:]
        baseline = unswapped[0, 0].copy()  # of the first slot and draw
        swapped = keep_unchanged(swapped, unswapped, baseline)
        by_stack = swapped.reshape(stacks, rounds, slots, draws, *baseline.shape)
        by_swap = by_stack.swapaxes(1, 2).reshape(stacks * slots, rounds * draws, *baseline.shape)
        return Predictions(baseline, by_swap[: len(swaps)])


def _unswapped_values(
    network: Network, group: SwapGroup, pooled: PooledValues, copies: int
) -> dict[str, Array]:
    """Return what a group's rest takes for the rows as they are, repeated to fill a call."""
    own = {}
    for name in group.rest.inputs:
        own[name] = network.xp.concatenate([pooled.values[name][: pooled.rows]] * copies)
    for change in next(iter(group.changes.values())):
        # Laid out in memory as the changed values will be, as the layout bears on rounding.
        own[change.name] = own[change.name].reshape(-1).reshape(own[change.name].shape)
    return own


def _changed_values(
    cut: CutNetwork,
    swaps: list[list[Change]],
    pooled: PooledValues,
    slots: int,
    own: dict[str, Array],
) -> Iterator[dict[str, Array]]:
    """Yield the values that take the place of `own`, for each stack of swaps and then each round.

    What the first layers read of the swaps is worked out for as many calls at once as fits.
    """
    (donors,) = pooled.donors
    rounds = len(donors) // pooled.round_size
    row_bytes = max(sum(change.row_bytes() for change in changes) for changes in swaps)
    call_bytes = max(row_bytes * slots * pooled.round_size, 1)
    calls_at_once = max(_WINDOW_BATCHES * cut.network.batch_bytes() // call_bytes, 1)

    # Either several stacks fit with all their rounds, or one stack takes a few rounds at a time.
    swaps_at_once = slots * max(calls_at_once // rounds, 1)
    donors_by_round = donors.reshape(rounds, pooled.round_size)
    donor_parts = [donors_by_round[part].reshape(-1) for part in even_slices(rounds, calls_at_once)]
    pooled = pooled._replace(donors=donor_parts)

    for start in range(0, len(swaps), swaps_at_once):
        changes_by_value = zip(*swaps[start : start + swaps_at_once], strict=True)
        swappers = [cut.swapper_for(changes, slots) for changes in changes_by_value]
        names = [swapper.name for swapper in swappers]
        calls_by_value = [swapper.apply(pooled, own[swapper.name]) for swapper in swappers]
        for changed in zip(*calls_by_value, strict=True):
            yield dict(zip(names, changed, strict=True))


def _in_order_of_swaps(groups: list[SwapGroup], by_group: list[Predictions]) -> Predictions:
    """Join the groups' predictions. Each group rounds in its own way, but they share a baseline."""
    baseline = by_group[0].baseline
    swapped = [keep_unchanged(group.swapped, group.baseline, baseline) for group in by_group]
    swap_positions = [position for group in groups for position in group.changes]
    return Predictions(baseline, np.concatenate(swapped)[np.argsort(swap_positions)])
