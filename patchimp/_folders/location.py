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
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.scheduler import Scheduler

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REQUESTS_AT_ONCE = 10


class Location:
    """A path or an fsspec URL, made absolute so that it means the same to every worker."""

    def __init__(self, where: "str | os.PathLike[str]", fs: Any = None) -> None:
        try:
            self.fs, path = (fs, str(where)) if fs else fsspec.url_to_fs(os.fspath(where))
        except (ImportError, TypeError, ValueError) as error:
            raise PatchimpError(
                f"Cannot use {where!r} as a path or URL: {error}. For s3://, install the extra "
                'patchimp[s3]: `pip install ".[s3]"` in the patchimp folder.'
            ) from error
        self.path: str = path.rstrip("/") or "/"
        self.is_local = isinstance(self.fs, LocalFileSystem)

    @property
    def url(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def zarr_store(self) -> Any:
        """The location as zarr takes it."""
        from patchimp._folders.zarr_files import ZarrFiles

        return ZarrFiles.at(self.url, self.is_local)

    def __str__(self) -> str:
        return self.url

    def child(self, name: str) -> "Location":
        return Location(f"{self.path}/{name}", self.fs)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # other processes write here too
        return self.fs.exists(self.path)

    def is_file(self) -> bool:
        return self.exists() and self.fs.isfile(self.path)

    def files(self) -> Iterator[str]:
        """The relative path of every file below. A link is listed, and not followed."""
        if not self.is_local:
            self.fs.invalidate_cache()
            paths = (path for path in self.fs.find(self.path) if not path.endswith("/"))
            yield from filter(None, (path[len(self.path) + 1 :] for path in paths))
            return
        for parent, folders, names in os.walk(self.path):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            inner = Path(parent).relative_to(self.path).parts
            yield from ("/".join((*inner, name)) for name in (*names, *links))

    def each(self, action: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
        """Act on many files here, side by side where each means a wait for a server."""
        if self.is_local:
            return [action(name) for name in names]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(action, names))

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders, and s3fs would make a bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.fs.cat_file(self.path, start, end)

    def read_json(self) -> dict[str, Any] | None:
        """None if there is no such file; empty if it is damaged."""
        try:
            return dict(json.loads(self.read()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):
            return {}

    def write(self, content: Any, durable: bool = True) -> None:
        """Write bytes so that the file appears whole or not at all."""
        if not self.is_local:
            self.fs.pipe_file(self.path, bytes(content))
            return
        partial = Path(f"{self.path}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def create(self, content: bytes) -> None:
        """Write a file that is not there yet. Of several who try at once, one succeeds."""
        if self.is_local:  # fsspec would look first and then write, and so would a rival
            with Path(self.path).open("xb") as file:
                file.write(content)
        else:
            self.fs.pipe_file(self.path, content, mode="create")

    def hand_over(self, to: "Location") -> None:
        """Put this file there: a disk renames it, and object storage copies it."""
        if self.is_local:
            Path(to.path).parent.mkdir(parents=True, exist_ok=True)
            Path(self.path).replace(to.path)
        else:
            self.fs.cp_file(self.path, to.path)

    def remove(self) -> None:
        """Delete this one file."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def prune(self) -> None:
        """Delete this folder and those below it, as far as they hold no file."""
        if self.is_local and not Path(self.path).is_symlink():
            for folder, _, _ in os.walk(self.path, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()


def read_ranges(ranges: Sequence[tuple[Location, int, int]]) -> list[bytes]:
    """Stretches of files of one file system, which object storage fetches side by side."""
    files, starts, ends = zip(*ranges, strict=True)
    paths = [file.path for file in files]
    contents = files[0].fs.cat_ranges(paths, list(starts), list(ends), on_error="return")
    for content in contents:
        if isinstance(content, BaseException):
            raise content
    return contents


@contextmanager
def explained_writes(where: Location, remedy: str) -> Iterator[None]:
    """Turn a full disk or a refused write into an error that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in DISK_FULL
        cause = (
            "the disk is full; free some space" if full else "check the path and its permissions"
        )
        raise PatchimpError(f"Cannot write to {where} ({error}): {cause}. {remedy}") from error


def check_workers_see(location: Location) -> None:
    """Refuse a cluster whose workers would each write to a disk of their own."""
    client = Scheduler.current().client
    seen = {} if client is None else client.run(location.exists)
    if blind := [worker for worker, exists in seen.items() if not exists]:
        raise PatchimpError(
            f"The workers {listing(blind)} cannot see {location}. Write to a shared file system "
            "or to object storage."
        )
