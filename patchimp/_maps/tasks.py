"""Run the steps that come before a map's tiles as tasks: on a cluster, by its workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.scheduler import Scheduler
from patchimp._engine.graph import Progress, TaskGraph, delivered
from patchimp._engine.shipment import Shipment
from patchimp._inputs.pool import Pool, StoreArrays, Tick
from patchimp._maps.models import MappedModels

_MOST_ROWS_IN_A_TASK = 256

Value = TypeVar("Value")


@dataclass(frozen=True)
class ModelTasks:
    """Calls functions of the models wherever the models are to run."""

    models: MappedModels
    shipment: Shipment  # of the models
    scheduler: Scheduler

    def on_pools(
        self, label: str, function: Callable[..., Value], pools: Sequence[Pool], *shared: object
    ) -> list[Value]:
        """Return ``function(models, pool, *shared)`` for each pool, under a progress bar."""
        return self.run(label, [(function, pool) for pool in pools], *shared)

    def run(
        self, label: str, calls: Sequence[tuple[Callable[..., Value], Pool]], *shared: object
    ) -> list[Value]:
        """Return ``function(models, pool, *shared)`` for each (function, pool), as tasks.

        ``label`` names their progress bar. Models take turns if they cannot predict on several
        threads at once.
        """
        takes_turns = self.models.question.takes_turns
        scheduler = self.scheduler.for_models(takes_turns)
        may_run_alone = takes_turns or len(calls) == 1
        graph = TaskGraph(self.shipment, scheduler, Progress(label, "points"), may_run_alone)
        shared_task = graph.add_value(shared)
        tasks = []
        for function, pool in calls:
            tasks.append(graph.add(on_pool, function, pool, shared_task, work=len(pool.rows)))
        return graph.compute(tasks)


def on_pool(
    models: MappedModels,
    tick: Tick,
    function: Callable[..., Value],
    pool: Pool,
    shared: tuple[object, ...],
) -> Value:
    """Do one task. Its pool's tick moves no bar, but ends the task once the run has stopped."""
    return function(models, pool.metered(lambda _: tick(0)), *shared)


@contextmanager
def model_tasks(models: MappedModels, scheduler: Scheduler) -> Iterator[ModelTasks]:
    """Have any workers hold the models, for as long as there are tasks to give them."""
    shipment = Shipment(models)
    with delivered(shipment, scheduler):
        yield ModelTasks(models, shipment, scheduler)


def pool_of_cells(values: StoreArrays) -> Pool:
    """Make a pool of some cells' values, which are empty if there are no cells."""
    cell_count = len(next(iter(values.values()), ()))
    return Pool.alone(values, rows=np.arange(cell_count), labels=np.arange(cell_count))


def rows_of(pool: Pool, rows: np.ndarray | slice) -> Pool:
    """Return rows of a pool without donors, by a mask, a slice or positions that may repeat."""
    values = {array_name: array[rows] for array_name, array in pool.values.items()}
    return Pool.alone(values, pool.rows[rows], pool.labels[rows])


def in_batches(pool: Pool, batch_rows: int) -> list[Pool]:
    """Cut a pool that has no donors into one pool for each task."""
    most_rows = min(batch_rows, _MOST_ROWS_IN_A_TASK)
    return [rows_of(pool, rows) for rows in even_slices(len(pool.rows), most_rows)]
