"""Build and run a dask graph. Tasks hold only a few numbers each; the rest is in the shipment."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from patchimp._core.progress import progress_bar
from patchimp._core.scheduler import Scheduler
from patchimp._core.threads import one_thread
from patchimp._engine.monitor import ClientHint, Monitor
from patchimp._engine.shipment import Shipment

if TYPE_CHECKING:
    from dask.delayed import Delayed

_LARGEST_PAYLOAD_IN_A_GRAPH = 4 << 20


class Progress(NamedTuple):
    """What a graph's progress bar says."""

    label: str
    unit: str
    done: int = 0  # by earlier attempts


def delivered(shipment: Shipment, scheduler: Scheduler) -> AbstractContextManager[None]:
    """Have a cluster's workers hold a shipment, so that it need not travel in any graph."""
    if scheduler.client is None:
        return nullcontext()
    from patchimp._engine import cluster

    return cluster.held_by_workers(scheduler.client, shipment)


class TaskGraph:
    def __init__(
        self,
        shipment: Shipment,
        scheduler: Scheduler,
        progress: Progress | None = None,
        may_run_alone: bool = False,
    ) -> None:
        """Start an empty graph.

        Tasks are held to one core each. But if only one can run at a time, because it is the only
        one or its models take turns, pass ``may_run_alone`` to let it use all of this machine's.
        """
        self.shipment = shipment
        self.scheduler = scheduler
        self._progress = progress
        is_one_core_by_choice = scheduler.is_chosen and scheduler.workers() == 1
        self._keeps_tasks_to_one_core = (
            scheduler.remote or is_one_core_by_choice or not may_run_alone
        )
        self._token = uuid.uuid4().hex
        self._tasks: dict[Any, Any] = {shipment.token: DataNode(shipment.token, shipment)}
        self._work_by_task: dict[Hashable, int] = {}  # each task's share of the progress bar
        self._list_key_by_members: dict[tuple[Hashable, ...], str] = {}

    def add(self, function: Callable[..., object], *arguments: object, work: int = 0) -> TaskRef:
        """Add the task ``function(what the shipment holds, tick, *arguments)``.

        ``work`` is how much it counts on the progress bar.
        """
        key = self._new_key(function.__name__)
        shipment = TaskRef(self.shipment.token)
        self._tasks[key] = Task(
            key,
            Shipment.run_task,
            shipment,
            key,
            self._keeps_tasks_to_one_core,
            function,
            *arguments,
        )
        if work:
            self._work_by_task[key] = work
        return TaskRef(key)

    def add_value(self, value: object) -> TaskRef:
        """Add a value that is already known, for other tasks to take."""
        key = self._new_key("value")
        self._tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add_dask_graph(self, delayed: "Delayed") -> None:
        """Add all the tasks behind a dask object, so that others can refer to its keys."""
        self._tasks.update(delayed.__dask_graph__())

    def collect(self, tasks: Sequence[TaskRef]) -> TaskRef:
        """Gather many tasks' values in one list, which spares an edge from each to each user."""
        keys = tuple(task.key for task in tasks)
        if keys not in self._list_key_by_members:
            list_key = self._new_key("collect")
            self._tasks[list_key] = Task(list_key, _as_list, *tasks)
            self._list_key_by_members[keys] = list_key
        return TaskRef(self._list_key_by_members[keys])

    def compute(self, tasks: Sequence[TaskRef]) -> list[Any]:
        """Run the graph, and return the values of these tasks."""
        values: dict[Hashable, Any] = dict.fromkeys(task.key for task in tasks)
        if not values:
            return []
        label, unit, work_done = self._progress or Progress("", "")
        work_to_do = sum(self._work_by_task.values())
        shows_bar = self.scheduler.progress if self._progress else False
        may_gain_from_a_client = self.scheduler.is_callers_thread and not self.scheduler.is_chosen

        with progress_bar(work_done + work_to_do, unit, shows_bar, label, work_done) as bar:
            client_hint = ClientHint(work_to_do) if may_gain_from_a_client else None
            monitor = Monitor(bar, self._work_by_task, client_hint)

            def on_finish(key: Hashable, fetch: Callable[[], Any]) -> None:
                monitor.advance(key)
                if key in values:
                    values[key] = fetch()

            # This thread outlasts the tasks, so it holds the limits that the whole process shares.
            limits = (
                one_thread()
                if self._keeps_tasks_to_one_core and not self.scheduler.remote
                else nullcontext()
            )
            with limits, self.shipment.watched_by(monitor):
                watched_keys = list(values | self._work_by_task)
                self.scheduler.run(self._tasks, watched_keys, on_finish, monitor.stopped.set)
        return list(values.values())

    def delayed(self, tasks: Sequence[TaskRef]) -> list["Delayed"]:
        """Return these tasks as dask objects, to be computed whenever the user likes.

        A shipment that is large when pickled goes to a cluster's workers now, outside the graph.
        """
        from dask.delayed import Delayed
        from dask.highlevelgraph import HighLevelGraph

        client = self.scheduler.client
        if client is not None and len(self.shipment.payload()) > _LARGEST_PAYLOAD_IN_A_GRAPH:
            from patchimp._engine import cluster

            cluster.publish(client, self.shipment)  # until a run finds that its client has gone
        dask_layer = f"run-{self.shipment.token}"
        dask_graph = HighLevelGraph.from_collections(dask_layer, self._tasks)
        return [Delayed(task.key, dask_graph, layer=dask_layer) for task in tasks]

    def _new_key(self, name: str) -> str:
        """Return a dask key that begins with this name, and that no task of any graph has."""
        return f"{name.strip('_')}-{self._token}-{len(self._tasks)}"


def _as_list(*values: object) -> list[object]:
    return list(values)
