"""Read lazy arrays from the calling process."""

import sys
from typing import Any, TypeAlias

# A NumPy or a dask array. They share no type that is known without importing dask.
AnyArray: TypeAlias = Any


def is_lazy(array: object) -> bool:
    """Tell whether this is a dask array, without importing dask."""
    return hasattr(array, "__dask_graph__")


def lives_on_cluster(array: object) -> bool:
    """Tell whether an array was persisted, so that only the cluster can give its values."""
    distributed = sys.modules.get("distributed")
    if distributed is None or not is_lazy(array):
        return False
    return bool(distributed.futures_of(array))


def read_here(*arrays: AnyArray) -> tuple[AnyArray, ...]:
    """Compute arrays in one pass, on local threads unless only a cluster has their values."""
    if not any(is_lazy(array) for array in arrays):
        return arrays
    import dask.threaded

    needs_cluster = any(lives_on_cluster(array) for array in arrays)
    # Given the name "threads", dask would first import `distributed`, which is slow.
    scheduler = None if needs_cluster else dask.threaded.get
    return dask.compute(*arrays, scheduler=scheduler, traverse=False)
