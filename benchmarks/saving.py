"""What saving costs a job that trains the ctr workload, in one process.

A background save's pause is less than steps differ by, so it is timed in the checkpoint manager. The
release's is that of a step that saves, less another step's.
The large table needs 12 GB of memory, and as much room in `TMPDIR`.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import revisions
from benchmarks.ctr import workload
from benchmarks.harness import Row, anonymous_megabytes

EVERY, UNDISTURBED = 40, 15
ROW_BYTES = 2 * 4 * workload.WIDTH  # With Adagrad's sum.


def run() -> list[Row]:
    old = _in_process(workload.ROWS, **revisions.environment())
    full = _in_process(workload.ROWS, "background")
    small, large = (_in_process(times * workload.ROWS, "background", "incremental") for times in (1, 10))
    table, changed = workload.ROWS * ROW_BYTES / 1e6, "the changed rows and their state"
    rows = [
        ("The pause for a background save of 1 GB", full["pause"], "ms", "the release", old["pause"]),
        ("The pause at 10 GB, incremental", large["pause"], "ms", "the same at 1 GB", small["pause"]),
        ("A step while 1 GB is written", full["during"], "ms", "another step", full["step"]),
        ("Extra memory while 1 GB is written", full["memory"], "MB", "a copy", table),
        (f"An incremental save of {EVERY} steps", small["saved"], "MB", changed, small["changed"]),
    ]
    return [Row(*row, lower_is_better=True) for row in rows]


def _in_process(rows: int, *ways: str, **environment: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, folder, str(rows), *ways]
        return json.loads(subprocess.check_output(command, cwd=revisions.ROOT, env=os.environ | environment))


def measure(folder: str, rows: int, ways: list[str]) -> dict[str, float]:
    """Trains through several saves. Of incremental ones only the first is full, so more can be afforded."""
    import jax.numpy as jnp

    import splitstep as ss
    from benchmarks.ctr import jax_model

    def init(key):  # Drawing the large table would take longer than all the rest.
        return jax_model.init(key, rows) | {
            "tables": [jnp.full((rows, workload.WIDTH), workload.TABLE_SCALE)]
        }

    def timed(manager) -> None:
        start = time.perf_counter()
        after_step(manager)
        pauses.append(1e3 * (time.perf_counter() - start))

    revisions.check_import()
    pauses: list[float] = []
    if ways:
        from splitstep._engine.checkpoints import CheckpointManager

        after_step, CheckpointManager.after_step = CheckpointManager.after_step, timed
    batches = list(
        itertools.islice(
            workload.batches(rows=rows), (8 if "incremental" in ways else 5 if ways else 3) * EVERY
        )
    )
    checkpoint = ss.Checkpoint(folder, EVERY, keep=1, **dict.fromkeys(ways, True))
    milliseconds: dict[str, list[float]] = {"pause": [], "during": [], "step": []}
    memory = []
    with ss.Trainer(jax_model.loss_fn, jax_model.adagrad(), init, checkpoint=checkpoint) as trainer:
        for step, batch in enumerate(batches, start=1):
            for writer in _writers() if step % EVERY == EVERY - UNDISTURBED else ():
                writer.join()  # So that every save is made when it is due.
            kind = "during" if _writers() else "step" if step % EVERY else "pause"
            start = time.perf_counter()
            trainer.step(batch)
            milliseconds[kind].append(1e3 * (time.perf_counter() - start))
            if step >= EVERY - 1:
                memory.append(anonymous_megabytes())
    medians = {kind: statistics.median(times or [0]) for kind, times in milliseconds.items()}
    files = filter(Path.is_file, max(Path(folder).iterdir()).rglob("*"))
    return medians | {
        "pause": statistics.median(pauses[EVERY - 1 :: EVERY])
        if ways
        else medians["pause"] - medians["step"],
        "memory": max(memory) - memory[0],
        "saved": sum(file.stat().st_size for file in files) / 1e6,
        "changed": len(np.unique([batch["ids"] for batch in batches[-EVERY:]])) * ROW_BYTES / 1e6,
    }


def _writers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == "splitstep-save"]


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3:])))
