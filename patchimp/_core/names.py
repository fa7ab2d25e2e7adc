"""Keep names apart."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

_UNSAFE = re.compile(r'[^ -~]|[/\\:*?"<>|]|^\W|[ .]$')
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\.|$)")
_LONGEST = 100


def repeated(names: Any) -> list[str]:
    """The names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


class SafeNames:
    """Gives out names that zarr, netCDF and the disks of Linux, macOS and Windows all keep apart.

    >>> names = SafeNames(taken=["x"])
    >>> [names.new(name) for name in ("X", "C/N", "c:n", "pH (water)", "aux", "_id")]
    ['X_', 'C_N', 'c_n_', 'pH (water)', 'column_aux', 'column_id']
    """

    def __init__(self, taken: Iterable[Hashable] = ()) -> None:
        self._taken = {"zarr.json", "thumbs.db", "desktop.ini"}
        self._taken |= {str(name).casefold() for name in taken}

    def new(self, name: str) -> str:
        safe = _UNSAFE.sub("_", name[:_LONGEST]) or "_"
        if safe.startswith("_") or _WINDOWS_DEVICE.match(safe):
            safe = f"column_{safe.removeprefix('_')}"
        return self.free(safe)

    def free(self, name: str) -> str:
        """The name as it is spelled, with as many trailing underscores as make it new."""
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name
