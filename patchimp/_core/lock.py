"""Keep a second live run out of a folder, on any file system, without outliving a dead one."""

import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil

from patchimp._core.errors import PatchimpError
from patchimp._core.location import Location

BEAT_SECONDS = 3.0
_BEATS_MISSED_WHEN_DEAD = 8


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
        holder = self._read()
        if holder is not None:
            if self._is_alive(holder):
                raise _in_use(out, holder)
            if self._read() == holder:  # or another run has just taken over
                self.file.remove()
        try:
            self.file.fs.pipe_file(self.file.path, self._content(), mode="create")
        except FileExistsError:
            raise _in_use(out, self._read() or {}) from None
        except OSError:
            self.file.remove()  # a full disk leaves it empty
            raise
        if (holder := self._read() or {}).get("id") != self.owner["id"]:
            raise _in_use(out, holder)
        self._heart.start()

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
        return (self._read() or {}).get("id") == self.owner["id"]

    def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(self.file.read())
        except FileNotFoundError:
            return None
        except ValueError:  # caught in the middle of its creation
            return {}

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("host") == self.owner["host"]:
            try:
                process = psutil.Process(holder["pid"])
                is_same = abs(process.create_time() - holder["started"]) < 2
                return is_same and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False
        for _ in range(4 * _BEATS_MISSED_WHEN_DEAD):
            time.sleep(BEAT_SECONDS / 4)
            if (now := self._read()) != holder:
                return now is not None
        return False


def _in_use(out: Location, holder: dict[str, Any]) -> PatchimpError:
    return PatchimpError(
        f"{out} is in use by another run (process {holder.get('pid', '?')} on "
        f"{holder.get('host', 'an unknown host')}). Wait for it, stop it, or choose another `out`."
    )
