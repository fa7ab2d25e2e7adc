"""Build and run the dask graph. Tasks hold only a few numbers each; the rest is in the shipment."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from patchimp._core.lazy import is_lazy
from patchimp._core.progress import progress_bar
from patchimp._core.scheduler import Scheduler
from patchimp._engine.job import Job
from patchimp._engine.keeper import Keeper
from patchimp._engine.shipment import Monitor, Shipment, Work, run_task
from patchimp._engine.shuffle import Shuffle, Tile
from patchimp._engine.source import Source

_LARGE_FOR_A_GRAPH = 4 << 20


class TaskGraph:
    def __init__(self, shipment: Shipment, scheduler: Scheduler) -> None:
        self.shipment, self.scheduler = shipment, scheduler
        self._token = uuid.uuid4().hex
        self._lists: dict[Any, str] = {}
        self.tasks: dict[Any, Any] = {shipment.token: DataNode(shipment.token, shipment)}
        self.weights: dict[Hashable, int] = {}  # each task's share of the progress bar

    def add(self, function: Callable[..., Any], *arguments: Any, weight: int = 0) -> TaskRef:
        """Add ``function(work, tick, *arguments)``."""
        key = self._key(function.__name__)
        self.tasks[key] = Task(
            key, run_task, function, key, TaskRef(self.shipment.token), *arguments
        )
        if weight:
            self.weights[key] = weight
        return TaskRef(key)

    def collect(self, results: Sequence[TaskRef | None]) -> TaskRef:
        """Many results as one list, so that edges grow with their number and not its square."""
        keys = tuple(result and result.key for result in results)
        if keys not in self._lists:
            key = self._lists[keys] = self._key("collect")
            self.tasks[key] = Task(key, _as_list, *results)
        return TaskRef(self._lists[keys])

    def tiles(self, array: Any, shuffle: Shuffle, rows: np.ndarray) -> Iterator[tuple[Tile, Any]]:
        """The tiles of an array that hold these rows, each with its values as a task's argument."""
        if not is_lazy(array):
            return (
                (tile, DataNode(None, array[shuffle.rows_of(tile)])) for tile in shuffle.tiles(rows)
            )
        grid = array.rechunk(shuffle.chunks, method="tasks").to_delayed()
        grid = grid.reshape(len(grid), -1)
        self.tasks.update(grid[0, 0].__dask_graph__())
        return ((tile, TaskRef(grid[tile].key)) for tile in shuffle.tiles(rows))

    @classmethod
    def of(
        cls, job: Job, source: Source, keeper: Keeper, spans: Sized, on: Scheduler
    ) -> "TaskGraph":
        # A lone span, or models that take turns, may use every core within a call.
        at_once = len(spans) > 1 and job.question.shares_threads
        work = Work(job, source, keeper, at_once or on.remote or on.workers() == 1)
        return cls(Shipment(work), on)

    def delivered(self) -> AbstractContextManager[None]:
        if self.scheduler.client is None:
            return nullcontext()
        from patchimp._engine import cluster

        return cluster.delivered(self.scheduler.client, self.shipment)

    def compute(self, results: list[TaskRef], label: str, unit: str, done: int = 0) -> list[Any]:
        """The values of some tasks. ``done`` is the work that earlier attempts finished."""
        values = dict.fromkeys(result.key for result in results)
        if not values:
            return []

        def finished(key: Any, fetch: Callable[[], Any]) -> None:
            monitor.advance(key)
            if key in values:
                values[key] = fetch()

        total = done + sum(self.weights.values())
        limits = nullcontext() if self.scheduler.remote else self.shipment.open().limits()
        with progress_bar(total, unit, self.scheduler.progress, label, done) as bar, limits:
            monitor = self.shipment.monitor = Monitor(bar, self.weights)
            self.scheduler.run(
                self.tasks, list(values | self.weights), finished, monitor.stopped.set
            )
        return list(values.values())

    def delayed(self, results: list[TaskRef]) -> list[Any]:
        from dask.delayed import Delayed
        from dask.highlevelgraph import HighLevelGraph

        client = self.scheduler.client
        if client is not None and len(self.shipment.payload) > _LARGE_FOR_A_GRAPH:
            from patchimp._engine import cluster

            cluster.publish(client, self.shipment)  # until a run finds that its client has gone
        layer = f"run-{self.shipment.token}"
        layers = HighLevelGraph.from_collections(layer, self.tasks)
        return [Delayed(result.key, layers, layer=layer) for result in results]

    def _key(self, name: str) -> str:
        return f"{name.strip('_')}-{self._token}-{len(self.tasks)}"


def _as_list(*results: Any) -> list[Any]:
    return list(results)
