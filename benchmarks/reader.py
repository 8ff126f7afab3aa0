"""`Reader.rows` of 1,000 random ids of the ctr table, beside a NumPy memory map of the same values.

Both files are in the page cache, and every call has new ids. Memory is that which the system cannot take
back: mapped pages belong to the page cache, for both sides.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

import splitstep as ss
from benchmarks import revisions
from benchmarks.ctr import workload
from benchmarks.harness import Row, anonymous_megabytes, interleave, seconds_per_call

IDS, TABLE, EVERY = 1000, "tables/0", 16
# The optimizer, the count of saves in the chain, and the servers that saved.
CASES = {
    "one full save": ("adagrad", 1, 0),
    "saved by 2 servers": ("adagrad", 1, 2),
    "a chain of 8 saves by 2 servers": ("adagrad", 8, 2),
    "caught up under Adam": ("adam", 1, 0),
}


def run() -> list[Row]:
    found, memory = [], []
    for case, settings in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            _train(f"{folder}/run", *settings, workload.ROWS)
            found.append(_race(folder, case))
            memory = memory or [float(_output("-m", __name__, "memory", f"{folder}/run", workload.ROWS))]
    with tempfile.TemporaryDirectory() as folder:
        _train(folder, "adagrad", 1, 0, workload.ROWS // 10)
        tenth = float(_output("-m", __name__, "memory", folder, workload.ROWS // 10))
    return [*found, Row("A reading process's memory", memory[0], "MB", "a tenth of the rows", tenth, True)]


def _race(folder: str, case: str) -> Row:
    np.save(f"{folder}/table.npy", ss.load(f"{folder}/run")["['tables'][0]"])
    mapped, reader = np.load(f"{folder}/table.npy", mmap_mode="r"), ss.Reader(f"{folder}/run")
    batches = np.random.default_rng(0).integers(workload.ROWS, size=(2000, IDS))
    if not all(np.array_equal(reader.rows(TABLE, ids), mapped[ids]) for ids in batches):
        raise RuntimeError("The Reader gave other rows than were saved.")
    ids = itertools.cycle(batches)
    calls = {"ours": lambda: reader.rows(TABLE, next(ids)), "map": lambda: mapped[next(ids)]}
    seconds = interleave({name: partial(seconds_per_call, call, 0.2) for name, call in calls.items()})
    return Row(f"1,000 rows, {case}", 1e6 * seconds["ours"], "µs", "a memory map", 1e6 * seconds["map"], True)


def _train(folder: str, optimizer: str, saves: int, servers: int, rows: int) -> None:
    launcher = ["-m", "splitstep", "run", "--servers", servers] if servers else []
    _output(*launcher, "-m", __name__, "train", folder, rows, optimizer, saves)


def _output(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=revisions.ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(folder: str, rows: int, optimizer: str, saves: str) -> None:
    import optax

    from benchmarks.ctr import jax_model

    rule = optax.adam(1e-3) if optimizer == "adam" else jax_model.adagrad()
    checkpoint = ss.Checkpoint(folder, EVERY, incremental=True)
    with ss.Trainer(
        jax_model.loss_fn, rule, partial(jax_model.init, rows=rows), checkpoint=checkpoint
    ) as trainer:
        trainer.fit(itertools.islice(workload.batches(rows=rows), int(saves) * EVERY))


def memory(folder: str, rows: int) -> None:
    reader, rng = ss.Reader(folder), np.random.default_rng(0)
    for _ in range(2000):
        reader.rows(TABLE, rng.integers(rows, size=IDS))
    print(anonymous_megabytes())


if __name__ == "__main__":
    {"train": train, "memory": memory}[sys.argv[1]](sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
