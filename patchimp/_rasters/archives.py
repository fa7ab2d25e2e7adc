"""Look into zip, tar and gzip files, by the paths that GDAL gives their contents."""

import gzip
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from patchimp._core.errors import PatchimpError

_ARCHIVES = (".zip", ".tar", ".tgz", ".gz")
_MEMBER = re.compile(r"/vsi(zip|tar)/\{(.+)\}/(.+)")


def is_archive(path: str) -> bool:
    """Whether the path is that of a packed file itself, and not GDAL's path into one."""
    return path.lower().endswith(_ARCHIVES) and not path.startswith("/vsigzip/")


def is_member(path: str) -> bool:
    return bool(_MEMBER.match(path))


def is_packed(path: str) -> bool:
    return path.startswith("/vsigzip/") or is_member(path)


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    """A file on disk, unpacked if need be, for readers other than GDAL. Any other is empty."""
    kind, archive, name = member.groups() if (member := _MEMBER.match(path)) else ("", "", "")
    with _explained(path), ExitStack() as stack:
        file: Any = io.BytesIO()
        if kind == "zip":
            zipped = stack.enter_context(zipfile.ZipFile(archive))
            file = zipped.open(next(e for e in zipped.namelist() if _gdal_name(e) == name))
        elif kind == "tar":
            tar = stack.enter_context(tarfile.open(archive))
            file = tar.extractfile(next(e for e in tar if _gdal_name(e.name) == name))
        elif path.startswith("/vsigzip/"):
            file = stack.enter_context(gzip.open(path.removeprefix("/vsigzip/")))
        elif Path(path).is_file():
            file = stack.enter_context(Path(path).open("rb"))
        with file:
            yield file


def first_bytes(path: str) -> bytes:
    """Enough of a file to tell its format; nothing if it cannot be read."""
    with suppress(PatchimpError, StopIteration), open_bytes(path) as file:
        return bytes(file.read(64))
    return b""


def members(archive: Path) -> Mapping[str, int | None]:
    """GDAL's path to each file in an archive, and its size unpacked if the archive lists that."""
    name = archive.name.lower()
    with _explained(str(archive)):
        if name.endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                sizes = {
                    _gdal_name(e.filename): e.file_size for e in zipped.infolist() if not e.is_dir()
                }
            return {f"/vsizip/{{{archive}}}/{member}": size for member, size in sizes.items()}
        if name.endswith((".tar", ".tgz", ".tar.gz")):
            with tarfile.open(archive) as tar:
                sizes = {_gdal_name(e.name): e.size for e in tar if e.isfile()}
            return {f"/vsitar/{{{archive}}}/{member}": size for member, size in sizes.items()}
    return {f"/vsigzip/{archive}": None}


def _gdal_name(member: str) -> str:
    """GDAL's spelling of a path in an archive. Windows PowerShell writes backslashes."""
    return member.replace("\\", "/").removeprefix("./")


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise PatchimpError(
            f"{path} could not be unpacked ({error}). If it is cut short, fetch it again; if it "
            "holds no covariate, leave it out."
        ) from error
