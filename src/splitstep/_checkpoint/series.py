"""A series: the folders `step-N` under one root, and those that a roll-back has set aside.

Set-aside checkpoints are in `abandoned-1`, `abandoned-2` and so on. An object store cannot move their
arrays, so there only the manifest moves, and the arrays stay where they were under a marker.
"""

import re
from collections.abc import Iterator

from splitstep._checkpoint import folders
from splitstep._checkpoint.chain import Chain, Link
from splitstep._checkpoint.columns import VolumeFiles
from splitstep._checkpoint.contents import FILE_NAME, MAX_BYTES, STEP_NAME, Base, Contents
from splitstep._checkpoint.errors import CheckpointError, ReplacedError, damaged, storage_errors
from splitstep._checkpoint.folders import AnyPath, locate
from splitstep._checkpoint.storage import Location

_ABANDONED_NAME = re.compile(r"abandoned-([0-9]+)")


def step_path(root: AnyPath, step: int) -> Location:
    return locate(root) / f"step-{step:09d}"


def list_series(root: AnyPath) -> list[Location]:
    """Returns the checkpoints that were committed under `root`, damaged or not, newest first."""
    root = locate(root)
    with storage_errors("list the checkpoints in", root):
        if folders.was_committed(root):
            raise CheckpointError(
                f"{root} is a single checkpoint, so it cannot hold a series. Give `Checkpoint` a folder of "
                "its own, and call `restore` to start from this one."
            )
        return list(newest_first(root))


def newest_first(root: Location) -> Iterator[Location]:
    return (folder for _, folder in step_folders(root) if folders.was_committed(folder))


def step_folders(root: Location) -> list[tuple[int, Location]]:
    """Returns each step that has a folder under `root`, with that folder, newest first."""
    matches = filter(None, map(STEP_NAME.fullmatch, root.names()))
    return sorted(((int(match[1]), root / match[0]) for match in matches), key=lambda found: -found[0])


def abandoned_runs(root: Location) -> list[Location]:
    return [root / name for name in root.names() if _ABANDONED_NAME.fullmatch(name)]


def open_chain(folder: Location) -> Chain:
    """Reads the manifests of a checkpoint and of all that it builds on."""
    contents = folders.read_contents(folder)
    links = [_link(folder, contents)]
    for base in contents.bases:
        if (link := _find(locate(folder.text), base)) is None:
            if folders.read_contents(folder).group != contents.group:  # It raises if this one is gone too.
                raise ReplacedError(f"The checkpoint {folder} was replaced while it was being read.")
            raise damaged(folder, f"it builds on {base.folder}, which is missing, damaged or saved anew")
        links.append(link)
    return Chain(links)


class RollBack:
    """Sets aside, undeleted, the checkpoints of a run that the job has gone back on.

    Call `before_commit` and `after_commit` around the commit of the first save of the new run. If the job
    dies before the second has returned, a restart finds one of the two runs, whole.
    """

    def __init__(self, root: Location, after: int, new: Location) -> None:
        """Prepares to set aside the steps later than `after`. The new save goes to the folder `new`."""
        self._new = new
        with storage_errors("list the checkpoints in", root):
            self._later = [
                f for step, f in step_folders(root)[::-1] if step > after and folders.was_committed(f)
            ]
            numbers = [int(run.name.removeprefix("abandoned-")) for run in abandoned_runs(root)]
        self.target = root / f"abandoned-{max(numbers, default=0) + 1}"
        self._held: list[Location] = []

    def before_commit(self) -> None:
        """Keeps the commit from removing an abandoned checkpoint of the same step."""
        if self._new in self._later:
            with storage_errors("set aside", self._new):
                self._held = self._hold(self._new)

    def after_commit(self) -> int:
        """Moves the abandoned checkpoints, the newest last. Returns how many there were."""
        for folder in self._later:
            with storage_errors("set aside", folder):
                if folder == self._new:
                    for group in self._held if folder.has_folders else ():
                        group.move(moved := self.target / folder.name / group.name)
                        (moved / folders.SET_ASIDE).remove()
                elif folder.has_folders:
                    self.target.make_folder()
                    folder.move(self.target / folder.name)
                else:
                    self._hold(folder)
                    (folder / FILE_NAME).remove()
        return len(self._later)

    def _hold(self, folder: Location) -> list[Location]:
        """Copies a folder's manifest to where it is set aside, and marks its arrays to be left alone."""
        (self.target / folder.name).make_folder()
        if (folder / FILE_NAME).is_file():
            (self.target / folder.name / FILE_NAME).write((folder / FILE_NAME).read(MAX_BYTES))
        groups = folders.committed_groups(folder)
        for group in groups:
            (group / folders.SET_ASIDE).touch()
        return groups


def _find(folder: Location, base: Base) -> Link | None:
    """Looks for a base beside the checkpoint, and then where a roll-back may have left either of them."""
    root = folder.parent.parent if _ABANDONED_NAME.fullmatch(folder.parent.name) else folder.parent

    def places() -> Iterator[Location]:
        yield from dict.fromkeys([folder.parent, root])
        yield from abandoned_runs(root)

    for place in places():
        contents = folders.sound_contents(place / base.folder)
        if contents is not None and contents.group == base.group:
            return _link(place / base.folder, contents)
    return None


def _link(folder: Location, contents: Contents) -> Link:
    group = folder / contents.group
    if _ABANDONED_NAME.fullmatch(folder.parent.name) and not group.names():
        group = folder.parent.parent / folder.name / contents.group
    return Link(folder, contents, VolumeFiles(group))
