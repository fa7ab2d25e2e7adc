"""Take a feed through a network's pieces, a cache-sized batch at a time."""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchimp._core.arrays import even_step
from patchimp._inputs.pool import Feed, Swap, Tick, pool_of
from patchimp._models.adapters.base import Adapter
from patchimp._routes.first_layer.changes import Batch, Change
from patchimp._routes.first_layer.graph import Array
from patchimp._routes.first_layer.network import Network
from patchimp._routes.first_layer.pieces import CutNetwork, Group, Schedule
from patchimp._routes.first_layer.walks import Walker
from patchimp._routes.route import Predictions, Unsupported, Workload

_READING = threading.Lock()  # never asked for during a turn on a GPU, which could deadlock


class _CallSize(NamedTuple):
    rows: int
    draws: int
    most: int  # predictions, where several swaps share a call


class FirstLayerRoute:
    def __init__(self, reader: type[Network], adapter: Adapter, workload: Workload) -> None:
        self._reader, self._adapter, self._workload = reader, adapter, workload
        self._cut: CutNetwork | None = None
        self._walker: Walker | None = None
        self.name = "first_layer" if self._network().layers else "device"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cut": None, "_walker": None}

    def _network(self) -> CutNetwork:
        with _READING:
            if self._cut is None:
                network = self._reader(self._adapter, self._workload.sample)
                self._check_worth(network, pieces=2)
                with network.running():
                    self._cut = CutNetwork(network, self._workload)
                self._check_worth(network, pieces=len(self._cut.by_unit.groups) + 1)
            return self._cut

    def _check_worth(self, network: Network, pieces: int) -> None:
        seconds = self._workload.predictions * network.graph.seconds_for_a_row()
        if pieces * network.seconds_per_piece > seconds:
            raise Unsupported("the job is too small to earn back the set-up")

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        cut = self._network()
        with cut.network.running():
            schedule = cut.schedule(swaps)
            reused = (name for group in schedule.groups for name in group.rest.inputs)
            size = self._call_size(cut.batch_rows(reused), feed)
            arguments = cut.network.load(feed.arguments)
            return Predictions.joined(
                self._predict_rows(cut, schedule, arguments, feed, part, size, tick)
                for part in np.array_split(np.arange(feed.size), math.ceil(feed.size / size.rows))
            )

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """(draw, way, step, row, output), for a (draw, unit) order in which units are swapped.

        Way 0 starts at the row and takes the donor's units; way 1 starts at the donor.
        """
        cut = self._network()
        with _READING, cut.network.running():
            self._walker = self._walker or Walker(cut, self._workload)
        with cut.network.running():
            return self._walker.walk(feed, orders, tick)

    def _call_size(self, fitting: int, feed: Feed) -> _CallSize:
        most = min(fitting, self._workload.batch_size or sys.maxsize)
        rows = even_step(feed.size, most)
        # Never more than fits, as the allocator gives larger batches fresh pages in every call.
        draws = max(n for n in range(1, min(most // rows, feed.draws) + 1) if feed.draws % n == 0)
        return _CallSize(rows, draws, most)

    def _predict_rows(
        self,
        cut: CutNetwork,
        schedule: Schedule,
        arguments: list[Array],
        feed: Feed,
        rows: np.ndarray,
        size: _CallSize,
        tick: Tick,
    ) -> Predictions:
        network = cut.network
        pool, donors = pool_of(rows, feed.donors[:, rows])
        taken = (network.take(each, network.asarray(pool), 0) for each in arguments)
        values = schedule.once(dict(zip(network.graph.inputs, taken, strict=True)))
        batch = Batch(values, len(rows), size.draws * len(rows), [network.asarray(donors.ravel())])
        results = [self._predict_group(cut, own, batch, size.most, tick) for own in schedule.groups]
        predictions = _gathered(schedule.groups, results)
        # A whole row is declined, so that its baseline and its swaps come by one route.
        ordinary = cut.ordinary(values)
        declined = ~(ordinary[: len(rows)] & ordinary[donors].all(axis=0))
        predictions.baseline[declined] = predictions.swapped[:, :, declined] = np.nan
        return predictions

    def _predict_group(
        self, cut: CutNetwork, group: Group, batch: Batch, most: int, tick: Tick
    ) -> Predictions:
        """The predictions with each row as its own donor, and under each of a group's swaps."""
        swaps = list(group.changes.values())
        network, draws = cut.network, batch.size // batch.rows
        slots = even_step(len(swaps), most // batch.size)  # small batches share a call
        changed, join = [change.name for change in swaps[0]], network.xp.concatenate
        own = {
            name: join([batch.values[name][: batch.rows]] * draws * slots)
            for name in group.rest.inputs
        }
        # Laid out as the changed values will be, as the layout bears on rounding.
        own |= {name: own[name].reshape(-1).reshape(own[name].shape) for name in changed}

        calls = [network.detached(group.rest(own))]
        rounds = len(batch.donors[0]) // batch.size
        filled = swaps + swaps[-1:] * (-len(swaps) % slots)
        for call, values in enumerate(_cases(cut, filled, batch, slots, own)):
            calls.append(network.detached(group.rest(own | values)))
            tick(batch.size * min(slots, len(swaps) - call // rounds * slots))
        # Only now is a GPU waited for.
        outputs = [network.to_numpy(join(each)) for each in zip(*calls, strict=True)]
        found = self._workload.read(network.assemble(outputs), len(calls) * slots * batch.size)
        found = found.reshape(len(calls), slots, draws, batch.rows, -1)
        baseline, swapped = found[0, 0, 0].copy(), found[1:]
        # Rounding varies with the place in a batch; no change must stay no change.
        swapped = np.where(swapped == found[0], baseline, swapped)
        by_stack = swapped.reshape(-1, rounds, *found.shape[1:])
        by_swap = by_stack.swapaxes(1, 2).reshape(len(filled), -1, *baseline.shape)
        return Predictions(baseline, by_swap[: len(swaps)])


def _cases(
    cut: CutNetwork, swaps: list[list[Change]], batch: Batch, slots: int, own: dict[str, Array]
) -> Iterator[dict[str, Array]]:
    """The values that change, for each stack of swaps and each round of draws.

    What the first layers see of the swaps is worked out for as many calls at once as fits.
    """
    (donors,) = batch.donors
    row_bytes = max(sum(map(Change.row_bytes, changes)) for changes in swaps)
    calls = max(3 * cut.network.batch_bytes() // max(row_bytes * slots * batch.size, 1), 1)
    step = even_step(len(donors) // batch.size, calls) * batch.size
    batch = batch._replace(donors=[donors[at : at + step] for at in range(0, len(donors), step)])
    together = slots * max(calls * batch.size // len(donors), 1)
    for at in range(0, len(swaps), together):
        makers = [cut.stacked(each, slots) for each in zip(*swaps[at : at + together], strict=True)]
        names = [maker.name for maker in makers]
        for values in zip(*(each.apply(batch, own[each.name]) for each in makers), strict=True):
            yield dict(zip(names, values, strict=True))


def _gathered(groups: list[Group], results: list[Predictions]) -> Predictions:
    """All swaps in order. Each group's piece rounds in its own way, but they share a baseline."""
    baseline = results[0].baseline
    swapped = [np.where(each == own, baseline, each) for own, each in results]
    order = np.argsort([swap for group in groups for swap in group.changes])
    return Predictions(baseline, np.concatenate(swapped)[order])
