"""Everything that tasks share, as one object that reaches each process once."""

import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import cloudpickle

from patchimp._core.errors import PatchimpError
from patchimp._engine.job import Job
from patchimp._engine.source import Source
from patchimp._engine.threads import one_thread
from patchimp._models.route import Tick


@dataclass(frozen=True)
class Work:
    job: Job
    source: Source
    side_by_side: bool  # tasks share the cores, so each must keep to one
    extra: Any = None  # what the tasks of one kind of run need besides

    def check_here(self) -> None:
        self.source.check_visible()
        for entry in self.job.entries:
            entry.runner.check_same_here()


class Stopped(Exception):
    """Ends a task whose run has failed or been interrupted."""


class Monitor:
    """Passes progress from the tasks in this process to the bar, and a stop back to them."""

    def __init__(self, bar: Any = None, weights: Mapping[Hashable, int] | None = None) -> None:
        self._bar, self._left = bar, dict(weights or {})
        self._changed = threading.Condition()
        self._running, self._stopped = 0, False

    def advance(self, key: Hashable, count: int | None = None) -> None:
        """Count part of a task's work as done; by default all that is left of it."""
        with self._changed:
            if left := self._left.get(key):
                step = left if count is None else min(count, left)
                self._left[key] -= step
                self._bar.update(step)

    @contextmanager
    def task(self, key: Hashable) -> Iterator[Tick]:
        def tick(count: int) -> None:
            if self._stopped:
                raise Stopped
            self.advance(key, count)

        with self._changed:
            tick(0)
            self._running += 1
        try:
            yield tick
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        """Wait for running tasks to end at their next batch, so that none outlives the call."""
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._running)


class Parcel:
    """In its own process it is never pickled. Elsewhere it is unpacked and checked on first use."""

    def __init__(self, work: Work | None, token: str | None = None) -> None:
        self.token = token or f"patchimp-{uuid.uuid4().hex}"
        self.monitor = Monitor()
        self.plugin: str | None = None  # the name under which workers already hold it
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
            return delivery.parcel.open()
        try:
            work = cloudpickle.loads(self.payload)
            work.check_here()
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


def packed(token: str, plugin: str | None, payload: bytes | None) -> Parcel:
    parcel = Parcel(None, token)
    parcel.plugin = plugin
    parcel.__dict__["payload"] = payload
    return parcel


def _arrived(token: str, plugin: str | None, payload: bytes | None) -> Parcel:
    return (packed if plugin else _last_packed)(token, plugin, payload)


# dask's process pool sends the parcel with every task; this unpacks it once.
_last_packed = lru_cache(maxsize=1)(packed)


def run_task(function: Callable[..., Any], name: str, parcel: Parcel, *arguments: Any) -> Any:
    work = parcel.open()
    with parcel.monitor.task(name) as tick, one_thread() if work.side_by_side else nullcontext():
        return function(work, tick, *arguments)
