"""A file or folder on disk or in object storage.

fsspec's ``rm``, ``mv`` and ``copy`` take ``[``, ``*`` and ``?`` for patterns, so they are not used.
"""

import errno
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.scheduler import Scheduler

if TYPE_CHECKING:
    from patchimp._folders.zarr_files import ZarrFiles

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REQUESTS_AT_ONCE = 10

_Outcome = TypeVar("_Outcome")


class Location:
    """A path or an fsspec URL, made absolute so that it means the same to every worker."""

    def __init__(
        self, where: str | os.PathLike[str], fs: fsspec.AbstractFileSystem | None = None
    ) -> None:
        """Find the file system of a path or URL. With ``fs``, ``where`` is a whole path on that."""
        path = str(where)
        try:
            if fs is None:
                fs, path = fsspec.url_to_fs(os.fspath(where))
        except (ImportError, TypeError, ValueError) as error:
            raise PatchimpError(
                f"Cannot use {where!r} as a path or URL: {error}. For s3://, install the extra "
                'patchimp[s3]: `pip install ".[s3]"` in the patchimp folder.'
            ) from error
        self.fs: fsspec.AbstractFileSystem = fs
        self.path: str = path.rstrip("/") or "/"
        self.is_local = isinstance(self.fs, LocalFileSystem)

    @property
    def url(self) -> str:
        """The whole path on a disk, and otherwise the URL with its protocol."""
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def zarr_store(self) -> "ZarrFiles":
        """The location as zarr takes it."""
        from patchimp._folders.zarr_files import ZarrFiles

        return ZarrFiles.from_url(self.url, self.is_local)

    def __str__(self) -> str:
        return self.url

    def child(self, name: str) -> "Location":
        """Return the location of a file or folder at the relative path ``name`` within this one."""
        return Location(f"{self.path}/{name}", self.fs)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # other processes write here too
        return self.fs.exists(self.path)

    def is_file(self) -> bool:
        return self.exists() and self.fs.isfile(self.path)

    def files(self) -> Iterator[str]:
        """Yield the relative path of every file below. A link is listed, and not followed."""
        return self._files_on_disk() if self.is_local else self._files_in_object_storage()

    def _files_on_disk(self) -> Iterator[str]:
        """Yield the relative path of every file, and of every link to a folder, below this one."""
        for parent, folder_names, file_names in os.walk(self.path):
            link_names = [name for name in folder_names if Path(parent, name).is_symlink()]
            parent_parts = Path(parent).relative_to(self.path).parts
            for name in (*file_names, *link_names):
                yield "/".join((*parent_parts, name))

    def _files_in_object_storage(self) -> Iterator[str]:
        """Yield the relative path of every object whose key begins with this path."""
        self.fs.invalidate_cache()  # other processes write here too
        for whole_path in self.fs.find(self.path):
            relative_path = whole_path[len(self.path) + 1 :]
            if relative_path and not relative_path.endswith("/"):  # which would mark a folder
                yield relative_path

    def each(self, action: Callable[[str], _Outcome], names: Iterable[str]) -> list[_Outcome]:
        """Call ``action`` with each file's name, side by side where it must wait for a server."""
        if self.is_local:
            return [action(name) for name in names]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(action, names))

    def make_folder(self) -> None:
        """Make this folder and its parents, if they are not there yet."""
        if self.is_local:  # object stores have no folders, and s3fs would make a bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        """Return the file's content, or its bytes from ``start`` up to ``end``."""
        return self.fs.cat_file(self.path, start, end)

    def read_json(self) -> dict[str, Any] | None:
        """Return the file's JSON object: None if there is no file, and empty if it is damaged."""
        try:
            return dict(json.loads(self.read()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):
            return {}

    def write(self, content: bytes | bytearray | memoryview, durable: bool = True) -> None:
        """Write bytes so that the file appears whole or not at all.

        A ``durable`` file is forced onto the disk first, so that it outlasts a power cut.
        """
        if not self.is_local:
            self.fs.pipe_file(self.path, bytes(content))
            return
        partial_file = Path(f"{self.path}.{uuid.uuid4().hex}.partial")
        try:
            with partial_file.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial_file.replace(self.path)
        finally:
            partial_file.unlink(missing_ok=True)

    def create(self, content: bytes) -> None:
        """Write a file that is not there yet. Of several who try at once, one succeeds."""
        if self.is_local:  # fsspec would look first and then write, and so would a rival
            with Path(self.path).open("xb") as file:
                file.write(content)
        else:
            self.fs.pipe_file(self.path, content, mode="create")

    def hand_over(self, destination: "Location") -> None:
        """Put this file at the destination: a disk renames it, and object storage copies it."""
        if self.is_local:
            Path(destination.path).parent.mkdir(parents=True, exist_ok=True)
            Path(self.path).replace(destination.path)
        else:
            self.fs.cp_file(self.path, destination.path)

    def remove(self) -> None:
        """Delete this one file, if it is there."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_empty_folders(self) -> None:
        """Delete this folder and those below it, as far as they hold no file."""
        if self.is_local and not Path(self.path).is_symlink():
            for folder, _, _ in os.walk(self.path, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()


def read_ranges(ranges: Sequence[tuple[Location, int, int]]) -> list[bytes]:
    """Return the bytes of each (file, start, end). The files must be on one file system.

    Object storage fetches them side by side.
    """
    files, starts, ends = zip(*ranges, strict=True)
    paths = [file.path for file in files]
    contents = files[0].fs.cat_ranges(paths, list(starts), list(ends), on_error="return")
    for content in contents:
        if isinstance(content, BaseException):
            raise content
    return contents


@contextmanager
def explained_writes(where: Location, remedy: str) -> Iterator[None]:
    """Turn a full disk or a refused write into an error that ends with the ``remedy``."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            cause = "the disk is full; free some space"
        else:
            cause = "check the path and its permissions"
        raise PatchimpError(f"Cannot write to {where} ({error}): {cause}. {remedy}") from error


def check_workers_see(location: Location) -> None:
    """Refuse a cluster whose workers would each write to a disk of their own."""
    client = Scheduler.current().client
    if client is None:
        return
    exists_on_worker = client.run(location.exists)
    if blind_workers := [worker for worker, exists in exists_on_worker.items() if not exists]:
        raise PatchimpError(
            f"The workers {listing(blind_workers)} cannot see {location}. Write to a shared file "
            "system or to object storage."
        )
