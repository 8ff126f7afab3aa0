"""The trainer's peak memory in a warm start of the ctr model with 10% more rows, beside a restore's."""

import resource
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import revisions
from benchmarks.ctr import workload
from benchmarks.harness import Row


def run() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _peak("save", folder, 0)
        for servers, layout in (0, "One process"), (2, "1 trainer + 2 servers"):
            warm, restore = (_peak(how, folder, servers) for how in ("warm", "restore"))
            rows.append(Row(f"{layout}, 10% more rows", warm, "MB", "a restore", restore, True))
    return rows


def _peak(how: str, folder: str, servers: int) -> float:
    launcher = ["-m", "splitstep", "run", "--servers", str(servers)] if servers else []
    output = subprocess.check_output(
        [sys.executable, *launcher, "-m", __name__, how, folder], cwd=revisions.ROOT
    )
    return float(output.split()[-1])


def measure(how: str, folder: str) -> float:
    import splitstep as ss
    from benchmarks.ctr import jax_model

    rows, source = workload.ROWS, None
    if how == "warm":
        rows, source = rows * 11 // 10, ss.WarmStart(folder, opt_state=True)
    init = partial(jax_model.init, rows=rows)
    with ss.Trainer(jax_model.loss_fn, jax_model.adagrad(), init, start_from=source) as trainer:
        if how != "warm":
            getattr(trainer, how)(folder)
        trainer.step(next(workload.batches()))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
