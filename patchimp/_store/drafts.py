"""Keep unfinished stores from opening, and other people's files from being deleted.

A store that patchimp writes holds the subgroup ``_patchimp``. It is written first, which marks
the folder as patchimp's own, and it says ``finished`` only once everything else is in place.
"""

import json
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.location import DESKTOP_LITTER, Location, explained_writes

_OWN_GROUP = "_patchimp"
NOTES = f"{_OWN_GROUP}/zarr.json"
_PART = re.compile(r"zarr\.json|c(\.\d+)*|.*\.partial")


@dataclass
class Draft:
    """A store being written, and the notes to keep with it once it is whole."""

    location: Location
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def scratch(self) -> Location:
        """A folder for files that the finished store does not keep."""
        return self.location.child(f"{_OWN_GROUP}/scratch")


@contextmanager
def draft_store(target: Location, overwrite: bool) -> Iterator[Draft]:
    """Somewhere to write a store. A failure leaves ``target`` as it was."""
    is_replacing = check_writable(target, overwrite)
    # The new store may be read from the old, so it is written beside it.
    beside = Location(f"{target.path}.{uuid.uuid4().hex[:8]}.partial", target.fs)
    draft = Draft(beside if is_replacing else target)
    was_there = draft.location.exists()
    with explained_writes(target, "Then write the store again."):
        try:
            _write_notes(draft.location, {"finished": False})
            yield draft
            draft.scratch.remove()
        except BaseException:
            with suppress(OSError):
                _empty(draft.location, keep_folder=was_there)
            raise
        if is_replacing:
            _replace(target, draft.location)
        whole = {"finished": True, "id": uuid.uuid4().hex, "files": _file_counts(target)}
        _write_notes(target, whole | draft.notes)


def check_writable(target: Location, overwrite: bool) -> bool:
    """Whether there is a store to replace. Anything else in the way is an error."""
    with explained_writes(target, "Nothing was written."):
        entries = target.sizes()
        if not entries:
            return False
        if _read_notes(target) is None:
            raise PatchimpError(
                f"{target} exists and is not a store that patchimp wrote, so it is never "
                "replaced. Choose another path, or delete it yourself."
            )
        if not overwrite:
            raise PatchimpError(f"{target} already holds a store. Replace it with overwrite=True.")
        others = entries.keys() - DESKTOP_LITTER - {"zarr.json", _OWN_GROUP}
        strays = [name for name in sorted(others) if not _is_part(target.child(name))]
    if strays:
        raise PatchimpError(
            f"{target} also holds {listing(strays)}, which patchimp did not write. Move that "
            "elsewhere first, or choose another path."
        )
    return True


def check_finished(location: Location) -> dict[str, Any]:
    """The notes of a whole store; none for zarr that another program wrote."""
    try:
        notes = _read_notes(location)
        is_group = any(location.child(name).exists() for name in ("zarr.json", ".zgroup"))
        is_run = location.child("_run/manifest.json").exists()
    except OSError as error:
        raise PatchimpError(f"Cannot read {location} ({error}).") from error
    if is_run:
        raise PatchimpError(f"{location} is a result, not a store. Open it with open_result.")
    if notes is not None and not notes.get("finished"):
        raise PatchimpError(
            f"{location} is unfinished: it is still being written, or the writing was "
            "interrupted. Wait for it, or write it again with overwrite=True."
        )
    if notes and (lacking := Counter(notes.get("files", {})) - _file_counts(location)):
        raise PatchimpError(  # Zarr itself would read each absent chunk as missing values.
            f"{location} has lost files of {listing(lacking)}, as after an interrupted copy. "
            "Copy or write it again."
        )
    if not is_group:
        raise PatchimpError(
            f"There is no store at {location}. Make one with extract(..., out=...) or save_store."
        )
    return notes or {}


def _file_counts(location: Location) -> Counter[str]:
    """How many files each array has."""
    location.fs.invalidate_cache()
    paths = (path.removeprefix(f"{location.path}/") for path in location.fs.find(location.path))
    arrays = (path.partition("/")[0] for path in paths if _PART.fullmatch(path.rpartition("/")[2]))
    return Counter(name for name in arrays if name != _OWN_GROUP)


def _is_part(entry: Location) -> bool:
    """Whether an entry of a store's folder is an array, or a file that a killed writer left."""
    if entry.path.endswith(".partial"):
        return True
    if not entry.fs.isdir(entry.path):
        return False
    names = entry.sizes().keys() - DESKTOP_LITTER
    return all(_PART.fullmatch(name) for name in names)


def _replace(target: Location, finished: Location) -> None:
    _write_notes(target, {"finished": False})
    _empty(target, keep_folder=True, keep_mark=True)
    finished.child(_OWN_GROUP).remove()
    # A disk renames a whole array at once; object storage moves it file by file.
    list_entries = finished.fs.ls if finished.is_local else finished.fs.find
    for path in list_entries(finished.path, detail=False):
        target.fs.mv(path, target.path + path.removeprefix(finished.path))
    finished.remove()


def _empty(location: Location, keep_folder: bool, keep_mark: bool = False) -> None:
    """Delete a store, its mark last, so that what an interruption leaves is known as ours."""
    for name in location.sizes().keys() - {_OWN_GROUP}:
        location.child(name).remove()
    location.child(f"{_OWN_GROUP}/scratch" if keep_mark else _OWN_GROUP).remove()
    if not keep_folder and location.is_local:
        Path(location.path).rmdir()


def _write_notes(location: Location, notes: dict[str, Any]) -> None:
    group = location.child(_OWN_GROUP)
    group.make_folder()
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": notes}
    group.child("zarr.json").write(json.dumps(metadata, allow_nan=False).encode())


def _read_notes(location: Location) -> dict[str, Any] | None:
    file = location.child(NOTES)
    if not file.exists():
        return None
    try:
        return dict(json.loads(file.read())["attributes"])
    except (ValueError, KeyError, TypeError):
        return {"finished": False}
