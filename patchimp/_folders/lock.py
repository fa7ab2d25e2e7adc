"""Keep a second live run out of a folder, on any file system, without outliving a dead one."""

import errno
import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any, TypeAlias

import psutil

from patchimp._core.errors import PatchimpError
from patchimp._folders.location import DISK_FULL, Location

BEAT_SECONDS = 3.0
_BEATS_MISSED_WHEN_DEAD = 8
_LOOKS_PER_BEAT = 4
# The start of one process is reckoned a little differently from one look to the next.
_SAME_START_SECONDS = 2
_RACE_LOST = (errno.EEXIST, errno.EBUSY, errno.EINVAL)  # s3fs gives the last two for 409 and 412

# What a lock's file says of its owner: `host`, `pid`, `id`, `started`, and the time of its `beat`.
# The file may be damaged, so any of them may be absent.
Owner: TypeAlias = dict[str, Any]


class Lock:
    """A file that names its owner, who rewrites it every few seconds.

    An owner on this host is looked up among the processes. One elsewhere is watched for a
    heartbeat, which needs no agreement between clocks.
    """

    def __init__(self, file: Location) -> None:
        """Prepare a lock that ``file`` will hold, without taking it yet.

        The heartbeat will rewrite the file to show that it lives.
        """
        self.file = file
        process = psutil.Process()
        self.this_process: Owner = {
            "host": socket.gethostname(),
            "pid": process.pid,
            "id": uuid.uuid4().hex,
            "started": process.create_time(),
        }
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat_until_released, daemon=True)

    def acquire(self, folder: Location) -> None:
        """Take the lock, or raise an error that says who is using ``folder``.

        A holder is what the lock's file says of the process that has it.
        """
        holder = self.file.read_json()
        if holder is not None:
            if self._has_died(holder):
                self._remove_dead_lock(holder, folder)
            present_holder = self.file.read_json()
            if present_holder is not None:
                raise _in_use(folder, present_holder)
        self._try_to_create()
        if not self._is_mine():
            raise _in_use(folder, self.file.read_json() or {})
        self._heartbeat.start()

    def _try_to_create(self) -> None:
        """Create the lock's file. It is no error if a rival has just done so first."""
        try:
            self.file.create(self._content())
        except OSError as error:
            if self.file.is_local and error.errno in DISK_FULL:
                self.file.remove()  # it was made, and left empty
            if self.file.read_json() is None and error.errno not in _RACE_LOST:
                raise

    def _remove_dead_lock(self, holder: Owner, folder: Location) -> None:
        """Remove the lock of ``folder`` if it still names this dead holder."""
        # Without a second lock, a slow run could remove the lock that a quick one has just taken.
        removal_lock = Lock(Location(f"{self.file.path}.next", self.file.fs))
        removal_lock.acquire(folder)
        try:
            if self.file.read_json() == holder:
                self.file.remove()
        finally:
            removal_lock.release()

    def release(self) -> None:
        """Stop the heartbeat, and remove the file unless another run has taken it over."""
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        if self._is_mine():
            self.file.remove()

    def _beat_until_released(self) -> None:
        """Rewrite the file at each beat, so that other hosts see that its owner lives."""
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):  # the run itself reports a full disk
                if self._is_mine():
                    self.file.write(self._content(), durable=False)

    def _content(self) -> bytes:
        """Return what the file is to hold: its owner and the present time, as JSON."""
        return json.dumps({**self.this_process, "beat": time.time()}).encode()

    def _is_mine(self) -> bool:
        """Tell whether the lock's file names this very lock as its holder."""
        holder = self.file.read_json() or {}
        return holder.get("id") == self.this_process["id"]

    def _has_died(self, holder: Owner) -> bool:
        """Tell whether the holder has gone and left its lock behind.

        One on another host is dead if it stops rewriting the file, which is its heartbeat.
        """
        if holder.get("host") == self.this_process["host"]:
            return not _is_running(holder)
        for _ in range(_LOOKS_PER_BEAT * _BEATS_MISSED_WHEN_DEAD):
            time.sleep(BEAT_SECONDS / _LOOKS_PER_BEAT)
            if self.file.read_json() != holder:  # it has beaten, or let go
                return False
        return True


def _is_running(holder: Owner) -> bool:
    """Tell whether a lock's holder on this host still runs. A later process may have its number."""
    try:
        process = psutil.Process(holder["pid"])
        is_same_process = abs(process.create_time() - holder["started"]) < _SAME_START_SECONDS
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _in_use(folder: Location, holder: Owner) -> PatchimpError:
    """Return the error for a folder whose lock another run holds."""
    return PatchimpError(
        f"{folder} is in use by another run (process {holder.get('pid', '?')} on "
        f"{holder.get('host', 'an unknown host')}). Wait for it, stop it, or choose another `out`."
    )
