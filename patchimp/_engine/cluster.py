"""What a dask.distributed cluster needs that local threads do not.

The shipment travels as a worker plugin. The scheduler keeps it, so that a worker that joins or
restarts gets it too, which scattered data would not; and it stays out of the graph.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import WorkerPlugin

from patchimp._core.errors import PatchimpError, listing
from patchimp._engine.allocator import keep_freed_memory
from patchimp._engine.shipment import Shipment, packed


class _Delivery(WorkerPlugin):
    def __init__(self, token: str, payload: bytes) -> None:
        self.token, self.payload = token, payload

    def setup(self, worker: Any) -> None:
        self.shipment = packed(self.token, None, self.payload)
        keep_freed_memory(True)

    def teardown(self, worker: Any) -> None:
        keep_freed_memory(False)


def publish(client: Any, shipment: Shipment) -> None:
    delivery = _Delivery(shipment.token, shipment.payload)
    try:
        for name in client.run_on_scheduler(_abandoned):
            client.unregister_worker_plugin(name)
        shipment.plugin = f"{shipment.token}@{client.id}"
        client.register_plugin(delivery, name=shipment.plugin)
    except ImportError as error:
        raise PatchimpError(
            f"The cluster lacks a module ({error}). Install the same packages, patchimp among "
            "them, for the scheduler and the workers as for the client."
        ) from error


def _abandoned(dask_scheduler: Any) -> list[str]:
    """The shipments of clients that have gone."""
    return [
        name
        for name in dask_scheduler.worker_plugins
        if name.startswith("patchimp-") and name.partition("@")[2] not in dask_scheduler.clients
    ]


@contextmanager
def delivered(client: Any, shipment: Shipment) -> Iterator[None]:
    """Have the workers hold the shipment, having checked that they can do its work."""
    try:
        publish(client, shipment)
        _check_workers(client, shipment)
        yield
    finally:
        if shipment.plugin is not None and client.status == "running":
            with suppress(OSError, ValueError, KeyError):  # the next run clears what is left
                client.unregister_worker_plugin(shipment.plugin)


def _check_workers(client: Any, shipment: Shipment) -> None:
    """Workers that join later are checked on their first task."""
    answers = client.run(_unpack, shipment, on_error="return")
    # A worker that dies meanwhile is no fault of the run.
    faults = {
        worker: answer
        for worker, answer in answers.items()
        if isinstance(answer, Exception) and not isinstance(answer, OSError)
    }
    if faults:
        fault = next(iter(faults.values()))
        raise PatchimpError(f"{fault} Affected: {listing(faults, 3)}.") from fault


async def _unpack(shipment: Shipment, dask_worker: Any) -> None:
    # Off the event loop, as importing a framework takes seconds.
    await asyncio.to_thread(dask_worker.plugins[shipment.plugin].shipment.open)
