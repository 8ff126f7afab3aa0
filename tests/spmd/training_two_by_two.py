"""The script of a job with two trainers of two devices, and two servers. It prints what passed."""

import warnings
from unittest import mock

import jax
import numpy as np
import optax

import splitstep as ss
from splitstep._cluster.context import current_context
from splitstep._jax import frontend
from splitstep.testing import assert_close, default_dtype
from tests.jobs import HALF_WRITTEN
from tests.spmd import models
from tests.spmd.models import Plain, batch_of, whole

STRATEGIES = [ss.AllReduce(), ss.Servers(), ss.Hybrid()]
# Each trainer's batch size in each round. With none it has joined, and with 0 all its examples are masked.
ROUNDS = [(5, 4), (5, 4), (0, 4), (5, 4), (None, 4), (None, 4)]
job = ss.job()


def batch_in(number, trainer, size):
    batch = batch_of(2 * number + trainer, size or ROUNDS[0][trainer])
    return batch | {"mask": batch["mask"] & bool(size)}


def follows_the_plain_loop(strategy, optimizer, plain):
    """The plain loop's history, through a join, and then one round more."""
    with ss.Trainer(
        models.contrastive,
        optimizer,
        models.init_model,
        strategy=strategy,
        state=models.init_statistics,
        weight=models.unmasked,
        has_aux=True,
    ) as trainer:
        for number, (sizes, loss, auxes) in enumerate(plain.history):
            if number == len(ROUNDS):
                trainer.join()
            if (size := sizes[job.index]) is not None:
                found = trainer.step(batch_in(number, job.index, size), jax.random.key(number + job.index))
                assert_close(found[0], loss)
                if size:
                    assert_close(found[1], auxes[job.index])
        assert trainer.step_count == len(plain.history)
        assert trainer.plan.tables == ["['table']"]
        assert_close(whole(trainer), plain.whole())
        assert_close(*job.all_gather(jax.device_get(whole(trainer))), rtol=0, atol=0)
        if job.index:
            batch = batch_of(0, 5)
            expected = models.predict(plain.params, plain.statistics, batch)
            assert_close(trainer.apply(models.predict, batch), expected)


def trained_plainly(optimizer):
    plain = Plain(optimizer)
    plain.history = []
    for number, sizes in enumerate([*ROUNDS, ROUNDS[0]]):
        members = [trainer for trainer, size in enumerate(sizes) if size]
        batches = [batch_in(number, trainer, sizes[trainer]) for trainer in members]
        loss, auxes = plain.step(batches, [jax.random.key(number + trainer) for trainer in members])
        plain.history.append((sizes, loss, dict(zip(members, auxes, strict=True))))
    return plain


@default_dtype("float64")
def main():
    assert (ss.replicas().local, ss.replicas().total) == (2, 4)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adagrad(0.1))
    plain = trained_plainly(optimizer)
    mailbox = current_context().mailbox
    frontend.MOST_TRAINERS_BY_RPC = 0  # As on GPUs, and among many trainers.
    for strategy in STRATEGIES:
        with (
            mock.patch.object(frontend, "all_reduce", wraps=frontend.all_reduce) as sums,
            mock.patch.object(mailbox, "exchange", wraps=mailbox.exchange) as gathers,
        ):
            follows_the_plain_loop(strategy, optimizer, plain)
        sent = [array for call in sums.call_args_list for array in call.args[1]]
        sent += [rows.values for call in gathers.call_args_list for rows in call.args[0][0][1].values()]
        print(type(strategy).__name__, sums.call_count, gathers.call_count)
        assert all(np.size(array) <= 2 * models.WIDTH * models.HIDDEN for array in sent)


if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", HALF_WRITTEN)
    main()
