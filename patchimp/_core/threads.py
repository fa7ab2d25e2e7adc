"""While dask runs a task on every core, hold libraries to one thread each."""

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

_PROCESS_SETTINGS_LOCK = threading.Lock()
_SPURIOUS_WARNING = "`sklearn.utils.parallel.delayed` should be used with"


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit this thread's OpenMP and, unless another already does, the process's BLAS and PyTorch.

    Only the thread that changed a process-wide setting can be trusted to put it back.
    """
    libraries = _threaded_libraries(len(sys.modules))
    with ExitStack() as restore:
        holds_process_settings = _PROCESS_SETTINGS_LOCK.acquire(blocking=False)
        if holds_process_settings:
            restore.callback(_PROCESS_SETTINGS_LOCK.release)
            restore.enter_context(_warnings_kept_in_order())
            restore.enter_context(libraries.select(user_api="blas").limit(limits=1))
            torch = sys.modules.get("torch")
            if torch is not None and torch.get_num_threads() > 1:
                restore.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
        restore.enter_context(libraries.select(user_api="openmp").limit(limits=1))
        yield


@contextmanager
def _warnings_kept_in_order() -> Iterator[None]:
    """Undo what scikit-learn does to the warning filters when threads call it at once.

    It empties and refills them for every tree, and threads restore each other's. If it then finds
    none, it blames its own job loop in a warning for each tree, which no filter is left to stop.
    """
    with warnings.catch_warnings():
        show = warnings.showwarning

        def show_unless_spurious(message: Warning | str, *details: Any, **options: Any) -> None:
            if not str(message).startswith(_SPURIOUS_WARNING):
                show(message, *details, **options)

        warnings.filterwarnings("ignore", re.escape(_SPURIOUS_WARNING))  # or it could be an error
        warnings.showwarning = show_unless_spurious
        yield


@lru_cache(maxsize=1)
def _threaded_libraries(modules_imported: int) -> ThreadpoolController:
    """Find the loaded libraries that have thread pools.

    The search takes milliseconds and only an import can change its answer, so it is cached by the
    number of modules that have been imported.
    """
    return ThreadpoolController()
