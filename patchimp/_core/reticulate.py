"""Know when the caller is R, which counts from 1 and orders classes by a factor's levels."""

import sys


def is_called_from_r() -> bool:
    """Return whether this Python was started by reticulate, which then loads its own package."""
    return "rpytools" in sys.modules
