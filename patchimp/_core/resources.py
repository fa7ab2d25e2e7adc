"""What there is to work with: dask's current scheduler, its cores, and memory."""

from typing import Any


def current_scheduler() -> tuple[Any, Any]:
    """dask's current ``get``, and its distributed client if it has one."""
    import dask.base
    import dask.threaded

    get = dask.base.get_scheduler() or dask.threaded.get
    owner = getattr(get, "__self__", None)
    return get, owner if hasattr(owner, "submit") else None


def local_workers() -> int:
    import dask.system

    return dask.config.get("num_workers", None) or dask.system.CPU_COUNT


def memory_short_of(nbytes: int) -> int | None:
    """The memory of this machine, container or batch job, if it is less than ``nbytes``."""
    if nbytes <= 512 << 20:  # not worth importing distributed for
        return None
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT if nbytes > MEMORY_LIMIT else None
