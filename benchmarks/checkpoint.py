"""A `Trainer` saving and restoring the ctr table, beside a plain file of the same bytes and the release.

Both sides write durably, and read into memory that they already have. The files go where `TMPDIR` says.
A Trainer that has been trained reads twice: it checks every byte before it overwrites any.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import optax

import splitstep as ss
from benchmarks.ctr import workload
from benchmarks.harness import Row, interleave
from benchmarks.revisions import RELEASED, turns_at_release

SHAPE = (workload.ROWS, workload.WIDTH)
GIGABYTES = 4 * workload.ROWS * workload.WIDTH / 1e9
SAVE, WRITE = "Save 512 MB", "write"


def make_trainer(seed: int) -> ss.Trainer:
    def init(key):
        return jax.random.uniform(key, SHAPE)

    return ss.Trainer(lambda table, ids: table[ids].mean(), optax.sgd(0.1), init, seed=seed)


@contextlib.contextmanager
def turns() -> Iterator[dict[str, Callable[[], float]]]:
    """Timers in GB/s, by name. Those that save must run before those that restore."""
    with tempfile.TemporaryDirectory() as scratch, make_trainer(0) as trained:
        plain, ours = Path(scratch, "plain"), Path(scratch, "ours")
        trained.step(np.arange(8))
        table = np.array(trained.params())

        def write() -> None:
            plain.mkdir()
            with open(plain / "table", "wb") as file:
                file.write(table)
                file.flush()
                os.fsync(file.fileno())

        def read() -> None:
            with open(plain / "table", "rb") as file:
                file.readinto(table)

        def restore_at_start(prepare: Callable[[Path], None]) -> float:
            with make_trainer(1) as new:
                speed = _speed(prepare, ours, lambda: new.restore(ours))
                if not np.array_equal(new.params(), table):
                    raise RuntimeError("Other values were restored than were saved.")
            return speed

        timers = {
            SAVE: lambda: _speed(shutil.rmtree, ours, lambda: trained.save(ours)),
            WRITE: lambda: _speed(shutil.rmtree, plain, write),
        }
        for source, prepare in {"disk": _evict, "the page cache": lambda _: None}.items():
            timers |= {
                f"Restore from {source}, at the start": lambda p=prepare: restore_at_start(p),
                f"Restore from {source}, after training": lambda p=prepare: _speed(
                    p, ours, lambda: trained.restore(ours)
                ),
                source: lambda p=prepare: _speed(p, plain, read),
            }
        yield timers


def run(rounds: int = 9) -> list[Row]:
    with turns() as timers, turns_at_release("benchmarks.checkpoint") as released:

        def compare(cases: list[str], plain: str, peer: str) -> list[Row]:
            old = {f"{case}, released": functools.partial(released, case) for case in cases}
            speeds = interleave({name: timers[name] for name in [*cases, plain]} | old, rounds)
            return [
                Row(case, speeds[case], "GB/s", label, speeds[name])
                for case in cases
                for label, name in ((peer, plain), (RELEASED, f"{case}, released"))
            ]

        rows = compare([SAVE], WRITE, "one file, write and fsync")
        for source in ("disk", "the page cache"):
            cases = [f"Restore from {source}, {when}" for when in ("at the start", "after training")]
            rows += compare(cases, source, "one file, read")
        return rows


def _speed(prepare: Callable[[Path], None], folder: Path, call: Callable[[], None]) -> float:
    if folder.exists():
        prepare(folder)
    start = time.perf_counter()
    call()
    return GIGABYTES / (time.perf_counter() - start)


def _evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
