"""Run tasks on dask's current scheduler, taking each result as it comes."""

import sys
import threading
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import dask
import dask.base
import dask.local
import dask.system
import dask.threaded
from dask.callbacks import Callback

if TYPE_CHECKING:
    from distributed import Client

_SECONDS_FOR_A_TASK_TO_STOP = 3.0  # after Ctrl-C, as a model may hang

# Called with a task's key, and with a function that fetches the task's value.
OnFinish: TypeAlias = Callable[[Any, Callable[[], Any]], None]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Scheduler:
    """Where a call's tasks run, and whether they show a progress bar."""

    get: Callable[..., Any]  # dask's function that computes some keys of a graph
    client: "Client | None"
    progress: bool | None
    is_chosen: bool  # by the user, who named a scheduler or started a `Client`

    @classmethod
    def current(cls, progress: bool | None = False) -> "Scheduler":
        """Return the scheduler that the user has chosen, or else local threads.

        ``progress`` says whether to show a bar; None shows one only in terminals and notebooks.
        """
        # Asking dask imports `distributed`, which is slow, and without which there is no client.
        may_be_chosen = "distributed" in sys.modules or dask.config.get("scheduler", None)
        chosen_get = dask.base.get_scheduler() if may_be_chosen else None
        # With a cluster, dask's `get` function is a method of the `Client`.
        object_of_method = getattr(chosen_get, "__self__", None)
        client = object_of_method if hasattr(object_of_method, "submit") else None
        return cls(
            chosen_get or dask.threaded.get, client, progress, is_chosen=chosen_get is not None
        )

    @property
    def remote(self) -> bool:
        """Whether tasks run in other processes."""
        module = getattr(self.get, "__module__", None)
        return self.client is not None or module == "dask.multiprocessing"

    @property
    def is_callers_thread(self) -> bool:
        """Whether tasks run one by one on the calling thread, as dask's synchronous ones do."""
        return self.get is dask.local.get_sync

    def here(self) -> "Scheduler":
        """Return the scheduler for tasks that need this process's memory."""
        return replace(self, get=dask.threaded.get, client=None) if self.remote else self

    def for_models(self, take_turns: bool) -> "Scheduler":
        """Return the scheduler for tasks that call the models.

        Models that must take turns gain nothing from threads, and a function from R hangs on any
        thread but the caller's. So they stay on that one, unless the user has chosen otherwise.
        """
        if take_turns and not self.is_chosen:
            return replace(self, get=dask.local.get_sync)
        return self

    def workers(self) -> int:
        """Return how many tasks run at once."""
        if self.client is not None:
            return max(1, sum(self.client.nthreads().values()))
        if self.is_callers_thread:
            return 1
        return dask.config.get("num_workers", None) or dask.system.CPU_COUNT

    def run(
        self,
        tasks: Mapping[Any, Any],
        keys: Sequence[Hashable],
        on_finish: OnFinish,
        stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Compute these keys of a dask graph, calling ``on_finish`` in this thread as each ends.

        ``on_finish`` gets a task's key, and a function that fetches its value. ``stop`` is called
        at the end, to tell any local tasks that are still running to give up.
        """
        if self.client is None:
            self._run_locally(tasks, keys, on_finish, stop)
        else:
            _run_on_cluster(self.client, tasks, keys, on_finish)

    def _run_locally(
        self,
        tasks: Mapping[Any, Any],
        keys: Sequence[Hashable],
        on_finish: OnFinish,
        stop: Callable[[], None],
    ) -> None:
        """Compute keys of a dask graph with a local scheduler, and wait for its threads to end.

        ``on_finish`` gets each task's key, and a function that fetches its value. ``stop`` tells
        the tasks that are still running to give up. After Ctrl-C the wait is short.
        """

        def after_task(key: Hashable, value: object, *_: object) -> None:
            on_finish(key, lambda: value)

        # dask's callbacks are (start, start_state, pretask, posttask, finish).
        callbacks = [(None, None, None, after_task, None), *Callback.active]
        options: dict[str, object] = {"callbacks": callbacks}
        # Threads of our own can be waited for, and take their settings with them when they end.
        thread_pool = ThreadPoolExecutor(self.workers())
        if self.get is dask.threaded.get and dask.config.get("pool", None) is None:
            options["pool"] = thread_pool
        is_interrupted = False
        try:
            self.get(tasks, list(keys), **options)
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            stop()
            if is_interrupted:
                waiter = threading.Thread(target=thread_pool.shutdown, daemon=True)
                waiter.start()
                waiter.join(_SECONDS_FOR_A_TASK_TO_STOP)
            else:
                thread_pool.shutdown()


def _run_on_cluster(
    client: "Client", tasks: Mapping[Any, Any], keys: Sequence[Hashable], on_finish: OnFinish
) -> None:
    """Compute keys of a dask graph on a cluster, and free each value once it is handed over.

    ``on_finish`` gets each task's key, and a function that fetches its value.
    """
    from distributed import as_completed

    futures = client.get(tasks, list(keys), sync=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()  # which raises the task's error
            on_finish(future.key, future.result)
            future.release()
    finally:
        # Not `cancel`, which breaks the connection on a task with unwatched dependents.
        for future in futures:
            future.release()


def run_tasks(
    tasks: Sequence[Callable[[], Any]], receive: Callable[[int, Any], None], name: str
) -> None:
    """Run independent tasks, and call ``receive(position, value)`` for each. No value is kept.

    ``name`` begins the tasks' keys, as dask's dashboard shows them.
    """
    if not tasks:
        return
    token = uuid.uuid4().hex  # Files can change between calls, so no value may be reused.
    graph = {
        (f"{name}-{token}", position): (_value_in_list, task) for position, task in enumerate(tasks)
    }

    def on_finish(key: tuple[str, int], fetch: Callable[[], list[Any]]) -> None:
        _, position = key
        receive(position, fetch().pop())

    Scheduler.current().run(graph, list(graph), on_finish)


def _value_in_list(task: Callable[[], Value]) -> list[Value]:
    """Return a task's value in a list that can be emptied, as the scheduler holds on to it."""
    return [task()]
