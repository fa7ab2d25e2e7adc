"""Tell whether the folder of a store or a result is ours, locked, finished and whole.

Its record names each array before that is written, so what a killed writer leaves is known as ours.
Last of all the record says ``finished``, and how many files each array has. Files are deleted one
by one, and only those that the record accounts for. Every path here is relative to the folder.
"""

import json
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, cast

from patchimp._core.errors import PatchimpError, listing
from patchimp._folders.folder_layout import (
    ARRAY_DESCRIPTION,
    ARRAY_FILE,
    BOOKKEEPING_FILE,
    LITTER,
    LOCK_OR_SCRATCH_FILE,
    MANIFEST,
    RECORD,
    RECORD_GROUP,
    ROOT_FILES,
    WORK,
)
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.lock import Lock

FINGERPRINT = "patchimp_fingerprint"  # an attribute that only a result written by a run has
LARGE = "patchimp_large"  # the attribute that names the large arrays of a result with a record
# A result of patchimp 0.1 has no file for a chunk of only NaN or zeros. These arrays always hold
# some other value, so they have at least one chunk.
_NEVER_BLANK = {
    *("importance", "baseline", "baseline_prediction", "observed", "weight", "donor", "route"),
    *("metric", "model", "feature", "point", "store_row", "n_points", "transform"),
    *("clip_low", "clip_high", "prediction"),
}
_UNFINISHED_MESSAGE = {
    "store": "{} is unfinished: it is still being written, or the writing was interrupted. Wait "
    "for it, or write it again with overwrite=True.",
    "result": "The run in {} has not finished. Make the same call again to resume it.",
}

FolderKind: TypeAlias = Literal["store", "result"]


class FolderRecord(TypedDict, total=False):
    """What patchimp noted of a folder as it wrote it. Any other folder has an empty record."""

    kind: FolderKind
    finished: bool  # absent if the record is damaged
    id: str  # new with each writing
    files: Mapping[str, int]  # how many files each array has; a file of the root counts for itself
    sparse: Collection[str]  # the arrays that may rightly lack a chunk
    census: dict[str, list[dict[str, Any]]]  # for each array of patches, its channels' tallies


@dataclass(frozen=True)
class Folder:
    """A place that holds, or is to hold, a store or a result."""

    location: Location
    kind: FolderKind

    def record(self) -> FolderRecord:
        """Read what patchimp noted of the folder: its kind, its files and whether it is finished.

        This record is empty if patchimp has written no store, result or run here.
        """
        record_group = self.location.child(RECORD).read_json()
        if record_group and record_group.get("attributes"):
            return cast(FolderRecord, {"kind": "store", **record_group["attributes"]})
        if inferred := self._inferred_record_of_result():
            return inferred
        if record_group is None:
            return {}
        return {"kind": "store"}  # the file is there, but damaged

    def _inferred_record_of_result(self) -> FolderRecord:
        """Infer a record from a result's other files, where it is damaged or was never written.

        It gives the folder's kind and whether it is finished. "files" is the fewest files that each
        array must have, and "sparse" is the arrays that may lack a chunk.
        """
        consolidated_metadata = self._read_json(".zmetadata").get("metadata", {})
        attributes = consolidated_metadata.get(".zattrs") or self._read_json(".zattrs")
        has_fingerprint = FINGERPRINT in attributes
        has_manifest = "patchimp_format" in self._read_json(MANIFEST)
        if has_manifest and not (has_fingerprint and self.location.child(".zgroup").exists()):
            return {"kind": "result", "finished": False}
        if not has_fingerprint:
            return {}
        if LARGE in attributes and not any(self.location.child(RECORD_GROUP).files()):
            return {}  # a copy that xarray made, which keeps the attributes
        if not consolidated_metadata:
            return {"kind": "result", "finished": True}
        fewest_files_by_array = Counter(_top_name(path) for path in consolidated_metadata)
        fewest_files_by_array.update(_NEVER_BLANK & fewest_files_by_array.keys())
        sparse_arrays = fewest_files_by_array.keys() - {"prediction"}
        return {
            "kind": "result",
            "finished": True,
            "files": fewest_files_by_array,
            "sparse": sparse_arrays,
        }

    def check_whole(self) -> FolderRecord:
        """Refuse a folder that is unfinished, damaged or of the other kind, and return its record.

        The record is what patchimp noted as it wrote, such as each array's count of files. It is
        empty for zarr that another program wrote.
        """
        record = self.record()
        if not record:
            return record
        kind = record["kind"]
        if kind != self.kind:
            raise PatchimpError(
                f"{self.location} is a {kind}, not a {self.kind}. Open it with open_{kind}."
            )
        if "finished" not in record:
            raise damaged(self.location, "its list of files cannot be read")
        if not record["finished"]:
            raise PatchimpError(_UNFINISHED_MESSAGE[kind].format(self.location))
        paths = set(self.location.files())
        files_lacking = Counter(record.get("files", {})) - _count_files(paths)  # by array
        # An array that is a link to its folder is listed as one path, with no files in it.
        if incomplete_arrays := sorted(files_lacking.keys() - paths):
            raise damaged(self.location, f"it has lost files of {listing(incomplete_arrays)}")
        return record

    def check_ours(self, to_change: bool = True) -> FolderRecord:
        """Refuse a place that holds anything but a folder of our kind, and return its record.

        The record is what patchimp noted as it wrote, and is empty if it never did. The user's
        files are tolerated only beside a finished folder that the caller is not going
        ``to_change``.
        """
        with explained_writes(self.location, remedy="Nothing was written."):
            if self.location.is_file():
                raise self._not_ours()
            record = self.record()
            if not record:
                if any(self._paths_of_others(record)):
                    raise self._not_ours()
                return record
            if record["kind"] != self.kind:
                raise self._not_ours()
            if record.get("finished") and not to_change:
                return record
            if other_paths := sorted(self._paths_of_others(record)):
                raise PatchimpError(
                    f"{self.location} also holds {listing(other_paths, 4)}, which patchimp did not "
                    "write. Move that elsewhere first, or choose another `out` or path."
                )
            return record

    @contextmanager
    def held(self, remedy: str) -> Iterator[None]:
        """Keep other writers out, and afterwards remove scratch files and a folder left empty.

        ``remedy`` ends the message if the folder cannot be written to.
        """
        work_folder = self.location.child(WORK)
        existed_before = self.location.exists()
        lock = Lock(work_folder.child("lock"))
        with explained_writes(self.location, remedy):
            work_folder.make_folder()
            lock.acquire(self.location)
        try:
            with explained_writes(self.location, remedy):
                self.remove_work(prefix="rows-")  # scratch files that a dead run left
            yield
        finally:
            with suppress(OSError):  # it must not hide why the writing failed
                self.remove_work(prefix="rows-")
            lock.release()
            if existed_before:
                work_folder.remove_empty_folders()
            else:
                self.location.remove_empty_folders()

    def scratch(self, purpose: Literal["rows", "new"] = "rows") -> Location:
        """Return an unused temporary place: for "rows" that tasks pass on, or a "new" store."""
        return self.location.child(f"{WORK}/{purpose}-{uuid.uuid4().hex[:12]}")

    def claim(self, arrays: Iterable[str]) -> None:
        """Note in the folder's record that these arrays are about to be written.

        What a killed writer leaves is then known as ours. Each array's count of files starts at 0.
        """
        claimed = [*self.record().get("files", ()), *arrays]
        self._write_record(finished=False, files=dict.fromkeys(claimed, 0))

    def clear(self) -> None:
        """Mark the folder as unfinished, and remove its arrays. A run's temporary files stay."""
        paths = [path for path in self._our_paths() if not path.startswith((f"{WORK}/", RECORD))]
        array_names = {_top_name(path) for path in paths if "/" in path}
        self._write_record(finished=False, files=dict.fromkeys(array_names, 0))
        self._remove(ROOT_FILES[self.kind])  # first, so that other programs open no part of it
        self._remove(paths)
        for array in array_names:
            self.location.child(array).remove_empty_folders()

    def abandon(self) -> None:
        """Remove the arrays, and then the record that marks the folder as patchimp's."""
        self.clear()
        self._remove([RECORD])
        self.location.child(RECORD_GROUP).remove_empty_folders()

    def finish(self, **notes: object) -> None:
        """Record that the folder is whole, with the count of its files and any further notes."""
        file_counts = _count_files(self._our_paths())
        self._write_record(finished=True, id=uuid.uuid4().hex, files=file_counts, **notes)

    def remove_work(self, prefix: str, keep: str = "lock") -> None:
        """Remove our temporary files whose names begin with ``prefix`` and not with ``keep``."""
        work_folder = self.location.child(WORK)
        paths = []
        for name in work_folder.files():
            path = f"{WORK}/{name}"
            is_ours = LOCK_OR_SCRATCH_FILE.fullmatch(path) or BOOKKEEPING_FILE.fullmatch(path)
            if is_ours and name.startswith(prefix) and not name.startswith(keep):
                paths.append(path)
        self._remove(paths)
        work_folder.remove_empty_folders()

    def _remove(self, paths: Iterable[str]) -> None:
        """Delete the files at these paths within the folder."""
        self.location.each(lambda path: self.location.child(path).remove(), paths)

    def _our_paths(self) -> list[str]:
        """List the files that patchimp wrote."""
        record = self.record()
        return [path for path in self._paths() if self._is_ours(path, record)]

    def _paths_of_others(self, record: FolderRecord) -> Iterator[str]:
        """Yield the files that patchimp did not write, one by one, as there may be very many."""
        return (path for path in self._paths() if not self._is_ours(path, record))

    def _paths(self) -> Iterator[str]:
        """Yield every file but those that file managers leave behind."""
        return (path for path in self.location.files() if not LITTER.fullmatch(path))

    def _is_ours(self, path: str, record: FolderRecord) -> bool:
        """Tell whether patchimp wrote the file, going by its name and the folder's record.

        The record is what patchimp noted as it wrote. Its "files" has an entry for each array.
        """
        if LOCK_OR_SCRATCH_FILE.fullmatch(path):
            return True
        if not record:
            return False
        if path in ROOT_FILES[self.kind] or BOOKKEEPING_FILE.fullmatch(path):
            return True
        array, _, name_in_array = path.partition("/")
        if not ARRAY_FILE.fullmatch(name_in_array):
            return False
        if "files" in record:
            return array in record["files"]
        # With no list of arrays, go by their looks. Users end the names of their zarr in ".zarr".
        is_array = self.location.child(f"{array}/{ARRAY_DESCRIPTION[self.kind]}").exists()
        return is_array and not array.endswith(".zarr")

    def _not_ours(self) -> PatchimpError:
        """Return the error for a place that holds something that patchimp may not replace."""
        return PatchimpError(
            f"{self.location} exists and is not a {self.kind} that patchimp wrote, so it "
            "is never replaced, whatever `overwrite` says. Choose another `out` or path."
        )

    def _read_json(self, path: str) -> dict[str, Any]:
        """Read a JSON file of the folder. It comes back empty if it is absent or damaged."""
        return self.location.child(path).read_json() or {}

    def _write_record(self, **entries: object) -> None:
        """Replace patchimp's notes on the folder, which are the attributes of a zarr subgroup."""
        attributes = {"kind": self.kind, **entries}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        self.location.child(RECORD_GROUP).make_folder()
        self.location.child(RECORD).write(json.dumps(group, allow_nan=False).encode())


def damaged(location: Location, how: str) -> PatchimpError:
    """Return the error for a damaged store or result. ``how`` is a clause on what is wrong."""
    return PatchimpError(
        f"{location} is damaged, as by an interrupted copy: {how}. Copy it again, or make it "
        "again with overwrite=True."
    )


def _top_name(path: str) -> str:
    """Return the first part of a path, which for a file of an array is the array's name."""
    return path.partition("/")[0]


def _count_files(paths: Iterable[str]) -> Counter[str]:
    """Count the files of each array among these paths. A file of the root counts for itself."""
    root_files = {*ROOT_FILES["store"], *ROOT_FILES["result"]}
    file_counts = Counter[str]()
    for path in paths:
        if path.startswith((f"{RECORD_GROUP}/", WORK)):
            continue
        top_name, _, name_in_array = path.partition("/")
        if top_name in root_files or ARRAY_FILE.fullmatch(name_in_array):
            file_counts[top_name] += 1
    return file_counts
