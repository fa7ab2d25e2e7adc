"""Read lazy arrays from the calling process."""

import sys
from typing import Any


def is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")


def lives_on_cluster(array: Any) -> bool:
    """Whether an array was persisted, so that only the cluster can give its values."""
    distributed = sys.modules.get("distributed")
    return distributed is not None and is_lazy(array) and bool(distributed.futures_of(array))


def read_here(*arrays: Any) -> tuple[Any, ...]:
    """Compute arrays in one pass on local threads, whatever dask's current scheduler."""
    if not any(map(is_lazy, arrays)):
        return arrays
    import dask

    scheduler = None if any(map(lives_on_cluster, arrays)) else "threads"
    return dask.compute(*arrays, scheduler=scheduler, traverse=False)
