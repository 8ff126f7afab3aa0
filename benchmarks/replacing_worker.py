"""The job that `benchmarks.replacing` strikes. It prints when each step ends, and waits once for the blow."""

import sys
import time
from functools import partial

import splitstep as ss
from benchmarks.ctr import jax_model, workload


def main():
    rows, steps, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    checkpoint = ss.Checkpoint(folder, every=steps) if folder else None
    init = partial(jax_model.init, rows=rows)
    with ss.Trainer(jax_model.loss_fn, jax_model.adagrad(), init, checkpoint=checkpoint) as trainer:
        for batch in workload.batches(rows=rows):
            trainer.step(batch)
            print("step", time.time())
            if trainer.step_count == steps:
                print("saved")
                input()


if __name__ == "__main__":
    main()
