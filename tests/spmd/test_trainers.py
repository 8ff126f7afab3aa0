"""Programs that span trainers, in real jobs."""

import json
import secrets
import sys
from pathlib import Path

import pytest

from splitstep._cluster.settings import Settings
from tests.jobs import QUICK_COMPILING, run_job, start_command
from tests.rpc.cluster import free_port

pytestmark = pytest.mark.processes

CPU = {**QUICK_COMPILING, "JAX_PLATFORMS": "cpu"}
SAME_PROGRAM = "ValueError: All trainers must run the same program, but trainer-0 "


def test_two_trainers_of_two_devices():
    proxied = {**CPU, "http_proxy": "http://127.0.0.1:1", "no_proxy": "", "grpc_proxy": "http://127.0.0.1:1"}
    result = run_job(Path(__file__).with_name("two_by_two.py"), "--trainers", 2, "--devices", 2, env=proxied)
    assert "[trainer-" not in result.stderr
    for index in range(2):
        lines = result.lines(f"trainer-{index}")
        outcomes = dict(json.loads(line) for line in lines if not line.startswith("[Gloo]"))
        assert len(lines) - len(outcomes) == 1  # Gloo announces only the subset of second devices.
        assert outcomes.pop("counts") == [2, 4]
        assert outcomes.pop("one_device_each") == [3]
        assert outcomes.pop("groups") == [2, 4]
        assert outcomes.pop("ordered_effects") == [
            [2 * index + r, step] for r in range(2) for step in range(3)
        ]
        assert "local replica count is 2 and the total is 4. Each trainer" in outcomes.pop("sized_by_total")
        assert outcomes.pop("different_shapes").startswith(
            SAME_PROGRAM + "passes x as float32[3] for each replica where trainer-1 passes x as float32[4]"
        )
        assert outcomes.pop("different_dtypes").startswith(
            SAME_PROGRAM + "passes x as float32[] for each replica where trainer-1 passes x as int32[]"
        )
        assert outcomes.pop("different_closures").startswith(
            SAME_PROGRAM + "calls psum on float32[2] where trainer-1 calls psum on float32[3]"
        )
        assert "cannot be used inside jit" in outcomes.pop("under_jit")
        assert outcomes.pop("inside_a_local_block") == [-3, [6, 6]]
        assert outcomes.pop("listening_on") == ["127.0.0.1"]
        assert outcomes.pop("sigterm_is_not_caught") is True
        if index == 0:
            assert "trainer-1 is in join() or has finished" in outcomes.pop("after_a_trainer_has_finished")
        silent = ["local_work_needs_no_peer", "collectives", "axes_and_donation", "sixty_four_bits", "sums"]
        assert outcomes == dict.fromkeys(silent)


def test_every_synchronous_strategy_equals_the_plain_loop_and_names_its_programs(tmp_path):
    script, flags = Path(__file__).with_name("training_two_by_two.py"), ("--trainers", 2, "--devices", 2)
    result = run_job(script, *flags, "--servers", 2, env={**CPU, "JAX_DUMP_IR_TO": str(tmp_path)})
    for index in range(2):  # With the counts of all-reduces and of exchanges of rows.
        assert result.lines(f"trainer-{index}") == ["AllReduce 7 7", "Servers 0 0", "Hybrid 7 0"]
    parts = ["ids", "gradient", "all_reduce", "update"]
    others = ["init_model_start", "init_statistics_start", "predict", "predict_ids"]
    for name in [f"contrastive_{part}" for part in parts] + others:
        texts = [path.read_text() for path in tmp_path.glob(f"*_jit_{name}_compile.mlir")]
        assert texts, name
        assert all(f"module @jit_{name} " in text and f'loc("jit({name})/' in text for text in texts), name


STALLING = """
import os, signal, sys, time
import numpy as np, optax, splitstep as ss
from splitstep._engine import replicas
from splitstep._jax import frontend

def stall(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "dies" else time.sleep(600)

strategy = ss.Hybrid() if ss.job().servers else ss.AllReduce()
if sys.argv[1] != "stalls in a sum by RPC":
    frontend.MOST_TRAINERS_BY_RPC = 0
start = np.ones((1, 1, 3))
with ss.Trainer(lambda w, x: (w * x).mean(), optax.sgd(0.1), start, strategy=strategy) as trainer:
    trainer.step(np.ones((5, 3)))
    ss.job().all_gather(None)
    trainer._engine.client.timeout = 2  # Only now, since compiling may take longer.
    if ss.job().index == 1:
        replicas.all_reduce = frontend.all_reduce = stall
        if sys.argv[1] == "stays away":
            stall()
    trainer.step(np.ones((5, 3)))
"""


@pytest.mark.parametrize(
    ("fate", "servers", "message"),
    [
        ("stays away", 0, "Timed out after 2 s waiting for trainer-1 in step"),
        ("stalls", 1, "Timed out after 2 s waiting for trainer-1 in an all-reduce"),
        ("stalls in a sum by RPC", 0, "Timed out after 2 s waiting for trainer-1 in an all-reduce"),
        ("dies", 0, "trainer-1 was killed by SIGKILL"),
    ],
)
def test_a_trainer_that_fails_its_round_is_named_and_every_process_exits(fate, servers, message):
    flags = ("--trainers", 2, "--devices", 2, "--servers", servers)
    result = run_job(STALLING, *flags, args=[fate], env=CPU, check=False)
    assert result.code != 0
    assert message in result.stderr and "trainer-1" in result.messages[-1], result.output


def test_a_trainer_that_stops_entering_pmap_is_named():
    script = """
        import os, time, jax, numpy as np, splitstep as ss
        total = ss.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        total(np.ones(1))
        if ss.job().index == 1:
            time.sleep(600)
        os.environ["SPLITSTEP_PMAP_TIMEOUT"] = "0.5"
        total(np.ones(1))
    """
    result = run_job(script, "--trainers", 2, env=CPU, check=False)
    assert result.code != 0
    assert "Timed out after 0.5 s waiting for trainer-1 in pmap" in result.stderr


# Without the launcher, which would end the survivor itself.
SURVIVOR = """
import os, pathlib, signal, sys
import numpy as np
from splitstep._cluster.context import current_context, running
from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import Settings
from splitstep._jax.spmd import all_reduce, connect
from tests.jobs import wait_until

settings, fate, entered = Settings.from_environ(), signal.Signals[sys.argv[1]], pathlib.Path(sys.argv[2])
try:
    with running(settings):
        connect()
        all_reduce(current_context(), "test", [np.ones(3)], None)
        current_context().gather("ready", None, None)
        if settings.index:
            entered.touch()
        else:
            wait_until(entered.exists)
            os.kill(os.getpid(), fate)
        all_reduce(current_context(), "test", [np.ones(3)], 1.0 if fate == signal.SIGSTOP else None)
except JobError as error:
    print(error.culprit, "|", error)
    sys.exit(1)
"""


@pytest.mark.parametrize(
    ("fate", "message"),
    [("SIGKILL", "trainer-0 was lost"), ("SIGSTOP", "waiting for trainer-0 in an all-reduce")],
)
def test_the_survivor_of_a_collective_names_trainer_0_and_exits(fate, message, tmp_path):
    master = f"127.0.0.1:{free_port()}"

    def start(script, **place):
        settings = Settings(**place, trainers=2, master=master, secret=secret)
        return start_command(
            [sys.executable, "-c", script, fate, tmp_path / "entered"], env={**CPU, **settings.to_environ()}
        )

    secret = secrets.token_hex()
    coordinator = "from splitstep._launch import worker as w; w._coordinate(w.Settings.from_environ())"
    with start(SURVIVOR), start(SURVIVOR, index=1) as survivor, start(coordinator, role="coordinator"):
        result = survivor.finish()
    assert (result.code, result.stderr) == (1, "")
    assert result.stdout.startswith("trainer-0 |") and message in result.stdout
