"""While dask runs a task on every core, hold libraries to one thread each."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController

_PROCESS_SETTINGS = threading.Lock()


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit this thread's OpenMP and, unless another already does, the process's BLAS and PyTorch.

    Only the thread that changed a process-wide setting can be trusted to put it back.
    """
    libraries = _threaded_libraries(len(sys.modules))
    with ExitStack() as restore:
        is_first_thread = _PROCESS_SETTINGS.acquire(blocking=False)
        if is_first_thread:
            restore.callback(_PROCESS_SETTINGS.release)
            # scikit-learn edits the filters in each call, and threads restore each other's.
            restore.enter_context(warnings.catch_warnings())
            restore.enter_context(libraries.select(user_api="blas").limit(limits=1))
            torch = sys.modules.get("torch")
            if torch is not None and torch.get_num_threads() > 1:
                restore.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
        restore.enter_context(libraries.select(user_api="openmp").limit(limits=1))
        yield


@lru_cache(maxsize=1)
def _threaded_libraries(modules_imported: int) -> ThreadpoolController:
    """Find the loaded libraries that have thread pools.

    The search takes milliseconds and only an import can change its answer, so it is cached by the
    number of modules that have been imported.
    """
    return ThreadpoolController()
