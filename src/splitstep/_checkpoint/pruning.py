"""Chooses which checkpoints of a series stay, and removes the others."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from splitstep._checkpoint import folders, series
from splitstep._checkpoint.contents import Base, Contents
from splitstep._checkpoint.errors import (
    CheckpointError,
    DamagedError,
    MissingError,
    StorageError,
    storage_errors,
)
from splitstep._checkpoint.reading import CheckpointReader
from splitstep._checkpoint.storage import Location


def prune(root: folders.AnyPath, keep: int | None, upto: int | None = None) -> None:
    """Removes the remains of saves, and all but the newest `keep` checkpoints of steps up to `upto`.

    Later ones are left from before a fall-back. If they counted, they would push out the good ones, as would
    those without a sound manifest or without their arrays.
    Beyond `keep` there stay: the newest with no NaN in its params, a second full checkpoint if `keep` is over
    1, and all that any of these, or a set-aside one, builds on.
    """
    if keep is not None and keep < 1:
        raise ValueError(f"keep must be at least 1, not {keep}.")
    root = folders.locate(root)
    with storage_errors("remove old checkpoints from", root):
        found: dict[Location, Contents | None] = {}  # None for a manifest that is damaged.
        candidates: list[Location] = []
        for step, folder in series.step_folders(root):
            try:
                ours = not folder.is_link() and bool(folders.groups(folder))
                if ours:
                    folders.remove_remains(folder)
                if keep is not None and folders.was_committed(folder):
                    found[folder] = folders.sound_contents(folder)
                    candidates += [folder] if not folder.is_link() and (upto is None or step <= upto) else []
                if ours:
                    folder.remove_if_empty()
            except StorageError:
                raise
            except CheckpointError:  # A newer format is not ours to remove.
                continue
        if keep is None:
            return
        old = set(candidates) - _chosen(candidates, found, keep)
        aside = dict(_set_aside(root))
        staying = [contents for folder, contents in (found | aside).items() if contents and folder not in old]
        needed = {base for contents in staying for base in contents.bases}
        needed |= {Base(folder.name, contents.group) for folder, contents in aside.items() if contents}
        for folder in filter(old.__contains__, candidates):  # Newest first, so that none outlasts its base.
            if (contents := found[folder]) is None or Base(folder.name, contents.group) not in needed:
                folders.remove_checkpoint(folder)
                folder.remove_if_empty()  # It stays if anything is left in it, such as a file of the user's.
        if not root.has_folders and not series.abandoned_runs(root):
            _remove_forsaken_arrays(root)


def newest_without_nan(checkpoints: Sequence[Location]) -> Location | None:
    """Returns the first checkpoint that has no NaN in its params. Those of format 1 must be read to tell."""
    for folder in checkpoints:
        with suppress(DamagedError, MissingError):
            reader = CheckpointReader(series.open_chain(folder))
            if not reader.contents.nan and not any(reader.params_with_nan()):
                return folder
    return None


def _chosen(
    candidates: Sequence[Location], found: dict[Location, Contents | None], keep: int
) -> set[Location]:
    sound = {f: contents for f in candidates if (contents := found[f]) and _has_arrays(f, contents)}
    chosen = {*candidates[:keep], *list(sound)[:keep]}
    if len(candidates) > keep and (clean := newest_without_nan(list(sound))):
        chosen.add(clean)
    # Were all to build on one full checkpoint, damage to it would leave nothing to fall back to.
    full = [folder for folder, contents in sound.items() if not contents.bases]
    return chosen | set(full[: min(keep, 2)])


def _has_arrays(folder: Location, contents: Contents) -> bool:
    return not contents.nbytes or bool(set((folder / contents.group).names()) - {folders.BEGUN})


def _set_aside(root: Location) -> Iterator[tuple[Location, Contents | None]]:
    for run in series.abandoned_runs(root):
        for _, folder in series.step_folders(run):
            yield folder, folders.sound_contents(folder)


def _remove_forsaken_arrays(root: Location) -> None:
    """Removes the arrays that a roll-back left in place, once the user has removed their manifests."""
    for _, folder in series.step_folders(root):
        for group in folders.groups(folder):
            if (group / folders.SET_ASIDE).is_file():
                folders.remove_group(group)
