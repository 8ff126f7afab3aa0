"""Whole programs, run as users run them."""

import contextlib
import functools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.jobs import start_command
from tests.torch.workers import run_ranks

pytestmark = pytest.mark.processes

ROOT = Path(__file__).parents[2]

# It names splitstep nowhere, and so would run on PyTorch's own RPC.
UNCHANGED = """
import os, sys
assert "torch" not in sys.modules and os.environ["HIDDEN_SITE"] == "ran"
import torch
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
from torch.distributed.nn.api.remote_module import RemoteModule
from torch.distributed.optim import DistributedOptimizer

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo")
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
module = RemoteModule(f"w{1 - rank}", torch.nn.Linear, (1, 1))
with dist_autograd.context() as context_id:
    dist_autograd.backward(context_id, [module(torch.ones(1)).sum()])
    torch.distributed.barrier()
rpc.shutdown()
used = rpc.init_rpc, dist_autograd.context, RemoteModule, DistributedOptimizer
homes = {x.__module__.split(".")[0] for x in used}
os.write(1, f"rank {rank}: {homes} {sys.argv[1:]} {'jax' in sys.modules}\\n".encode())
torch.distributed.destroy_process_group()
"""

# PyTorch decides whether it has RPC by these two functions.
WITHOUT_PYTORCHS_RPC = """
import builtins, sys
has = builtins.hasattr
builtins.hasattr = lambda obj, name: name not in ("_rpc_init", "_dist_autograd_init") and has(obj, name)
import torch
assert not torch.distributed.rpc.is_available() and not torch.distributed.autograd.is_available()
import splitstep.torch
splitstep.torch.install()
splitstep.torch.install()
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer

options = rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[1])
from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set
assert not _is_current_rpc_agent_set()
rpc.init_rpc("w", rank=0, world_size=1, rpc_backend_options=options)
module = RemoteModule("w", torch.nn.PReLU)
assert _is_current_rpc_agent_set() and isinstance(module.get_module_rref(), PyRRef)
optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
with autograd.context() as context_id:
    autograd.backward(context_id, [module(-torch.ones(1))])
    optimizer.step(context_id)
print(module.remote_parameters()[0].to_here().item(), "jax" in sys.modules)
rpc.shutdown()
"""

SCRIPTED = """
import splitstep.torch; splitstep.torch.install()
import torch
from torch.distributed import autograd, rpc

@torch.jit.script
def plain(x):
    return x + 1

def calls(x):
    return rpc.rpc_async("w", plain, (x,)).wait()

def reads(held: rpc.RRef[torch.Tensor]):
    return held.to_here()

def differentiates(context: int, x):
    autograd.backward(context, [x], False)

class Sometimes(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = rpc.rpc_sync("w", plain, (x,))
        return x

@torch.jit.script
class Client:
    def __init__(self):
        pass

    def ask(self, x: torch.Tensor):
        return rpc.remote("w", plain, (x,))

def asks(x):
    return Client().ask(x)

for code in (calls, asks, reads, differentiates, Sometimes()):
    try:
        torch.jit.script(code)
    except Exception as error:
        print("does not support TorchScript" in str(error) or error)
print(plain(torch.jit.script(torch.nn.ReLU())(-torch.ones(1))).item())
"""


def python(tmp_path, *arguments, **variables):
    environment = {"XDG_CONFIG_HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, *map(str, arguments)]
    with start_command(command, env={name: str(value) for name, value in environment.items()}) as running:
        result = running.finish(200)
    assert result.code == 0, result.output
    return result.stdout


def run_as_main(rank, script, folder):
    os.environ["XDG_CONFIG_HOME"] = str(folder)
    sys.argv = [str(script)]
    torch.multiprocessing.spawn = functools.partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    with open(folder / "printed", "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(str(script), run_name="__main__")


def forked(tmp_path, script):
    """Return what a script prints. It and its workers are forked with PyTorch loaded, which saves seconds."""
    run_ranks(run_as_main, 1, script, tmp_path)
    return (tmp_path / "printed").read_text()


def test_an_unchanged_program_under_torchrun(tmp_path):
    (tmp_path / "program.py").write_text(UNCHANGED)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['HIDDEN_SITE'] = 'ran'")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    printed = python(
        tmp_path, "-m", "splitstep.torch", *torchrun, tmp_path / "program.py", "a b", PYTHONPATH=tmp_path
    )
    assert sorted(printed.splitlines()) == [f"rank {r}: {{'splitstep'}} ['a b'] False" for r in range(2)]


def test_it_needs_neither_pytorchs_rpc_nor_jax(tmp_path):
    assert python(tmp_path, "-c", WITHOUT_PYTORCHS_RPC, f"file://{tmp_path}/meet") == "1.25 False\n"


def test_torchscript_is_refused_where_it_uses_rpc(tmp_path):
    (tmp_path / "program.py").write_text(SCRIPTED)
    assert forked(tmp_path, tmp_path / "program.py").splitlines() == [*["True"] * 5, "1.0"]


def test_the_example_learns(tmp_path):
    printed = forked(tmp_path, ROOT / "examples/torch_model_parallel.py")
    assert float(re.search(r"test accuracy (\S+)", printed)[1]) > 0.95


def test_the_runner_of_pytorchs_tests(tmp_path):
    names = [
        "rpc.rpc_test.RpcTest.test_nested_rref",
        "rpc.rpc_test.TensorPipeAgentRpcTest.test_op_with_invalid_args",
        "rpc.dist_autograd_test.DistAutogradTest.test_backward_multiple_round_trips",
    ]
    (tmp_path / "names").write_text("\n".join(names))
    command = [sys.executable, "-m", "tests.torch.pytorch_suite", "--list", tmp_path / "names"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert re.findall(r"FAILED (\S+):", result.stdout) == names[1:2], result.stderr
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "2 of 3 passed (66.7%)")
