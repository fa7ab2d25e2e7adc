"""A file or folder on disk or in object storage."""

import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from patchimp._core.errors import PatchimpError

DESKTOP_LITTER = frozenset({".DS_Store", "Thumbs.db"})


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
    def zarr_store(self) -> str:
        """The location as zarr takes it, with nothing stale in the file system's cache."""
        self.fs.invalidate_cache()
        return self.url

    def __str__(self) -> str:
        return self.url

    def child(self, name: str) -> "Location":
        return Location(f"{self.path}/{name}", self.fs)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # other processes write here too
        return self.fs.exists(self.path)

    def sizes(self) -> dict[str, int]:
        """The size of each entry of a folder, by name; nothing if there is no such folder."""
        entries = self.fs.ls(self.path, detail=True) if self.exists() else []
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders, and s3fs would make a bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.fs.cat_file(self.path, start, end)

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

    def remove(self) -> None:
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)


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
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = (
            "the disk is full; free some space" if full else "check the path and its permissions"
        )
        raise PatchimpError(f"Cannot write to {where} ({error}): {cause}. {remedy}") from error
