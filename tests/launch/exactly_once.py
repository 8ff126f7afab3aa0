"""A script for tests: an asynchronous job in which each batch adds 1 to a row of its own."""

import numpy as np
import optax
from paced import checkpoint, options, steps_from

import splitstep as ss

job = ss.job()
with ss.Trainer(
    lambda params, ids: -(params["table"][ids].sum() + params["total"]),
    optax.sgd(1.0),
    {"table": np.zeros((job.trainers * options.steps, 1), np.float32), "total": np.float32(0)},
    strategy=ss.Servers(staleness=options.staleness),
    combine="sum",
    keyed={"table": ss.Keyed(std=0.0)} if options.keyed else None,
    checkpoint=checkpoint,
) as trainer:
    for step in steps_from(trainer.extra.get("done", 0)):
        trainer.extra["done"] = step + 1
        trainer.step(np.array([job.index * options.steps + step]))
        print(f"step {step + 1} done")
    trainer.join()
    params = trainer.params()
    rows = params["table"].values if options.keyed else params["table"]
    print(f"final {np.unique(rows).tolist()} {len(rows)} {int(params['total'])} {trainer.step_count}")
