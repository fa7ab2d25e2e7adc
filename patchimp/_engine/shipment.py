"""Everything that tasks share, as one object that reaches each process once."""

import threading
import uuid
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import cloudpickle

from patchimp._core.errors import PatchimpError
from patchimp._engine.job import Job
from patchimp._engine.keeper import Keeper
from patchimp._engine.source import Source
from patchimp._engine.threads import one_thread


@dataclass(frozen=True)
class Work:
    job: Job
    source: Source
    keeper: Keeper
    one_core_each: bool

    def limits(self) -> AbstractContextManager[None]:
        return one_thread() if self.one_core_each else nullcontext()


class Stopped(Exception):
    """Ends a task whose run has failed or been interrupted."""


class Monitor:
    """Passes progress from the tasks in this process to the bar, and a stop back to them."""

    def __init__(self, bar: Any = None, weights: Mapping[Hashable, int] | None = None) -> None:
        self._bar, self._left = bar, dict(weights or {})
        self._counting = threading.Lock()
        self.stopped = threading.Event()

    def advance(self, key: Hashable, count: int | None = None) -> None:
        """Count part of a task's work as done; by default all that is left of it."""
        with self._counting:
            if left := self._left.get(key):
                step = left if count is None else min(count, left)
                self._left[key] -= step
                self._bar.update(step)

    def tick(self, key: Hashable, count: int) -> None:
        if self.stopped.is_set():
            raise Stopped
        self.advance(key, count)


class Shipment:
    """In its own process it is never pickled. Elsewhere it is unpacked and checked on first use."""

    def __init__(self, work: Work | None, token: str = "", plugin: str | None = None) -> None:
        self.token = token or f"patchimp-{uuid.uuid4().hex}"
        self.monitor = Monitor()
        self.plugin = plugin  # the name under which workers already hold it
        self._work = work
        self._unpacking = threading.Lock()

    @cached_property
    def payload(self) -> bytes:
        try:
            return cloudpickle.dumps(self._work)
        except Exception as error:
            raise PatchimpError(
                f"A model cannot be sent to other processes ({error!r}). Remove what cannot be "
                "pickled from it, or run it on local threads."
            ) from error

    def open(self) -> Work:
        with self._unpacking:
            if self._work is None:
                self._work = self._unpacked()
            return self._work

    def _unpacked(self) -> Work:
        if self.plugin is not None:
            from distributed import get_worker

            delivery: Any = get_worker().plugins[self.plugin]
            return delivery.shipment.open()
        try:
            work = cloudpickle.loads(self.payload)
            work.source.check_visible()
            for runner in work.job.runners:
                runner.check_same_here()
        except ImportError as error:
            raise PatchimpError(
                f"A worker cannot do this run. It lacks a module that a model needs ({error}). "
                "Install the same packages on the workers as on the client."
            ) from error
        except PatchimpError as error:
            raise PatchimpError(f"A worker cannot do this run. {error}") from error
        return work

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.token, self.plugin, None if self.plugin else self.payload)

    def __dask_tokenize__(self) -> str:
        return self.token


def packed(token: str, plugin: str | None, payload: bytes | None) -> Shipment:
    shipment = Shipment(None, token, plugin)
    shipment.__dict__["payload"] = payload
    return shipment


def _arrived(token: str, plugin: str | None, payload: bytes | None) -> Shipment:
    return (packed if plugin else _last_packed)(token, plugin, payload)


# dask's process pool sends the shipment with every task; this unpacks it once.
_last_packed = lru_cache(maxsize=1)(packed)


def run_task(function: Callable[..., Any], name: str, shipment: Shipment, *arguments: Any) -> Any:
    work = shipment.open()
    with work.limits():
        return function(work, partial(shipment.monitor.tick, name), *arguments)
