"""Whether the folder of a store or a result is ours, locked, finished and whole.

Its record names each array before that is written, so what a killed writer leaves is known as ours.
Last of all the record says ``finished``, and how many files each array has. Files are deleted one
by one, and only those that the record accounts for.
"""

import json
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from patchimp._core.errors import PatchimpError, listing
from patchimp._folders import folder_layout as layout
from patchimp._folders.folder_layout import MANIFEST, RECORD, RECORD_GROUP, ROOT_FILES, WORK
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.lock import Lock

FINGERPRINT = "patchimp_fingerprint"  # an attribute that only a run's own result has
LARGE = "patchimp_large"  # one that names its large arrays; it came in with the record
# A result without a record has no file for a chunk of only NaN or zeros. These have some other.
_NEVER_BLANK = {
    *("importance", "baseline", "baseline_prediction", "observed", "weight", "donor", "route"),
    *("metric", "model", "feature", "point", "store_row", "n_points", "transform"),
    *("clip_low", "clip_high", "prediction"),
}
_UNFINISHED = {
    "store": "{} is unfinished: it is still being written, or the writing was interrupted. Wait "
    "for it, or write it again with overwrite=True.",
    "result": "The run in {} has not finished. Make the same call again to resume it.",
}

Record = dict[str, Any]


@dataclass(frozen=True)
class Folder:
    location: Location
    kind: Literal["store", "result"]

    def record(self) -> Record:
        """Empty if patchimp has written no store, result or run here."""
        saved = self.location.child(RECORD).read_json()
        if saved and saved.get("attributes"):
            return {"kind": "store", **saved["attributes"]}
        return self._record_of_result() or ({} if saved is None else {"kind": "store"})

    def _record_of_result(self) -> Record:
        """What a result's other files tell, as its record may be damaged, or it may have none."""
        copies = (self.location.child(".zmetadata").read_json() or {}).get("metadata", {})
        attributes = copies.get(".zattrs") or self.location.child(".zattrs").read_json() or {}
        is_run = "patchimp_format" in (self.location.child(MANIFEST).read_json() or {})
        if FINGERPRINT not in attributes or (
            is_run and not self.location.child(".zgroup").exists()
        ):
            return {"kind": "result", "finished": False} if is_run else {}
        if LARGE in attributes and not any(self.location.child(RECORD_GROUP).files()):
            return {}  # a copy that xarray made, which keeps the attributes
        if not copies:
            return {"kind": "result", "finished": True}
        files = Counter(name.partition("/")[0] for name in copies)
        files.update(_NEVER_BLANK & files.keys())
        sparse = files.keys() - {"prediction"}
        return {"kind": "result", "finished": True, "files": files, "sparse": sparse}

    def check_whole(self) -> Record:
        """The record of a folder that may be opened; empty for zarr that others wrote."""
        if not (record := self.record()):
            return record
        if (kind := record["kind"]) != self.kind:
            raise PatchimpError(
                f"{self.location} is a {kind}, not a {self.kind}. Open it with open_{kind}."
            )
        if "finished" not in record:
            raise damaged(self.location, "its list of files cannot be read")
        if not record["finished"]:
            raise PatchimpError(_UNFINISHED[kind].format(self.location))
        files = set(self.location.files())
        lacking = Counter[str](record.get("files", {})) - _counts(files)
        if lost := sorted(lacking.keys() - files):  # an array may be a link to its folder
            raise damaged(self.location, f"it has lost files of {listing(lost)}")
        return record

    def check_ours(self, to_change: bool = True) -> Record:
        """Refuse a place that holds something else or, if it is to change, anything besides."""
        with explained_writes(self.location, "Nothing was written."):
            is_file = self.location.is_file()
            record = {} if is_file else self.record()
            strays = (name for name, is_ours in self._files(record) if not is_ours)
            if is_file or (record["kind"] != self.kind if record else any(strays)):
                raise PatchimpError(
                    f"{self.location} exists and is not a {self.kind} that patchimp wrote, so it "
                    "is never replaced, whatever `overwrite` says. Choose another `out` or path."
                )
            if (to_change or not record.get("finished")) and (found := sorted(strays)):
                raise PatchimpError(
                    f"{self.location} also holds {listing(found, 4)}, which patchimp did not "
                    "write. Move that elsewhere first, or choose another `out` or path."
                )
        return record

    @contextmanager
    def held(self, remedy: str) -> Iterator[None]:
        """Keep other writers out. No scratch folder outlives this, nor an empty folder."""
        work, was_there = self.location.child(WORK), self.location.exists()
        lock = Lock(work.child("lock"))
        with explained_writes(self.location, remedy):
            work.make_folder()
            lock.acquire(self.location)
        try:
            with explained_writes(self.location, remedy):
                self.remove_work("rows-")
            yield
        finally:
            with suppress(OSError):  # it must not hide why the writing failed
                self.remove_work("rows-")
            lock.release()
            (work if was_there else self.location).prune()

    def scratch(self, purpose: Literal["rows", "new"] = "rows") -> Location:
        """A fresh place among the work files."""
        return self.location.child(f"{WORK}/{purpose}-{uuid.uuid4().hex[:12]}")

    def claim(self, arrays: Iterable[str]) -> None:
        """Record that these arrays are about to be written."""
        names = [*self.record().get("files", ()), *arrays]
        self._write_record(finished=False, files=dict.fromkeys(names, 0))

    def clear(self) -> None:
        """Make the folder unfinished, and remove its arrays. Work files stay."""
        files = [name for name, is_ours in self._files(self.record()) if is_ours]
        files = [name for name in files if not name.startswith((f"{WORK}/", RECORD))]
        arrays = {name.partition("/")[0] for name in files if "/" in name}
        self._write_record(finished=False, files=dict.fromkeys(arrays, 0))
        self._remove(ROOT_FILES[self.kind])  # first, so that other programs open no part of it
        self._remove(files)
        for array in arrays:
            self.location.child(array).prune()

    def abandon(self) -> None:
        """Remove the arrays, and then the record."""
        self.clear()
        self._remove([RECORD])
        self.location.child(RECORD_GROUP).prune()

    def finish(self, **notes: Any) -> None:
        files = _counts(name for name, is_ours in self._files(self.record()) if is_ours)
        self._write_record(finished=True, id=uuid.uuid4().hex, files=files, **notes)

    def remove_work(self, prefix: str, keep: str = "lock") -> None:
        work = self.location.child(WORK)
        names = (name for name in work.files() if name.startswith(prefix))
        paths = (f"{WORK}/{name}" for name in names if not name.startswith(keep))
        self._remove([p for p in paths if layout.PASSING.fullmatch(p) or layout.KEPT.fullmatch(p)])
        work.prune()

    def _remove(self, names: Iterable[str]) -> None:
        self.location.each(lambda name: self.location.child(name).remove(), names)

    def _files(self, record: Record) -> Iterator[tuple[str, bool]]:
        """Each file, and whether patchimp wrote it."""
        for name in self.location.files():
            if not layout.LITTER.fullmatch(name):
                is_passing = bool(layout.PASSING.fullmatch(name))
                yield name, is_passing or (bool(record) and self._accounts_for(record, name))

    def _accounts_for(self, record: Record, name: str) -> bool:
        array, _, rest = name.partition("/")
        if name in ROOT_FILES[self.kind] or layout.KEPT.fullmatch(name):
            return True
        if not layout.ARRAY_FILE.fullmatch(rest):
            return False
        if "files" in record:
            return array in record["files"]
        # With no list of arrays, go by their looks. A user's own zarr is named for what it is.
        is_array = self.location.child(f"{array}/{layout.ARRAY_DESCRIPTION[self.kind]}").exists()
        return is_array and not array.endswith(".zarr")

    def _write_record(self, **record: Any) -> None:
        self.location.child(RECORD_GROUP).make_folder()
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"kind": self.kind} | record}
        self.location.child(RECORD).write(json.dumps(group, allow_nan=False).encode())


def damaged(location: Location, how: str) -> PatchimpError:
    return PatchimpError(
        f"{location} is damaged, as by an interrupted copy: {how}. Copy it again, or make it "
        "again with overwrite=True."
    )


def _counts(files: Iterable[str]) -> Counter[str]:
    """How many files each array has. A file of the root counts for itself."""
    parts = (
        name.partition("/") for name in files if not name.startswith((f"{RECORD_GROUP}/", WORK))
    )
    roots = {name for names in ROOT_FILES.values() for name in names}
    return Counter(
        top for top, _, rest in parts if top in roots or layout.ARRAY_FILE.fullmatch(rest)
    )
