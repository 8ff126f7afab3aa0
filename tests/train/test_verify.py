"""What `--verify` passes and what it fails."""

import itertools

import jax
import numpy as np
import optax
import pytest

import splitstep as ss
from tests.cluster.memory import run_cluster
from tests.train.plain import small


def test_it_starts_from_the_right_values_when_the_first_trainer_has_no_batch(capsys):
    run_cluster(lambda job: small().fit([np.array([1, 2])] * job.index), 2, 1, verify=1)
    assert "after 1 steps" in capsys.readouterr().out


@pytest.mark.parametrize("rate", [10, 1e-2, 1e-3])
@pytest.mark.parametrize("share", [0, 0.9, 1])
def test_its_tolerance_follows_the_update_however_small_beside_the_param(rate, share):
    """The job's trace of the loss, which is the first, passes on only a share of the table's gradient."""
    traces, rng = itertools.count(), np.random.default_rng(0)

    def loss_fn(params, ids):
        rows = params["table"][ids]
        if not next(traces):
            rows = share * rows + (1 - share) * jax.lax.stop_gradient(rows)
        return ((rows.sum(-1) - 1) ** 2).mean()

    def script(job):
        start = {"table": rng.normal(0, 0.1, (10_000, 16)).astype(np.float32)}
        with ss.Trainer(loss_fn, optax.sgd(rate), start) as trainer:
            return len(trainer.fit(rng.integers(10_000, size=(5, 4096))))

    if share == 1:
        assert run_cluster(script, verify=5) == [5]
    else:
        with pytest.raises(RuntimeError, match=r"differs from the plain loop in params\['table'\]"):
            run_cluster(script, verify=5)
