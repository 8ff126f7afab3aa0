"""The life of one checkpoint's folder: begun, committed, replaced, removed.

A folder holds a manifest and the group of arrays that it names. A save fills a new group beside the old
one, and publishing its manifest is the commit. Empty files in a group mark its state. So a checkpoint that
lost its manifest is told from the remains of a save, and is not cleared away with them. Nothing is ever
deleted but manifests and groups.
"""

import os
import re
import uuid
from contextlib import suppress

from splitstep._checkpoint import contents
from splitstep._checkpoint.contents import FILE_NAME, GROUP_NAME, STEP_NAME, Contents
from splitstep._checkpoint.errors import CheckpointError, DamagedError, MissingError, damaged, storage_errors
from splitstep._checkpoint.storage import LocalPath, Location

AnyPath = str | os.PathLike[str] | Location

BEGUN = "begun"  # Made with the group. What a writer adds after a group's removal lacks it.
PENDING = "pending"  # The marker of a save in progress. Removing it revokes the save.
DISCARDED = "discarded"  # The marker of a group that is being removed.
SET_ASIDE = "set-aside"  # The marker of a group whose manifest has moved.
_MARK_NAME = re.compile(r"\.splitstep-mark-[0-9a-f]{32}")
_URL = re.compile(r"(\w+):/+(.*)", re.DOTALL)  # `Path` leaves a URL one slash.
_LONGEST_INNER_PATH = 128  # From a series' folder to any file in it.


def locate(path: AnyPath) -> Location:
    """Returns the absolute form of a user's path, which means the same in every process."""
    if isinstance(path, Location):
        return path
    text = os.fsdecode(path)
    if text and not (url := _URL.fullmatch(text)):
        return LocalPath(os.path.realpath(os.path.expanduser(text)))
    names = list(filter(None, url[2].split("/"))) if text and url and url[1] in ("s3", "gs") else []
    if not names or {".", ".."} & set(names) or not text.isprintable():
        raise ValueError(
            f"A checkpoint's path must name a folder, or be like s3://bucket/name or gs://bucket/name, "
            f"not {text!r}."
        )
    from splitstep._checkpoint.object_store import ObjectPath  # TensorStore is slow to load.

    return ObjectPath(f"{text[:2]}://{'/'.join(names)}")


def read_contents(folder: Location) -> Contents:
    """Reads a folder's manifest. Raises `MissingError` or `DamagedError` if it has no sound one."""
    with storage_errors("read the checkpoint", folder):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return contents.decode((folder / FILE_NAME).read(contents.MAX_BYTES), folder)
        if any(map(is_finished, groups(folder))) and not (folder / FILE_NAME).is_file():
            raise damaged(folder, f"{FILE_NAME} is missing")
        if groups(folder):
            reason = "a save began there but did not finish"
        elif folder.names() or (folder.has_folders and os.path.isdir(folder.text)):
            reason = f"the folder has no {FILE_NAME}"
        else:
            reason = "it is not a folder" if folder.is_file() else "no such folder"
    raise MissingError(f"There is no checkpoint at {folder}: {reason}.")


def sound_contents(folder: Location) -> Contents | None:
    """Reads a folder's manifest if it has a sound one. One of a newer format is an error."""
    with suppress(DamagedError, MissingError):
        return read_contents(folder)
    return None


def current_group(folder: Location) -> str | None:
    found = sound_contents(folder)
    return found.group if found else None


def was_committed(folder: Location) -> bool:
    """Whether a folder holds a checkpoint, damaged or not."""
    return (folder / FILE_NAME).is_file() or any(map(is_finished, groups(folder)))


def groups(folder: Location) -> list[Location]:
    return [folder / name for name in folder.names() if GROUP_NAME.fullmatch(name)]


def is_finished(group: Location) -> bool:
    """Whether a group's own files say that it was committed, and is still its folder's checkpoint."""
    names = group.names()
    begun = BEGUN in names and len(names) > 1
    of_format_1 = any(name.isdigit() for name in names)  # Its arrays are numbered folders.
    return (begun or of_format_1) and {PENDING, DISCARDED, SET_ASIDE}.isdisjoint(names)


def committed_groups(folder: Location) -> list[Location]:
    """Returns the group that a folder's manifest names, and any other that a manifest once did."""
    found = groups(folder)
    current = current_group(folder) if found else None
    return [group for group in found if group.name == current or is_finished(group)]


def start_group(folder: Location) -> Location:
    """Makes an empty group for a save, and clears away earlier saves that did not finish."""
    _require_room_for_names(folder.parent if STEP_NAME.fullmatch(folder.name) else folder)
    if was_committed(folder):
        sound_contents(folder)  # Refuses a newer format, whose files we would not know.
    elif folder.is_file():
        raise CheckpointError(f"Refusing to save to {folder}: it is a file.")
    elif foreign := [
        n for n in folder.names() if not _MARK_NAME.fullmatch(n) and not GROUP_NAME.fullmatch(n)
    ]:
        raise CheckpointError(
            f"Refusing to save to {folder}: it is not a checkpoint, and holds {min(foreign)!r}. "
            "Choose a new or empty folder."
        )
    remove_remains(folder)
    group = folder / f"arrays-{uuid.uuid4().hex}"
    try:
        group.make_folder()
        (group / PENDING).touch()
        (group / BEGUN).touch()
        group.sync()
    except OSError:
        abandon_group(group)
        raise
    return group


def require_pending(group: Location) -> None:
    """Raises unless this host sees the save in progress."""
    (group / PENDING).revalidate()
    if not (group / PENDING).is_file():
        raise _revoked(group)


def publish_group(group: Location, manifest: bytes) -> None:
    """Makes `manifest` that of the group's folder, and removes the arrays that it replaces."""
    folder = group.parent
    replaced = [old for old in committed_groups(folder) if SET_ASIDE not in old.names()]
    try:
        (group / PENDING).publish(manifest, folder / FILE_NAME)
    except FileNotFoundError as error:
        abandon_group(group)
        raise _revoked(group) from error
    except OSError:
        if group.has_folders:  # An object store may yet carry out a request that failed, so the arrays stay.
            abandon_group(group)
        raise
    for old in replaced:
        with suppress(OSError):  # The save is done, and the next one tries again.
            remove_group(old)


def abandon_group(group: Location) -> None:
    """Removes a group unless it was committed, and its folder if that is then empty. Never raises."""
    with suppress(OSError, CheckpointError):  # The caller has a better error to report.
        if not (group / SET_ASIDE).is_file():
            remove_group(group)
            group.parent.remove_if_empty()


def remove_remains(folder: Location) -> None:
    """Removes what killed or failed saves left in a folder."""
    found = groups(folder)
    current = current_group(folder) if found else None
    for group in found:
        if group.name == current or SET_ASIDE in (names := group.names()):
            continue
        if is_finished(group):
            # It was replaced. But an object store's commit may yet be undone, which brings it back.
            needless = bool(current) and folder.has_folders
        else:
            damaged_manifest = not current and (folder / FILE_NAME).is_file()  # It may name this group.
            needless = not damaged_manifest or PENDING in names or DISCARDED in names
        if needless:
            remove_group(group)


def remove_group(group: Location) -> None:
    """Removes a group, unless its folder's manifest names it."""
    if group.name == current_group(group.parent):
        return
    _mark_discarded(group)
    (group / PENDING).remove()
    # Another job may have committed it a moment ago. From here on it cannot, so this look is final.
    if group.name != current_group(group.parent):
        for name in set(group.names()) - {DISCARDED}:
            (group / name).remove()
    (group / DISCARDED).remove()
    group.remove_if_empty()


def remove_checkpoint(folder: Location) -> None:
    committed = list(filter(is_finished, groups(folder)))
    for group in committed:
        _mark_discarded(group)
    (folder / FILE_NAME).remove()
    for group in committed:
        remove_group(group)
    remove_remains(folder)


def mark(root: AnyPath) -> Location:
    """Puts a file in `root`, for the other hosts to look for."""
    token = locate(root) / f".splitstep-mark-{uuid.uuid4().hex}"
    with storage_errors("write checkpoints to", token.parent):
        _require_room_for_names(token.parent)
        token.parent.make_folder()
        token.write(b"")
    return token


def visible(file: Location) -> bool:
    """Whether this host sees a file that another may have made a moment ago."""
    try:
        file.revalidate()
        return file.is_file()
    except OSError:
        return False


def unmark(token: Location) -> None:
    with storage_errors("write checkpoints to", token.parent):
        token.remove()


def _mark_discarded(group: Location) -> None:
    try:
        (group / DISCARDED).touch()
    except OSError:  # A disk that is too full for this is where removing matters most.
        (group / BEGUN).remove()


def _require_room_for_names(folder: Location) -> None:
    most = (os.pathconf("/", "PC_PATH_MAX") if folder.has_folders else 1024) - _LONGEST_INNER_PATH
    if len(os.fsencode(folder.text)) > most:
        raise CheckpointError(f"Refusing to save to {folder}: its path is over {most:,} bytes long.")


def _revoked(group: Location) -> CheckpointError:
    return CheckpointError(
        f"Cannot find the save in progress at {group.parent}. Either this host does not share that "
        "folder with the others, or another job is saving to it."
    )
