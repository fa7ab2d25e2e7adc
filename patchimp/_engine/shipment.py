"""Everything that tasks share, as one object that reaches each process once."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Protocol, TypeVar

import cloudpickle

from patchimp._core.errors import PatchimpError
from patchimp._core.threads import one_thread
from patchimp._engine.monitor import Monitor

Value = TypeVar("Value")


class Work(Protocol):
    """What a job's tasks share, such as its models and donors."""

    def check_here(self) -> None:
        """Refuse a process other than the caller's that cannot do this work rightly."""
        ...


class Shipment:
    """Holds a `Work`. In the caller's process it is never pickled.

    Elsewhere it arrives as a payload of bytes, or as the name of the plugin under which a worker
    already holds those bytes. It is unpacked and checked on first use.
    """

    def __init__(
        self,
        work: Work | None,
        token: str = "",
        payload: bytes | None = None,
        plugin: str | None = None,
    ) -> None:
        """Hold what a job's tasks share, in one of three forms.

        It is the ``work`` itself, its pickled ``payload``, or the name of the ``plugin`` under
        which a worker holds that. ``token`` is its unique name. The monitor takes the tasks'
        progress.
        """
        self.token = token or f"patchimp-{uuid.uuid4().hex}"
        self._work = work
        self._payload = payload
        self._plugin_name = plugin
        self._monitor = Monitor()
        self._unpacking_lock = threading.Lock()

    def payload(self) -> bytes:
        """Return what the tasks share, pickled."""
        if self._payload is None:
            try:
                self._payload = cloudpickle.dumps(self._work)
            except Exception as error:
                raise PatchimpError(
                    f"A model cannot be sent to other processes ({error!r}). Remove what cannot be "
                    "pickled from it, or run it on local threads."
                ) from error
        return self._payload

    def travel_as(self, plugin: str) -> None:
        """From here on, be pickled as just the name of the plugin that workers hold."""
        self._plugin_name = plugin

    @contextmanager
    def watched_by(self, monitor: Monitor) -> Iterator[None]:
        """Have the tasks that start in this process report to a monitor."""
        idle_monitor, self._monitor = self._monitor, monitor
        try:
            yield
        finally:
            self._monitor = idle_monitor

    def run_task(
        self, task_key: str, one_core: bool, function: Callable[..., Value], *arguments: object
    ) -> Value:
        """Call ``function(work, tick, *arguments)``, with libraries held to one core if asked."""
        work = self.open()
        tick = partial(self._monitor.tick, task_key)
        with one_thread() if one_core else nullcontext():
            return function(work, tick, *arguments)

    def open(self) -> Work:
        """Return what the tasks share, unpacking it if this is its first use in this process."""
        with self._unpacking_lock:
            if self._work is None:
                self._work = self._unpack()
            return self._work

    def _unpack(self) -> Work:
        """Get what the tasks share from this worker's plugin, or else unpickle and check it."""
        if self._plugin_name is not None:
            from distributed import get_worker

            return vars(get_worker().plugins[self._plugin_name])["shipment"].open()
        try:
            work = cloudpickle.loads(self.payload())
            work.check_here()
        except ImportError as error:
            raise PatchimpError(
                f"A worker cannot do this run. It lacks a module that a model needs ({error}). "
                "Install the same packages on the workers as on the client."
            ) from error
        except PatchimpError as error:
            raise PatchimpError(f"A worker cannot do this run. {error}") from error
        return work

    def __reduce__(self) -> tuple[object, ...]:
        """Be pickled as just the name of the workers' plugin if there is one, else as bytes."""
        if self._plugin_name is not None:
            return Shipment, (None, self.token, None, self._plugin_name)
        return _arrived, (self.token, self.payload())

    def __dask_tokenize__(self) -> str:
        return self.token


@lru_cache(maxsize=1)
def _arrived(token: str, payload: bytes) -> Shipment:
    """Remake a shipment. dask's process pool sends it with every task, so the last one is kept."""
    return Shipment(work=None, token=token, payload=payload)
