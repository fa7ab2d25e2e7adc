"""Pass progress from the tasks in this process to the bar, and a stop back to the tasks."""

import logging
import threading
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import dask.system

from patchimp._core.reticulate import is_called_from_r

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("patchimp")

_SECONDS_TO_JUDGE_PACE = 5.0
_SECONDS_WORTH_A_CLIENT = 30.0  # of work left; starting workers takes a few
_ONE_BUSY_CORE = (0.7, 1.3)  # CPU seconds for each second that passes


class Stopped(Exception):
    """Ends a task whose run has failed or been interrupted."""


class ClientHint:
    """Says once that a `Client` would help, if a long run on the caller's thread uses one core."""

    def __init__(self, total_work: int) -> None:
        """Start timing a run, to judge later whether to suggest a dask `Client`."""
        self._total_work = total_work
        self._work_done = 0
        self._start = time.monotonic()
        self._cpu_start = time.process_time()
        # An R function cannot be sent to workers.
        self._has_decided = dask.system.CPU_COUNT == 1 or is_called_from_r()

    def count(self, work: int) -> None:
        """Count some work as done. Once, suggest a dask `Client` if a long run uses one core."""
        self._work_done += work
        elapsed = time.monotonic() - self._start
        if self._has_decided or elapsed < _SECONDS_TO_JUDGE_PACE or not self._work_done:
            return
        self._has_decided = True
        seconds_left = elapsed * (self._total_work / self._work_done - 1)
        busy_cores = (time.process_time() - self._cpu_start) / elapsed
        fewest, most = _ONE_BUSY_CORE
        if seconds_left > _SECONDS_WORTH_A_CLIENT and fewest < busy_cores < most:
            logger.warning(
                "patchimp: this run has about %.0f s to go, and uses one of %d cores, as Python "
                "runs your model's code on one at a time. Making the call under "
                "`with dask.distributed.Client():` would share it out among processes.",
                seconds_left,
                dask.system.CPU_COUNT,
            )


class Monitor:
    def __init__(
        self,
        bar: "tqdm | None" = None,
        work_by_task: Mapping[Hashable, int] | None = None,
        hint: ClientHint | None = None,
    ) -> None:
        """Watch tasks that each count for some work on the progress bar; by default watch none.

        ``hint`` may suggest a dask `Client` if the run is slow. Setting ``stopped`` ends the tasks.
        """
        self._bar = bar
        self._work_left = dict(work_by_task or {})
        self._client_hint = hint
        self._lock = threading.Lock()
        self.stopped = threading.Event()

    def advance(self, task_key: Hashable, work: int | None = None) -> None:
        """Count part of a task's work as done; by default all that is left of it."""
        with self._lock:
            work_left = self._work_left.get(task_key)
            if not work_left or self._bar is None:
                return
            work_done = work_left if work is None else min(work, work_left)
            self._work_left[task_key] -= work_done
            self._bar.update(work_done)
            if self._client_hint is not None:
                self._client_hint.count(work_done)

    def tick(self, task_key: Hashable, work: int) -> None:
        """Count a running task's progress, or end the task if the run has stopped."""
        if self.stopped.is_set():
            raise Stopped
        self.advance(task_key, work)
