"""What a dask.distributed cluster needs that local threads do not.

The parcel travels as a worker plugin. The scheduler keeps it, so that a worker that joins or
restarts gets it too, which scattered data would not; and it stays out of the graph.
"""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from distributed import WorkerPlugin, as_completed

from patchimp._core.errors import PatchimpError, listing
from patchimp._engine.allocator import keep_freed_memory
from patchimp._engine.graph import Graph
from patchimp._engine.parcel import Monitor, Parcel, packed


class _Delivery(WorkerPlugin):
    def __init__(self, token: str, payload: bytes) -> None:
        self.token, self.payload = token, payload

    def setup(self, worker: Any) -> None:
        self.parcel = packed(self.token, None, self.payload)
        keep_freed_memory(True)

    def teardown(self, worker: Any) -> None:
        keep_freed_memory(False)


def publish(client: Any, parcel: Parcel) -> None:
    delivery = _Delivery(parcel.token, parcel.payload)
    try:
        for name in client.run_on_scheduler(_abandoned):
            client.unregister_worker_plugin(name)
        parcel.plugin = f"{parcel.token}@{client.id}"
        client.register_plugin(delivery, name=parcel.plugin)
    except ImportError as error:
        raise PatchimpError(
            f"The cluster lacks a module ({error}). Install the same packages, patchimp among "
            "them, for the scheduler and the workers as for the client."
        ) from error


def _abandoned(dask_scheduler: Any) -> list[str]:
    """The parcels of clients that have gone."""
    return [
        name
        for name in dask_scheduler.worker_plugins
        if name.startswith("patchimp-") and name.partition("@")[2] not in dask_scheduler.clients
    ]


def withdraw(client: Any, parcel: Parcel) -> None:
    if parcel.plugin is not None and client.status == "running":
        with suppress(OSError, ValueError, KeyError):  # the next run clears what is left
            client.unregister_worker_plugin(parcel.plugin)


def check_workers(client: Any, parcel: Parcel) -> None:
    """Fail at the start if a worker cannot do the work. Later ones check on their first task."""
    answers = client.run(_unpack, parcel, on_error="return")
    # A worker that dies meanwhile is no fault of the run.
    faults = {
        worker: answer
        for worker, answer in answers.items()
        if isinstance(answer, Exception) and not isinstance(answer, OSError)
    }
    if faults:
        fault = next(iter(faults.values()))
        raise PatchimpError(f"{fault} Affected: {listing(faults, 3)}.") from fault


async def _unpack(parcel: Parcel, dask_worker: Any) -> None:
    # Off the event loop, as importing a framework takes seconds.
    await asyncio.to_thread(dask_worker.plugins[parcel.plugin].parcel.open)


def compute(client: Any, graph: Graph, keys: Sequence[Hashable], monitor: Monitor) -> list[Any]:
    watched = list(dict.fromkeys([*keys, *graph.weights]))
    futures = client.get(graph.tasks, watched, sync=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status == "error":
                future.result()
            monitor.advance(future.key)
        return client.gather(futures[: len(keys)])
    finally:
        # Not `cancel`, which breaks the client's connection on a task with unwatched dependents.
        for future in futures:
            future.release()
