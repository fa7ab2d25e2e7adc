"""Give a long run on local threads more processes, for the models that threads cannot share.

The tasks stay dask's. This process starts on them at once, and others are started only when its
pace shows that they will earn back their imports. They need no ``__main__`` guard.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import cloudpickle
import dask
import psutil

from patchimp._core.scheduler import Scheduler
from patchimp._engine.job import Cube, Job
from patchimp._engine.threads import one_thread
from patchimp._inputs.pool import Pool, no_tick

logger = logging.getLogger("patchimp")
_SECONDS_WORTH_STARTING = 5.0  # of work left, on one core
_SECONDS_BETWEEN_LOOKS = 0.1
_THREADS_THAT_SHARE_THE_GIL = 4  # beyond which even NumPy-bound estimators stop gaining
_MOST_BYTES = 1 << 30  # of the models, in all processes together
_SHARING = ("subprocess.Popen", "os.system", "os.posix_spawn", "socket.connect", "sqlite3.connect")
# In a helping process:
_received: list[bytes] = []
_predicting: set[threading.Thread] = set()


@contextmanager
def helped(job: Job, scheduler: Scheduler, predictions: int) -> Iterator[None]:
    """Let processes help with these predictions, unless the user has chosen a scheduler."""
    is_chosen = scheduler.remote or dask.config.get("scheduler", None)
    if is_chosen or scheduler.workers() == 1 or not job.question.allows_helpers:
        yield
        return
    with closing(_Processes(job, scheduler.workers(), predictions)) as job.processes:
        yield


class _Processes:
    def __init__(self, job: Job, workers: int, predictions: int) -> None:
        self.job, self.workers, self.predictions = job, workers, predictions
        self._here, self._starting = threading.Lock(), threading.Lock()
        self._executor: Any = None
        self._failed = False
        self._done, self._began = 0, 0.0

    def answer(self, model: int, pool: Pool) -> Cube:
        """`Job.answer`, here if this process is free and else in another."""
        self._began = self._began or time.monotonic()

        def tick(count: int) -> None:
            self._done += count
            pool.tick(count)

        counted = replace(pool, tick=tick)
        while self._gains_from_helpers(model) and not self._failed:
            started = self._started()
            if self._here.acquire(timeout=0 if started else _SECONDS_BETWEEN_LOOKS):
                try:
                    return self.job.answer(model, counted)
                finally:
                    self._here.release()
            pool.tick(0)
            if started and (cube := self._elsewhere(model, pool)) is not None:
                return cube
            if not started and self.job.runners[model].adapter.thread_safe:
                break
        return self.job.answer(model, counted)

    def close(self) -> None:
        with self._starting:
            self._failed = True
            if self._executor is not None:
                self._executor.shutdown(kill_workers=True)

    def _gains_from_helpers(self, model: int) -> bool:
        adapter = (runner := self.job.runners[model]).adapter
        if runner.shortcut is not None or not adapter.takes_frames:  # those free the GIL
            return False
        if adapter.thread_safe:
            return self.workers > _THREADS_THAT_SHARE_THE_GIL
        return adapter.layout == "table" or not _may_hold_a_gpu()

    def _started(self) -> bool:
        elapsed = time.monotonic() - self._began
        left = elapsed * (self.predictions / self._done - 1) if self._done else elapsed
        with self._starting:
            is_due = elapsed > _SECONDS_BETWEEN_LOOKS and left > _SECONDS_WORTH_STARTING
            if is_due and self._executor is None and not self._failed:
                try:
                    self._executor = _start(self.job, self.workers - 1)
                except Exception as error:
                    self._give_up(error)
            return self._executor is not None

    def _elsewhere(self, model: int, pool: Pool) -> Cube | None:
        """None after any failure: the model is then called here, where a real fault will recur."""
        try:
            future = self._executor.submit(_answer, model, replace(pool, tick=no_tick))
        except Exception as error:
            return self._give_up(error)
        while not wait([future], _SECONDS_BETWEEN_LOOKS).done:
            pool.tick(0)
        return self._give_up(fault) if (fault := future.exception()) else future.result()

    def _give_up(self, reason: BaseException) -> Any:
        logger.info("The models stay in this process: %r", reason)
        self._failed = True


def _may_hold_a_gpu() -> bool:
    """Whether a function may call a network, of which each process would load its own copy."""
    torch = sys.modules.get("torch")
    claims_all_memory = not {"tensorflow", "jax", "cupy"}.isdisjoint(sys.modules)
    return claims_all_memory or bool(
        torch and (torch.cuda.is_initialized() or torch.mps.is_available())
    )


def _start(job: Job, count: int) -> Any:
    import loky

    payload = cloudpickle.dumps(job)
    if len(payload) * count > _MOST_BYTES:
        raise MemoryError("copies of the models would take too much")
    return loky.ProcessPoolExecutor(count, initializer=_receive, initargs=(payload, os.getpid()))


def _receive(payload: bytes, caller: int) -> None:
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, who ends us
    _received.append(payload)
    sys.addaudithook(_refuse_to_share)
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()


def _end_with(caller: int) -> None:
    """A caller that is killed cannot end us. Until it is reaped, only our parent shows that."""
    while psutil.pid_exists(caller) and (os.name == "nt" or os.getppid() == caller):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def _refuse_to_share(event: str, arguments: tuple[Any, ...]) -> None:
    """Copies of a model that go through one file, program or server could get each other's rows."""
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event in _SHARING) and threading.current_thread() in _predicting:
        raise PermissionError(f"a model reaches outside its process ({event})")


@contextmanager
def _kept_inside() -> Iterator[None]:
    with one_thread():
        _predicting.add(threading.current_thread())
        try:
            yield
        finally:
            _predicting.clear()


@cache
def _job() -> Job:
    """Unpacked by the first task, so that a failure reaches the caller and is not printed."""
    job = cloudpickle.loads(_received.pop())
    with _kept_inside():
        for runner in job.runners:
            runner.check_same_here()
    return job


def _answer(model: int, pool: Pool) -> Cube:
    job = _job()
    with _kept_inside():
        return job.answer(model, pool)
