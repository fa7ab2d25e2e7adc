"""Let a worker reuse the memory of one batch for the next.

dask starts its workers with ``MALLOC_TRIM_THRESHOLD_``, which makes glibc map and zero fresh pages
for every array over 128 KB. That cost a network 40% of its throughput.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_SMALLEST_MAPPED, _LARGEST_KEPT = 128 << 10, 32 << 20  # where glibc starts, and may go by itself


def keep_freed_memory(keep: bool) -> None:
    """Switch to glibc's own upper limits, or back to dask's setting."""
    given = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not given.isdigit() or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT if keep else _SMALLEST_MAPPED)
    mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT if keep else int(given))
