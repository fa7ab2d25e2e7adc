"""How Numba compiles the kernels, and the steps that they share.

The processor cannot guess a tree's turns, but it can overlap steps that do not depend on each
other. So the kernels advance many paths by one level at a time, and avoid `if` where it would be
unpredictable. To add to a list, they write at its end regardless, and then add a boolean to its
length. Indices are unsigned (`uintp`), which spares Numba's test for negative ones.

Numba's cache outlives an upgrade, and names the classes of a kernel's arguments. If you rename or
move such a class, rename the kernel too, so that its old cache is never opened. The cache is
renewed only when the kernel's own file changes, so delete it after editing this one.
"""

import numpy as np
from numba import njit, uintp

# The kernels allocate nothing. Without `_nrt=False`, for which Numba has no public spelling, each
# call of a step would count references to every array that it is passed.
kernel = njit(nogil=True, cache=True, no_cfunc_wrapper=True, _nrt=False)
# A step is called only from a kernel, so it needs no wrapper for Python, and compiles sooner.
kernel_step = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")


@kernel_step
def child(split: np.record, goes_left: bool) -> int:
    """Return the number of the split's left child if ``goes_left``, and otherwise of its right."""
    return split.children[uintp(not goes_left)]
