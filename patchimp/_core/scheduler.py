"""Run tasks on dask's current scheduler, taking each result as it comes."""

import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.base
import dask.local
import dask.system
import dask.threaded
from dask.callbacks import Callback

_SECONDS_FOR_A_TASK_TO_STOP = 3.0  # after Ctrl-C, as a model may hang


@dataclass(frozen=True)
class Scheduler:
    get: Callable[..., Any]
    client: Any
    progress: bool | None

    @classmethod
    def current(cls, progress: bool | None = False) -> "Scheduler":
        get = dask.base.get_scheduler() or dask.threaded.get
        owner = getattr(get, "__self__", None)
        return cls(get, owner if hasattr(owner, "submit") else None, progress)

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
        return dask.config.get("num_workers", None) or dask.system.CPU_COUNT

    def run(
        self,
        tasks: Mapping[Any, Any],
        keys: Sequence[Any],
        finished: Callable[[Any, Callable[[], Any]], None],
        stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Call ``finished(key, fetch)`` in this thread as tasks end, and ``stop`` if one fails."""
        if self.client is not None:
            return self._run_on_cluster(tasks, keys, finished)
        on_finish = (None, None, None, lambda key, value, *_: finished(key, lambda: value), None)
        options: dict[str, Any] = {"callbacks": [on_finish, *Callback.active]}
        # Threads of our own can be waited for, and take their settings with them when they end.
        pool, is_interrupted = ThreadPoolExecutor(self.workers()), False
        if self.get is dask.threaded.get and dask.config.get("pool", None) is None:
            options["pool"] = pool
        try:
            self.get(tasks, list(keys), **options)
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            stop()
            if is_interrupted:
                (waiting := threading.Thread(target=pool.shutdown, daemon=True)).start()
                waiting.join(_SECONDS_FOR_A_TASK_TO_STOP)
            else:
                pool.shutdown()
        return None

    def _run_on_cluster(self, tasks: Mapping[Any, Any], keys: Sequence[Any], finished: Any) -> None:
        from distributed import as_completed

        futures = self.client.get(tasks, list(keys), sync=False)
        try:
            for future in as_completed(futures, loop=self.client.loop):
                if future.status != "finished":
                    future.result()
                finished(future.key, future.result)
                future.release()
        finally:
            # Not `cancel`, which breaks the connection on a task with unwatched dependents.
            for future in futures:
                future.release()


def run_tasks(
    tasks: Sequence[Callable[[], Any]], receive: Callable[[int, Any], None], name: str
) -> None:
    """Call ``receive(position, result)`` for each of some independent tasks. No result is kept."""
    token = uuid.uuid4().hex  # Files can change between calls, so no result may be reused.
    graph = {(f"{name}-{token}", at): (_boxed, task) for at, task in enumerate(tasks)}
    if graph:
        Scheduler.current().run(
            graph, list(graph), lambda key, fetch: receive(key[1], fetch().pop())
        )


def _boxed(task: Callable[[], Any]) -> list[Any]:
    """The result in a list that can be emptied, as the scheduler holds on to what it is given."""
    return [task()]
