"""Take a block through a network's plan, a cache-sized batch at a time."""

import logging
import math
import sys
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from patchimp._core.arrays import even_step
from patchimp._models.adapters.base import Adapter, Workload
from patchimp._models.route import Block, Predictions, Route, Tick, pool_of
from patchimp._models.shortcuts.first_layer.changes import Batch, Change
from patchimp._models.shortcuts.first_layer.graph import Array, Unsupported
from patchimp._models.shortcuts.first_layer.network import Network
from patchimp._models.shortcuts.first_layer.plan import Group, Plan

_PLANNING = threading.Lock()
_log = logging.getLogger("patchimp")


def first_layer_route(reader: type[Network], adapter: Adapter, workload: Workload) -> Route | None:
    try:
        return FirstLayerRoute(reader, adapter, workload)
    except Unsupported as reason:
        _log.info("The network's first layer is not reused: %s.", reason)
        return None


class FirstLayerRoute:
    def __init__(self, reader: type[Network], adapter: Adapter, workload: Workload) -> None:
        self._reader, self._adapter, self._workload = reader, adapter, workload
        self._plan: Plan | None = None
        self._check_worth(pieces=2)
        plan = self._planned()
        self._check_worth(pieces=len(plan.groups) + 1)
        self.name = "first_layer" if plan.layers else "device"

    def _check_worth(self, pieces: int) -> None:
        if pieces * self._reader.seconds_per_piece > self._workload.direct_seconds:
            raise Unsupported("the job is too small to earn back the set-up")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": None}

    def _planned(self) -> Plan:
        with _PLANNING:
            if self._plan is None:
                sample = self._workload.sample
                network = self._reader(self._adapter, sample)
                with network.running():
                    self._plan = Plan(network, sample, self._workload.swaps)
            return self._plan

    def predict(self, block: Block, tick: Tick) -> Predictions:
        plan = self._planned()
        rows, draws = self._batch_shape(plan, block)
        with plan.network.running():
            arguments = plan.network.load(block.arguments)
            parts = [
                self._predict_rows(plan, arguments, block, part, draws, tick)
                for part in np.array_split(np.arange(block.size), math.ceil(block.size / rows))
            ]
        baselines, swapped = zip(*parts, strict=True)
        return Predictions(np.concatenate(baselines), np.concatenate(swapped, axis=2))

    def _most_rows(self, plan: Plan) -> int:
        return min(plan.batch_rows(), self._workload.batch_size or sys.maxsize)

    def _batch_shape(self, plan: Plan, block: Block) -> tuple[int, int]:
        """The rows and the draws in one call."""
        most, fitting = self._workload.batch_size or sys.maxsize, plan.batch_rows()
        rows = even_step(block.size, self._most_rows(plan))
        options = [
            n for n in range(1, block.draws + 1) if block.draws % n == 0 and n * rows <= most
        ]
        return rows, min(options, key=lambda draws: abs(math.log(draws * rows / fitting)))

    def _predict_rows(
        self,
        plan: Plan,
        arguments: list[Array],
        block: Block,
        rows: np.ndarray,
        draws: int,
        tick: Tick,
    ) -> Predictions:
        network = plan.network
        pool, donors = pool_of(rows, block.donors[:, rows])
        values = plan.once([network.take(each, network.asarray(pool), 0) for each in arguments])
        calls = donors.reshape(-1, draws * len(rows))
        batch = Batch(values, len(rows), list(network.asarray(calls)))

        results = [self._predict_group(plan, group, batch, tick) for group in plan.groups]
        predictions = _gathered(plan.groups, results)
        # A whole row is declined, so that its baseline and its swaps come by one route.
        ordinary = plan.ordinary(values)
        declined = ~(ordinary[: len(rows)] & ordinary[donors].all(axis=0))
        predictions.baseline[declined] = predictions.swapped[:, :, declined] = np.nan
        return predictions

    def _predict_group(self, plan: Plan, group: Group, batch: Batch, tick: Tick) -> Predictions:
        """The predictions with each row as its own donor, and under each of a group's swaps."""
        network, size = plan.network, len(batch.donors[0])
        join, draws = network.xp.concatenate, size // batch.rows
        count = len(group.changes) * len(batch.donors)
        slots = even_step(count, self._most_rows(plan) // size)  # small batches share a call
        unchanged = {
            name: join([batch.values[name][: batch.rows]] * draws * slots)
            for name in set(group.rest.inputs) - {each.name for each in group.example}
        }

        def predict(cases: list[dict[str, Array]]) -> list[Array]:
            filled = cases + cases[-1:] * (slots - len(cases))
            changed = {
                name: join([each[name] for each in filled]) if slots > 1 else value
                for name, value in cases[0].items()
            }
            values = group.rest(unchanged | changed)
            # A copy, as a view would keep a whole feature map alive.
            return [join([values[name]]) for name in network.graph.outputs]

        themselves = batch._replace(donors=[network.asarray(np.arange(size) % batch.rows)])
        calls = [predict(list(_cases(group.example, themselves)))]
        cases = (case for changes in group.changes.values() for case in _cases(changes, batch))
        while stacked := list(islice(cases, slots)):
            calls.append(predict(stacked))
            tick(size * len(stacked))
        # Only now is a GPU waited for.
        outputs = [network.to_numpy(join(each)) for each in zip(*calls, strict=True)]
        found = self._workload.read(network.assemble(outputs), len(calls) * slots * size)
        own, swapped = np.split(found.reshape(len(calls), slots * draws, batch.rows, -1), [1])
        # Rounding varies with the place in a batch; no change must stay no change.
        swapped = np.where(swapped == own, own[0, 0], swapped).reshape(-1, *own.shape[2:])
        by_swap = swapped[: count * draws].reshape(len(group.changes), -1, *own.shape[2:])
        return Predictions(own[0, 0].copy(), by_swap)


def _cases(changes: list[Change], batch: Batch) -> Iterator[dict[str, Array]]:
    """The values that a swap changes, for each group of draws."""
    names = [change.name for change in changes]
    for values in zip(*(change.apply(batch) for change in changes), strict=True):
        yield dict(zip(names, values, strict=True))


def _gathered(groups: list[Group], results: list[Predictions]) -> Predictions:
    """All swaps in order. Each group's piece rounds in its own way, but they share a baseline."""
    baseline = results[0].baseline
    swapped = [np.where(each == own, baseline, each) for own, each in results]
    order = np.argsort([swap for group in groups for swap in group.changes])
    return Predictions(baseline, np.concatenate(swapped)[order])
