"""What a dask.distributed cluster needs that local threads do not.

The shipment travels as a worker plugin. The scheduler keeps it, so that a worker that joins or
restarts gets it too, which scattered data would not; and it stays out of the graph.
"""

import asyncio
import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import distributed
from distributed import Client, Worker, WorkerPlugin

from patchimp._core.errors import PatchimpError, listing
from patchimp._engine.shipment import Shipment

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of mallopt's options, from malloc.h
_SMALLEST_MAPPED, _LARGEST_KEPT = 128 << 10, 32 << 20  # where glibc starts, and may go by itself


class _Delivery(WorkerPlugin):
    def __init__(self, token: str, payload: bytes) -> None:
        """Hold a shipment's unique name and its pickled work, to send to every worker."""
        self.token = token
        self.payload = payload

    def setup(self, worker: Worker) -> None:
        """On a worker, make the shipment, which is unpacked on first use."""
        self.shipment = Shipment(work=None, token=self.token, payload=self.payload)
        _keep_freed_memory(keep=True)

    def teardown(self, worker: Worker) -> None:
        _keep_freed_memory(keep=False)


def _keep_freed_memory(keep: bool) -> None:
    """Let a worker reuse one batch's memory for the next, or go back to dask's setting.

    dask starts its workers with ``MALLOC_TRIM_THRESHOLD_``, which makes glibc map and zero fresh
    pages for every array over 128 KB. That cost a network 40% of its throughput.
    """
    dask_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not dask_threshold.isdigit() or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT if keep else _SMALLEST_MAPPED)
    mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT if keep else int(dask_threshold))


def publish(client: Client, shipment: Shipment) -> str:
    """Hand a shipment to every worker, present and future, and return its plugin's name.

    The shipments of clients that have gone are removed first.
    """
    plugin = f"{shipment.token}@{client.id}"
    delivery = _Delivery(shipment.token, shipment.payload())
    try:
        for abandoned in client.run_on_scheduler(_abandoned_plugins):
            client.unregister_worker_plugin(abandoned)
        client.register_plugin(delivery, name=plugin)
    except ImportError as error:
        raise PatchimpError(
            f"The cluster lacks a module ({error}). Install the same packages, patchimp among "
            "them, for the scheduler and the workers as for the client."
        ) from error
    shipment.travel_as(plugin)
    return plugin


def _abandoned_plugins(dask_scheduler: distributed.Scheduler) -> list[str]:
    """On the scheduler, name the plugins that hold shipments of clients that have gone."""
    abandoned = []
    for plugin in dask_scheduler.worker_plugins:
        token, _, client_id = plugin.partition("@")
        if token.startswith("patchimp-") and client_id not in dask_scheduler.clients:
            abandoned.append(plugin)
    return abandoned


@contextmanager
def held_by_workers(client: Client, shipment: Shipment) -> Iterator[None]:
    """Have the workers hold a shipment, having checked that they can do its work."""
    plugin = publish(client, shipment)
    try:
        _check_workers(client, plugin)
        yield
    finally:
        if client.status == "running":
            with suppress(OSError, ValueError, KeyError):  # the next run clears what is left
                client.unregister_worker_plugin(plugin)


def _check_workers(client: Client, plugin: str) -> None:
    """Have each worker unpack a shipment. Those that join later do so in their first task."""
    replies = client.run(_unpack, plugin, on_error="return")
    # A worker that dies meanwhile is no fault of the run.
    faults = {
        worker: reply
        for worker, reply in replies.items()
        if isinstance(reply, Exception) and not isinstance(reply, OSError)
    }
    if faults:
        first_fault = next(iter(faults.values()))
        raise PatchimpError(f"{first_fault} Affected: {listing(faults, 3)}.") from first_fault


async def _unpack(plugin: str, dask_worker: Worker) -> None:
    """On a worker, open a plugin's shipment off the event loop, as its imports take seconds."""
    delivery = dask_worker.plugins[plugin]
    assert isinstance(delivery, _Delivery)
    await asyncio.to_thread(delivery.shipment.open)
