"""Mistakes that end a job, and `--verify`."""

import textwrap

import pytest

from tests.jobs import run_job

pytestmark = pytest.mark.processes

PRELUDE = """
import jax.numpy as jnp, numpy as np, optax, splitstep as ss, time
job, ids = ss.job(), np.array([1, 2])
def loss(params, ids):
    return (params["table"][ids] ** 2).mean()
def trainer(dtype="float32", **options):
    return ss.Trainer(loss, optax.sgd(0.1), {"a": np.ones(2), "table": np.ones((9, 2), dtype)}, **options)
"""


def run(script, *flags, **options):
    return run_job(PRELUDE + textwrap.dedent(script), *flags, **options)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "trainer(['float32', 'float16'][job.index])",
            "params['table'] is float32[9, 2] on trainer-0 and float16[9, 2] on trainer-1",
        ),
        ("job.index or trainer()", "Every trainer must construct each Trainer, but trainer-1 has joined"),
        (
            "t = trainer(); t.step(ids) if job.index else job.all_gather(0)",
            "trainer-0 is in all_gather and trainer-1 in step (Trainer 0)",
        ),
        (
            "t = trainer(timeout=1); time.sleep(600) if job.index else t.step(ids)",
            "Timed out after 1 s waiting for trainer-1 in step",
        ),
        (
            """
            try:
                with trainer() as t:
                    1 / (1 - job.index)
            except ZeroDivisionError:
                time.sleep(600)
            """,
            "trainer-1 failed with ZeroDivisionError",
        ),
    ],
    ids=["different models", "not constructed", "out of step", "absent", "exception caught outside"],
)
def test_a_mistake_ends_the_job_and_is_named(script, message):
    result = run(script, "--trainers", 2, check=False)
    assert result.code == 1 and message in result.messages[-1], result.output


def test_an_error_in_a_servers_update_reaches_every_trainer(tmp_path):
    script = """
    import sys
    from pathlib import Path
    from splitstep._cluster.context import current_context
    from splitstep._cluster.errors import JobError
    from tests.jobs import wait_until
    def sabotage():
        from splitstep._jax.rule import OptaxRule
        def apply(*args):
            raise FloatingPointError("in the update")
        OptaxRule.apply = apply
    t = trainer()
    agent = current_context().transport.agent
    agent.rpc_sync("server-0", (lambda: lambda f=sabotage.__code__: exec(f, {}))())
    try:
        t.step(ids)
        t.params()
    except (FloatingPointError, JobError) as error:  # The slower may hear of it from the other.
        print(type(error).__name__, str(error).splitlines()[0])
    folder = Path(sys.argv[1])
    (folder / str(ss.job().index)).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 2)  # The first to leave ends the job.
    """
    result = run(script, "--trainers", 2, "--servers", 1, args=[tmp_path], check=False)
    told = [result.lines(f"trainer-{t}")[0] for t in (0, 1)]
    assert result.code and "FloatingPointError in the update" in told, result.output
    assert all("FloatingPointError" in line and "in the update" in line for line in told), result.output


def test_geo_hands_in_its_changes_when_a_script_just_ends():
    script = """
    t = trainer(strategy=ss.Geo(every=100))
    if job.index:
        t.step(ids)
    else:
        t.join()
        print(t.params()["table"][1, 0])
    """
    assert float(*run(script, "--trainers", 2, "--servers", 1).lines()) == pytest.approx(1 - 0.05 / 2)


def test_a_peer_that_is_ahead_makes_no_rpc_thread_import_splitstep():
    """That import could deadlock with the script's own, which Python reports as an ImportError."""
    script = """
    import sys, threading
    class Watcher:
        def find_spec(name, *_):
            if name.startswith("splitstep") and threading.current_thread() is not threading.main_thread():
                print("imported", name)
    sys.meta_path.insert(0, Watcher)
    time.sleep(0 if job.index else 3)
    trainer().step(ids)
    print("stepped")
    """
    assert run(script, "--trainers", 2).lines() == ["stepped"]


VERIFIED = """
import jax
from tests.train import plain
def with_state(params, state, batch, key):
    noise = jax.random.normal(key, ())
    loss = plain.loss_fn(params, batch) * state + noise * params["shift"]
    return loss, state * 0.9 + batch["y"].mean() ** 2
with ss.Trainer(with_state, plain.staircase(), plain.init, state=1.0) as t:
    for step in range(4):
        t.step(job.shard(plain.batch_of(step)), t.key())
"""


def test_verify_prints_each_params_difference():
    heading, *lines = run(VERIFIED, "--trainers", 2, "--servers", 2, "--verify", 3).lines()
    assert "after 3 steps" in heading
    assert [line.split()[0] for line in lines] == [
        f"params['{n}']" for n in ("bias", "hidden", "out", "shift", "table")
    ]
    assert all(float(line.split()[1]) < 1e-5 for line in lines)


def test_verify_fails_a_job_that_differs_also_if_it_ends_early():
    wrong = "from splitstep._jax.rule import OptaxRule; OptaxRule.apply = lambda *args: None\n"
    result = run(wrong + VERIFIED, "--verify", 100, check=False)
    assert result.code == 1 and "differs from the plain loop in params['bias']" in result.messages[-1]
