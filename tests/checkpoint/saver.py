"""Saves that meet a fault, each in a process of its own: `python -m tests.checkpoint.saver NAME FOLDER`."""

import itertools
import os
import resource
import shutil
import sys
import threading
from pathlib import Path

from splitstep import _checkpoint as ck
from splitstep._checkpoint import columns
from tests.checkpoint.helpers import assert_same_bits, files_in, params_at, save

ROWS = 2000


def save_step(folder, step):
    """Replaces one checkpoint and adds to a series."""
    save(folder / "single", params_at(step, ROWS), stripes=2, step=step)
    save(ck.step_path(folder / "series", step), params_at(step, ROWS), stripes=2, step=step)
    ck.prune(folder / "series", keep=1)


def check(folder):
    """The steps of the checkpoint and of the newest in the series. All must be whole."""
    found = [ck.open_checkpoint(path) for path in (folder / "single", *ck.list_series(folder / "series"))]
    for saved in found:
        saved.verify()
        assert_same_bits(saved.read("params"), params_at(saved.manifest.step_count, ROWS))
    return found[0].manifest.step_count, found[1].manifest.step_count


def forever(folder):
    for step in itertools.count(max(check(folder)) + 1):
        save_step(folder, step)
        print(step, flush=True)


def snapshots(folder):
    """Copies the folder before each change that a save makes to it: all that a kill could leave."""
    live, numbers, copying = folder / "live", itertools.count(), threading.Lock()
    save_step(live, 1)

    def copy(event, args):
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        changes |= event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR))
        if changes and threading.current_thread() is threading.main_thread() and copying.acquire(False):
            shutil.copytree(live, folder / f"moment-{next(numbers):03d}")
            copying.release()

    sys.addaudithook(copy)
    save_step(live, 2)
    copying.acquire()


def fail_until_there_is_room(folder, give_room, amounts, words):
    before = files_in(folder / "single")
    for failures, amount in enumerate(amounts):
        give_room(amount)
        try:
            save(folder / "single", params_at(2, ROWS), stripes=2, step=2, extra=({"text": "x" * 20_000},))
        except ck.CheckpointError as error:
            assert isinstance(error, OSError) and words in str(error), error
            assert check(folder) == (1, 1)
            assert files_in(folder / "single") == before
        else:
            assert check(folder) == (2, 1)
            return print(failures)


def full_disk(folder):
    """`folder` is a small file system. It fills up at each page of the save in turn."""
    save_step(folder, 1)
    free = shutil.disk_usage(folder).free

    def give_room(size):
        (folder / "ballast").write_bytes(bytes(free - size))

    fail_until_there_is_room(folder, give_room, range(0, free, resource.getpagesize()), "No space left")


def size_limit(folder):
    save_step(folder, 1)

    def give_room(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    fail_until_there_is_room(folder, give_room, [0, 100, 10_000, 100_000], "File too large")


if __name__ == "__main__":
    columns.CHUNK_BYTES = 8192
    globals()[sys.argv[1]](ck.locate(sys.argv[2]) if "://" in sys.argv[2] else Path(sys.argv[2]))
