"""Run independent tasks on dask's current scheduler, taking each result as it comes."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.location import Location
from patchimp._core.resources import current_scheduler, local_workers

Task = Callable[[], Any]
Receive = Callable[[int, Any], None]


def run_tasks(tasks: Sequence[Task], receive: Receive, name: str) -> None:
    """Call ``receive(position, result)`` in this thread for each task. No result is kept."""
    get, client = current_scheduler()
    token = uuid.uuid4().hex  # Files can change between calls, so no result may be reused.
    keys = [(f"{name}-{token}", position) for position in range(len(tasks))]
    if client is not None:
        _run_on_cluster(client, dict(zip(keys, tasks, strict=True)), receive)
    elif tasks:
        _run_locally(get, dict(zip(keys, tasks, strict=True)), receive)


def check_workers_see(location: Location) -> None:
    """Refuse a cluster whose workers would each write to a disk of their own."""
    _, client = current_scheduler()
    seen = {} if client is None else client.run(location.exists)
    if blind := [worker for worker, exists in seen.items() if not exists]:
        raise PatchimpError(
            f"The workers {listing(blind)} cannot see {location}. Write to a shared file system "
            "or to object storage."
        )


def _run_on_cluster(client: Any, tasks: dict[Any, Task], receive: Receive) -> None:
    from distributed import as_completed

    futures = [client.submit(_boxed, task, key=key) for key, task in tasks.items()]
    try:
        for future in as_completed(futures, loop=client.loop):
            receive(future.key[1], future.result().pop())
            future.release()
    except BaseException:
        client.cancel(futures)
        raise


def _run_locally(get: Any, tasks: dict[Any, Task], receive: Receive) -> None:
    import dask.threaded

    def finished(key: Any, box: list[Any], *_: Any) -> None:
        receive(key[1], box.pop())

    graph = {key: (_boxed, task) for key, task in tasks.items()}
    options: dict[str, Any] = {"callbacks": [(None, None, None, finished, None)]}
    # Leaving our own pool waits for its threads, so none is still writing after a failure.
    with ThreadPoolExecutor(local_workers()) as pool:
        if get is dask.threaded.get and dask.config.get("pool", None) is None:
            options["pool"] = pool
        get(graph, list(graph), **options)


def _boxed(task: Task) -> list[Any]:
    """The result in a list that can be emptied, as the scheduler holds on to what it is given."""
    return [task()]
