"""While dask runs a task on every core, hold libraries to one thread and guard shared settings."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_restore = ExitStack()
_tasks = 0


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit BLAS, OpenMP and PyTorch. The last task to leave puts the user's settings back."""
    global _tasks
    torch = sys.modules.get("torch")
    with _lock:
        libraries = _libraries(len(sys.modules))
        torch_threads = torch.get_num_threads() if torch else 1
        if not _tasks:
            _restore.enter_context(libraries.select(user_api="blas").limit(limits=1))
            _restore.enter_context(_own_warning_filters())
        if torch and torch_threads > 1:
            _restore.callback(torch.set_num_threads, torch_threads)
            torch.set_num_threads(1)
        _tasks += 1
    try:
        with libraries.select(user_api="openmp").limit(limits=1):  # a setting of each thread
            yield
    finally:
        with _lock:
            _tasks -= 1
            if not _tasks:
                _restore.close()


@contextmanager
def _own_warning_filters() -> Iterator[None]:
    """scikit-learn empties and refills the process's filters for each tree of a forest.

    Two threads at that can leave them empty, which it then mistakes for a misuse of its `delayed`.
    """
    with warnings.catch_warnings():
        show = warnings.showwarning

        def show_others(message: Any, *where: Any) -> None:
            if "sklearn.utils.parallel.delayed" not in str(message):
                show(message, *where)

        warnings.showwarning = show_others  # type: ignore[assignment]
        yield


@lru_cache(maxsize=1)
def _libraries(modules_imported: int) -> ThreadpoolController:
    """The search takes milliseconds, and only an import can change its answer."""
    return ThreadpoolController()
