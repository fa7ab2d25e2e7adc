"""Run a graph on dask's current scheduler, with a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import TaskRef

from patchimp._core.progress import progress_bar
from patchimp._core.resources import current_scheduler, local_workers
from patchimp._engine.graph import Graph
from patchimp._engine.parcel import Monitor, Parcel


@dataclass(frozen=True)
class Scheduler:
    get: Callable[..., Any]
    client: Any
    progress: bool | None

    @classmethod
    def current(cls, progress: bool | None) -> "Scheduler":
        return cls(*current_scheduler(), progress)

    @property
    def remote(self) -> bool:
        """Whether tasks run in other processes."""
        module = getattr(self.get, "__module__", None)
        return self.client is not None or module == "dask.multiprocessing"

    def here(self) -> "Scheduler":
        """The scheduler for tasks that need this process's memory."""
        return replace(self, get=dask.threaded.get, client=None) if self.remote else self

    def workers(self) -> int:
        """How many tasks run at once."""
        if self.client is not None:
            return max(1, sum(self.client.nthreads().values()))
        if self.get is dask.local.get_sync:
            return 1
        return local_workers()

    @contextmanager
    def delivered(self, parcel: Parcel) -> Iterator[None]:
        """Have a cluster's workers hold the parcel, having checked that they can do its work."""
        if self.client is None:
            yield
            return
        from patchimp._engine import cluster

        try:
            cluster.publish(self.client, parcel)
            cluster.check_workers(self.client, parcel)
            yield
        finally:
            cluster.withdraw(self.client, parcel)

    def compute(
        self, graph: Graph, results: list[TaskRef], label: str, unit: str, done: int = 0
    ) -> list[Any]:
        """The values of some tasks. ``done`` is the work that earlier attempts finished."""
        keys = [result.key for result in results]
        if not keys:
            return []
        total = done + sum(graph.weights.values())
        with progress_bar(total, unit, self.progress, label, done) as bar:
            monitor = graph.parcel.monitor = Monitor(bar, graph.weights)
            try:
                if self.client is not None:
                    from patchimp._engine import cluster

                    return cluster.compute(self.client, graph, keys, monitor)
                on_finish = (None, None, None, lambda key, *_: monitor.advance(key), None)
                return list(self.get(graph.tasks, keys, callbacks=[on_finish, *Callback.active]))
            finally:
                monitor.stop()
