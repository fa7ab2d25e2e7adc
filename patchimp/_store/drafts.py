"""Write a store so that a failure leaves its place as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from patchimp._core.errors import PatchimpError
from patchimp._folders.folder import Folder
from patchimp._folders.folder_layout import RECORD
from patchimp._folders.location import Location, explained_writes

_AGAIN = "Then write the store again."


@dataclass
class Draft:
    """A store being written, and the notes to keep with it once it is whole."""

    location: Location
    scratch: Location  # for files that the finished store does not keep
    notes: dict[str, Any] = field(default_factory=dict)


@contextmanager
def draft_store(target: Location, overwrite: bool) -> Iterator[Draft]:
    """Somewhere to write a store."""
    folder = Folder(target, "store")
    check_writable(target, overwrite)
    with folder.held(_AGAIN), explained_writes(target, _AGAIN):
        is_replacing = check_writable(target, overwrite)  # another writer may have just ended
        folder.remove_work("new-")
        # The new store may be read from the old, which therefore stays until the new is whole.
        new = Folder(folder.scratch("new"), "store") if is_replacing else folder
        draft = Draft(new.location, folder.scratch())
        try:
            new.claim([])
            yield draft
            new.finish(**draft.notes)
            if is_replacing:
                folder.check_ours()
        except BaseException:
            with suppress(OSError):
                folder.remove_work("new-") if is_replacing else folder.abandon()
            raise
        if is_replacing:
            folder.clear()
            _move_in(new, folder, draft.notes)


def _move_in(new: Folder, folder: Folder, notes: dict[str, Any]) -> None:
    def move() -> None:
        source, target = new.location, folder.location
        files = set(source.files()) - {RECORD}
        target.each(lambda name: source.child(name).hand_over(target.child(name)), files)

    folder.claim(new.record()["files"])
    try:
        move()
    except BaseException:  # half in each place, it would be lost to a Ctrl-C
        move()
        folder.finish(**notes)
        raise
    folder.finish(**notes)
    folder.remove_work("new-")


def check_writable(target: Location, overwrite: bool) -> bool:
    """Whether there is a store to replace. Anything else in the way is an error."""
    is_there = bool(Folder(target, "store").check_ours(to_change=overwrite))
    if is_there and not overwrite:
        raise PatchimpError(f"{target} already holds a store. Replace it with overwrite=True.")
    return is_there
