"""Keep a second live run out of a folder, on any file system, without outliving a dead one."""

import errno
import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil

from patchimp._core.errors import PatchimpError
from patchimp._folders.location import DISK_FULL, Location

BEAT_SECONDS = 3.0
_BEATS_MISSED_WHEN_DEAD = 8
_RACE_LOST = (errno.EEXIST, errno.EBUSY, errno.EINVAL)  # s3fs gives the last two for 409 and 412


class Lock:
    """A file that names its owner, who rewrites it every few seconds.

    An owner on this host is looked up among the processes. One elsewhere is watched for a
    heartbeat, which needs no agreement between clocks.
    """

    def __init__(self, file: Location) -> None:
        self.file = file
        process = psutil.Process()
        self.owner = {"host": socket.gethostname(), "pid": process.pid, "id": uuid.uuid4().hex}
        self.owner["started"] = process.create_time()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def acquire(self, out: Location) -> None:
        holder = self.file.read_json()
        if holder is not None and self._has_died(holder):
            self._remove_dead(holder, out)
        if holder is not None and (holder := self.file.read_json()) is not None:
            raise _in_use(out, holder)
        try:
            self.file.create(self._content())
        except OSError as error:
            if self.file.is_local and error.errno in DISK_FULL:
                self.file.remove()  # it was made, and left empty
            if self.file.read_json() is None and error.errno not in _RACE_LOST:
                raise
        if not self._is_mine():
            raise _in_use(out, self.file.read_json() or {})
        self._heart.start()

    def _remove_dead(self, holder: dict[str, Any], out: Location) -> None:
        """Under a second lock, or a slow run could remove what a quick one has just put there."""
        turn = Lock(Location(f"{self.file.path}.next", self.file.fs))
        turn.acquire(out)
        try:
            if self.file.read_json() == holder:
                self.file.remove()
        finally:
            turn.release()

    def release(self) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        if self._is_mine():
            self.file.remove()

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):  # the run itself reports a full disk
                if self._is_mine():
                    self.file.write(self._content(), durable=False)

    def _content(self) -> bytes:
        return json.dumps({**self.owner, "beat": time.time()}).encode()

    def _is_mine(self) -> bool:
        return (self.file.read_json() or {}).get("id") == self.owner["id"]

    def _has_died(self, holder: dict[str, Any]) -> bool:
        """Whether the holder has gone and left its lock behind."""
        if holder.get("host") == self.owner["host"]:
            try:
                process = psutil.Process(holder["pid"])
                is_same = abs(process.create_time() - holder["started"]) < 2
                return not is_same or process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True
        for _ in range(4 * _BEATS_MISSED_WHEN_DEAD):
            time.sleep(BEAT_SECONDS / 4)
            if self.file.read_json() != holder:
                return False
        return True


def _in_use(out: Location, holder: dict[str, Any]) -> PatchimpError:
    return PatchimpError(
        f"{out} is in use by another run (process {holder.get('pid', '?')} on "
        f"{holder.get('host', 'an unknown host')}). Wait for it, stop it, or choose another `out`."
    )
