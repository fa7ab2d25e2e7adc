"""Take a block through a network's plan, a cache-sized batch at a time."""

import logging
import math
import sys
import threading
from collections.abc import Iterator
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

    def _batch_shape(self, plan: Plan, block: Block) -> tuple[int, int]:
        """The rows and the draws in one call."""
        most = self._workload.batch_size or sys.maxsize
        fitting = plan.batch_rows()
        rows = even_step(block.size, min(fitting, most))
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

        results = (self._predict_group(network, group, batch, tick) for group in plan.groups)
        predictions = _gathered(results, len(self._workload.swaps), block.draws)
        # A whole row is declined, so that its baseline and its swaps come by one route.
        ordinary = plan.ordinary(values)
        declined = ~(ordinary[: len(rows)] & ordinary[donors].all(axis=0))
        predictions.baseline[declined] = predictions.swapped[:, :, declined] = np.nan
        return predictions

    def _predict_group(
        self, network: Network, group: Group, batch: Batch, tick: Tick
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The predictions with each row as its own donor, and under each of a group's swaps."""
        size = len(batch.donors[0])
        draws = size // batch.rows
        unchanged = {
            name: network.xp.concatenate([batch.values[name][: batch.rows]] * draws)
            for name in set(group.rest.inputs) - {each.name for each in group.example}
        }

        def predict(changes: list[Change], batch: Batch, tick: Tick) -> np.ndarray:
            streams = {change.name: change.apply(batch) for change in changes}
            results = []
            for _ in batch.donors:
                changed = {name: next(stream) for name, stream in streams.items()}
                values = group.rest(unchanged | changed)
                outputs = [network.to_numpy(values[name]) for name in network.graph.outputs]
                results.append(self._workload.read(network.assemble(outputs), size))
                tick(size)
            return np.stack(results).reshape(len(results), draws, batch.rows, -1)

        themselves = batch._replace(donors=[network.asarray(np.arange(size) % batch.rows)])
        own = predict(group.example, themselves, lambda _: None)[0]
        return own, {swap: predict(each, batch, tick) for swap, each in group.changes.items()}


def _gathered(
    groups: Iterator[tuple[np.ndarray, dict[int, np.ndarray]]], swaps: int, draws: int
) -> Predictions:
    """Rounding varies with the piece and the place in a batch; no change must stay no change."""
    baseline, swapped = None, {}
    for own, predictions in groups:
        baseline = own[0].copy() if baseline is None else baseline
        for swap, each in predictions.items():
            swapped[swap] = np.where(each == own, baseline, each).reshape(draws, *baseline.shape)
    assert baseline is not None
    return Predictions(baseline, np.stack([swapped[swap] for swap in range(swaps)]))
