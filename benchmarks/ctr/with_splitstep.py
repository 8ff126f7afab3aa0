"""The ctr workload in splitstep. Run it with `python` or `splitstep run`."""

import argparse
import itertools
from functools import partial

import optax

import splitstep as ss
from benchmarks.ctr import jax_model, workload
from benchmarks.ctr.turns import take_turns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=workload.ROWS, help="in all the tables together")
    parser.add_argument("--tables", type=int, default=1, choices=[1, workload.IDS])
    parser.add_argument("--keyed", choices=["stored", "new"], help="with a random 64-bit key for each row")
    parser.add_argument("--asynchronous", action="store_true")
    parser.add_argument("--adam", choices=["exact", "lazy"], help="in place of Adagrad")
    parser.add_argument("--fit", action="store_true", help="call fit instead of step")
    options = parser.parse_args()

    rows = options.rows // options.tables
    batches = workload.batches(ss.job().index, rows, bool(options.keyed))
    with ss.Trainer(
        jax_model.loss_fn,
        optax.adam(1e-3) if options.adam else jax_model.adagrad(),
        partial(jax_model.init, rows=rows, tables=options.tables),
        strategy=ss.Servers(staleness=None) if options.asynchronous else None,
        lazy=options.adam == "lazy",
        **({"keyed": ["tables/*"]} if options.keyed else {}),  # Older revisions lack it.
    ) as trainer:
        if options.keyed == "stored":  # As a numbered table does, it starts with its rows, untrained.
            for batch in itertools.islice(batches, workload.BATCHES):
                trainer.step(batch | {"clicks": batch["clicks"] * 0 + 0.5})

        def train(steps):
            some = itertools.islice(batches, steps)
            losses = trainer.fit(some) if options.fit else [trainer.step(batch) for batch in some]
            return float(losses[-1])

        take_turns(train)


if __name__ == "__main__":
    main()
