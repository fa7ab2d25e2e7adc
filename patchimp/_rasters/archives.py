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
from typing import IO

from patchimp._core.errors import PatchimpError

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz")
_MEMBER_PATH = re.compile(r"/vsi(?P<kind>zip|tar)/\{(?P<archive>.+)\}/(?P<name>.+)")
_GZIP_PREFIX = "/vsigzip/"


def is_archive(path: str) -> bool:
    """Tell whether the path is that of a packed file itself, and not GDAL's path into one."""
    return path.lower().endswith(_ARCHIVE_SUFFIXES) and not path.startswith(_GZIP_PREFIX)


def is_member(path: str) -> bool:
    """Tell whether a path is one by which GDAL reads a file inside a zip or tar archive."""
    return bool(_MEMBER_PATH.match(path))


def is_packed(path: str) -> bool:
    """Tell whether a path is one by which GDAL reads inside a gzip file or an archive."""
    return path.startswith(_GZIP_PREFIX) or is_member(path)


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a file on disk, unpacked if need be, for readers other than GDAL.

    A path that is no file on disk, such as a URL, gives an empty file.
    """
    with _explaining_errors(path), ExitStack() as open_archives:
        file: IO[bytes] | gzip.GzipFile
        if member := _MEMBER_PATH.match(path):
            file = _open_member(member["kind"], member["archive"], member["name"], open_archives)
        elif path.startswith(_GZIP_PREFIX):
            file = gzip.open(path.removeprefix(_GZIP_PREFIX))  # noqa: SIM115
        elif Path(path).is_file():
            file = Path(path).open("rb")  # noqa: SIM115
        else:
            file = io.BytesIO()
        with file:
            yield file


def first_bytes(path: str) -> bytes:
    """Return enough of a file to tell its format, or nothing if it cannot be read."""
    with suppress(PatchimpError), open_bytes(path) as file:
        return bytes(file.read(64))
    return b""


def member_sizes(archive: Path) -> Mapping[str, int | None]:
    """Return the unpacked size, if it is listed, of each file in an archive, by GDAL's path."""
    archive_name = archive.name.lower()
    with _explaining_errors(str(archive)):
        if archive_name.endswith(".zip"):
            prefix = f"/vsizip/{{{archive}}}/"
            with zipfile.ZipFile(archive) as zipped:
                files = [entry for entry in zipped.infolist() if not entry.is_dir()]
            return {prefix + _gdal_name(file.filename): file.file_size for file in files}
        if archive_name.endswith((".tar", ".tgz", ".tar.gz")):
            prefix = f"/vsitar/{{{archive}}}/"
            with tarfile.open(archive) as tar:
                return {prefix + _gdal_name(file.name): file.size for file in tar if file.isfile()}
    return {f"{_GZIP_PREFIX}{archive}": None}


def _open_member(kind: str, archive: str, name: str, open_archives: ExitStack) -> IO[bytes]:
    """Open a file in a "zip" or "tar" archive, which stays open until ``open_archives`` closes."""
    if kind == "zip":
        zipped = open_archives.enter_context(zipfile.ZipFile(archive))
        for entry_name in zipped.namelist():
            if _gdal_name(entry_name) == name:
                return zipped.open(entry_name)
    else:
        tar = open_archives.enter_context(tarfile.open(archive))  # noqa: SIM115
        for entry in tar:
            if _gdal_name(entry.name) == name:
                return tar.extractfile(entry) or io.BytesIO()
    raise FileNotFoundError(f"{archive} holds no {name}")


def _gdal_name(member: str) -> str:
    """Spell a path in an archive as GDAL does. Windows PowerShell writes backslashes."""
    return member.replace("\\", "/").removeprefix("./")


@contextmanager
def _explaining_errors(path: str) -> Iterator[None]:
    """Turn a failure to unpack a file into an error that says what to do."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise PatchimpError(
            f"{path} could not be unpacked ({error}). If it is cut short, fetch it again; if it "
            "holds no covariate, leave it out."
        ) from error
