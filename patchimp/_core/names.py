"""Keep names apart."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

VECTOR_SUFFIXES = frozenset(
    {".gpkg", ".shp", ".geojson", ".json", ".fgb", ".kml", ".gml", ".gdb", ".sqlite"}
)

_UNSAFE_CHARACTER = re.compile(r'[^ -~]|[/\\:*?"<>|]|^\W|[ .]$')
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\.|$)")
_FILES_OF_OTHERS = frozenset({"zarr.json", "thumbs.db", "desktop.ini"})
_LONGEST_NAME = 100

_Name = TypeVar("_Name", bound=Hashable)


def repeated(names: Iterable[_Name]) -> list[_Name]:
    """Return the names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


class SafeNames:
    """A register of names that zarr, netCDF and the disks of every system keep apart.

    >>> names = SafeNames(taken=["x"])
    >>> [names.new(name) for name in ("X", "C/N", "c:n", "pH (water)", "aux", "_id")]
    ['X_', 'C_N', 'c_n_', 'pH (water)', 'column_aux', 'column_id']
    """

    def __init__(self, taken: Iterable[Hashable] = ()) -> None:
        """Start the register with the names that are already in use, compared without case."""
        self._taken = {str(name).casefold() for name in taken} | _FILES_OF_OTHERS

    def new(self, name: str) -> str:
        """Take and return an unused name like this one that is safe as the name of a file."""
        safe_name = _UNSAFE_CHARACTER.sub("_", name[:_LONGEST_NAME]) or "_"
        if safe_name.startswith("_") or _WINDOWS_DEVICE.match(safe_name):
            safe_name = f"column_{safe_name.removeprefix('_')}"
        return self.free(safe_name)

    def free(self, name: str) -> str:
        """Take and return the name, with as many trailing underscores as make it unused."""
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name
