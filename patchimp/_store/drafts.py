"""Write a store so that a failure leaves its place as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from patchimp._core.errors import PatchimpError
from patchimp._folders.folder import Folder
from patchimp._folders.folder_layout import RECORD
from patchimp._folders.location import Location, explained_writes

_REMEDY = "Then write the store again."


@dataclass(frozen=True)
class Draft:
    """Where a store is being written, and the notes to keep in its record once it is whole."""

    location: Location
    scratch: Location  # for files that the finished store does not keep
    notes: dict[str, object] = field(default_factory=dict)


@contextmanager
def draft_store(destination: Location, overwrite: bool) -> Iterator[Draft]:
    """Give a place to write a store in, which becomes the store at ``destination`` on success.

    A new store may be read from the one that it replaces, so that stays until the new is whole. The
    draft has a scratch folder too, and takes notes for the finished store's record of its files.
    """
    folder = Folder(destination, kind="store")
    check_writable(destination, overwrite)
    with folder.held(_REMEDY), explained_writes(destination, _REMEDY):
        is_replacing = check_writable(destination, overwrite)  # another writer may have just ended
        folder.remove_work(prefix="new-")
        draft_folder = (
            Folder(folder.scratch(purpose="new"), kind="store") if is_replacing else folder
        )
        draft = Draft(draft_folder.location, folder.scratch())
        try:
            draft_folder.claim(arrays=[])  # marks the folder as ours, and unfinished
            yield draft
            draft_folder.finish(**draft.notes)
            if is_replacing:
                folder.check_ours()  # the user may have put files there meanwhile
        except BaseException:
            with suppress(OSError):  # it must not hide why the writing failed
                if is_replacing:
                    folder.remove_work(prefix="new-")
                else:
                    folder.abandon()
            raise
        if is_replacing:
            _replace_store(folder, draft_folder, draft.notes)


def check_writable(destination: Location, overwrite: bool) -> bool:
    """Tell whether there is a store to replace, and refuse anything else that is in the way."""
    has_store = bool(Folder(destination, kind="store").check_ours(to_change=overwrite))
    if has_store and not overwrite:
        raise PatchimpError(f"{destination} already holds a store. Replace it with overwrite=True.")
    return has_store


def _replace_store(folder: Folder, draft_folder: Folder, notes: Mapping[str, object]) -> None:
    """Empty ``folder``, move the finished draft into it, and record it as whole.

    ``notes`` are further entries for that record, such as the channels' counts.
    """
    folder.clear()
    file_count_of_array = draft_folder.record()["files"]
    folder.claim(arrays=file_count_of_array)
    try:
        _move_files(origin=draft_folder.location, destination=folder.location)
    except BaseException:
        # A store with half its files in each place would be lost, so even a Ctrl-C has to wait.
        _move_files(origin=draft_folder.location, destination=folder.location)
        folder.finish(**notes)
        raise
    folder.finish(**notes)
    folder.remove_work(prefix="new-")  # what is left of the draft


def _move_files(origin: Location, destination: Location) -> None:
    """Move every file of a store but its record from one folder to another."""
    paths = set(origin.files()) - {RECORD}
    destination.each(lambda path: origin.child(path).hand_over(destination.child(path)), paths)
