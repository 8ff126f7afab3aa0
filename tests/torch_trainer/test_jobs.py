"""PyTorch jobs on real processes."""

import json
import re
from unittest import mock

import pytest

import splitstep as ss
from tests.jobs import ROOT, run_job
from tests.test_docs import code_of
from tests.torch_trainer import cases

pytestmark = pytest.mark.processes

# One trainer gets SIGTERM in the first attempt, and is killed in the second.
SCRIPT = """
import hashlib, os, signal, sys
from pathlib import Path

import torch
from torch import nn

import splitstep as ss
from tests.torch_trainer.probe import frameworks

folder, job = Path(sys.argv[1]), ss.job()
torch.set_num_threads(1)


class Halving(torch.optim.SGD):
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data /= 2


def train(name, fault=None, kind=torch.optim.Adam):
    torch.manual_seed(job.index)
    with ss.torch.deferred():
        model = nn.Sequential(nn.EmbeddingBag(70_000, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = kind(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    with ss.torch.Trainer(model, optimizer, scheduler, checkpoint=ss.Checkpoint(folder / name, 4)) as trainer:
        print(name, "from", trainer.step_count)
        for step in range(trainer.step_count, 8):
            optimizer.zero_grad()
            model(torch.randint(20, (4 + job.index, 3))).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if fault and job.index:
                fault(step + 1)
        loaded = trainer._engine.shards.run({0: frameworks})
    print(name, "loaded", loaded[0], frameworks())
    values = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    print(name, hashlib.sha256(values).hexdigest())


def fault(step):
    if step in (3, 6) and not (mark := folder / str(step)).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGTERM if step == 3 else signal.SIGKILL)


train("disturbed", fault)
train("undisturbed")
train("foreign", kind=Halving)
"""


def test_restarts_give_the_same_bits_and_no_process_loads_a_framework_that_it_needs_not(tmp_path):
    result = run_job(SCRIPT, "--trainers", 2, "--servers", 2, "--max-restarts", 2, args=[tmp_path])
    lines = result.lines("trainer-0")
    assert [line for line in lines if line.startswith("disturbed from")] == [
        f"disturbed from {n}" for n in (0, 3, 4)
    ]
    assert "undisturbed loaded [] ['torch']" in lines
    assert "foreign loaded ['torch'] ['torch']" in lines
    hashes = re.findall(r"disturbed ([0-9a-f]{64})", result.stdout)
    assert len(hashes) == 4 and len(set(hashes)) == 1


def test_the_example_equals_the_script_without_its_marked_lines(capsys):
    example = ROOT / "examples/movielens_torch.py"
    lines = example.read_text().splitlines()
    plain = [line for line in lines if not line.endswith("# splitstep")]
    assert len(lines) - len(plain) == 3
    with mock.patch("sys.argv", [example.name, "--epochs", "2"]):
        exec("\n".join(plain), {})
    printed = (
        capsys.readouterr().out,
        run_job(example, "--trainers", 2, "--servers", 1, args=["--epochs", 2]).lines()[-1],
    )
    expected, found = (float(text.split()[-1]) for text in printed)
    assert found == pytest.approx(expected, abs=1.5e-4) and found < 0.9


@pytest.mark.long
def test_the_manuals_trainers_stop_together_at_the_best_model(tmp_path):
    script = code_of(ROOT / "docs/pytorch-models.md") + "\nprint(trainer.step_count, extra)"
    result = run_job(script, "--trainers", 2, "--servers", 1, "--trace", tmp_path / "trace", cwd=tmp_path)
    spans = {event["name"] for event in json.loads((tmp_path / "trace").read_text())}
    assert spans >= {"Sequential_step", "Sequential_update", "pull", "push", "all-reduce"}
    assert result.lines("trainer-0")[-1] == result.lines("trainer-1")[-1]
    assert len(list((tmp_path / "logs").glob("events.*"))) == 1


def test_local_servers():
    case = cases.CASES["accumulation"]
    with ss.local(servers=2):
        found = cases.run(case, attached=True)
    cases.assert_same(found, cases.run(case, attached=False), case.tolerance)


BY_GLOO = """
import os, signal
from dataclasses import replace

import psutil, torch
from torch import distributed as dist

import splitstep as ss
from splitstep.torch._trainer import collectives
from tests.torch_trainer import cases

collectives.MOST_TRAINERS_BY_RPC = 0  # As among many trainers.
collectives.all_reduce = None
torch.set_num_threads(1)
job, case = ss.job(), cases.CASES["accumulation"]
expected = cases.run(case, attached=False)
cases.assert_same(cases.run(case, attached=True, timeout=None), expected, case.tolerance)
assert not dist.is_initialized()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
case = replace(case, micro_batches=1)
model, optimizers, _ = cases.build(case, attached=False)
expected = cases.train(case, model, optimizers, [], lambda whole: whole)
model, optimizers, _ = cases.build(case, attached=True)
trainer = ss.torch.Trainer(model, *optimizers)
if job.index == 0:  # The other has joined, and gives zeros.
    cases.train(case, model, optimizers, [], lambda whole: whole)
trainer.join()
found = cases.final_values(model, optimizers)
cases.assert_same(found, {name: expected[name] for name in found}, case.tolerance)
assert dist.get_world_size() == 1
dist.destroy_process_group()
print({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}, flush=True)

if job.index:
    collectives.TrainerGroup.sum = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    model(cases.batch(0)[0]).sum().backward()
except RuntimeError as error:
    print(type(error).__name__, error, flush=True)
"""


def test_gloo_gives_the_plain_numbers_on_loopback_and_a_lost_trainer_is_named():
    result = run_job(BY_GLOO, "--trainers", 2, check=False)
    assert "{'127.0.0.1'}" in result.lines("trainer-0"), result.output
    assert "{'127.0.0.1'}" in result.lines("trainer-1"), result.output
    assert "JobError trainer-1 was lost" in result.stdout and result.code, result.output
