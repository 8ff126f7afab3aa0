"""Who runs the ctr workload, by name. `NAME@REVISION` is one of splitstep's, at that git revision."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchmarks import revisions
from benchmarks.ctr.race import Contestant
from benchmarks.revisions import ROOT

TENSORFLOW_PYTHON = ROOT / ".venv-tensorflow/bin/python"
TORCHREC_FOLDER = ROOT / ".venv-torchrec"
_SCRIPTS = "benchmarks/ctr"


def splitstep(
    label: str,
    *flags: str,
    trainers: int = 1,
    servers: int = 0,
    script: str = "with_splitstep",
    launcher: Sequence[str] = (),
    **environment: str,
) -> Contestant:
    command = [sys.executable]
    if servers:
        command += ["-m", "splitstep", "run", "--trainers", str(trainers), "--servers", str(servers)]
        command += launcher
    command += [f"{_SCRIPTS}/{script}.py", *flags]
    return Contestant(label, [command], trainers, environment=environment)


def module(label: str, *flags: str, servers: int = 0) -> Contestant:
    return splitstep(label, *flags, servers=servers, script="with_module")


def torch_rpc(
    trainers: int, python: Sequence[str] = (sys.executable,), label: str = "PyTorch RPC"
) -> Contestant:
    commands = [
        [
            *python,
            f"{_SCRIPTS}/with_torch_rpc.py",
            str(rank),
            str(trainers + 1),
            "file://{scratch}/rendezvous",
        ]
        for rank in range(trainers + 1)
    ]
    return Contestant(label, commands, trainers, environment={"OMP_NUM_THREADS": "1"})


def tensorflow(trainers: int) -> Contestant:
    """Its servers listen on every interface and run what they are sent, so it gets a network of its own."""
    ports = [str(2222 + task) for task in range(trainers + 1)]
    tasks = [("ps", 0), *(("worker", index) for index in range(trainers)), ("chief", 0)]
    script = [str(TENSORFLOW_PYTHON), f"{_SCRIPTS}/with_tensorflow.py"]
    together = " & ".join(shlex.join([*script, role, str(index), *ports]) for role, index in tasks)
    command = ["unshare", "--map-root-user", "--net", "sh", "-ec", f"ip link set lo up; {together}"]
    return Contestant("TensorFlow ParameterServerStrategy", [command], trainers, drivers=1)


def _script(label: str, name: str, *args: str) -> Contestant:
    return Contestant(label, [[sys.executable, f"{_SCRIPTS}/{name}.py", *args]])


def _on_fbgemm(label: str, library: str) -> Contestant:
    return replace(_script(label, "with_fbgemm", library), imports=[TORCHREC_FOLDER])


def at(revision: str, contestant: Contestant) -> Contestant:
    environment = {**contestant.environment, **revisions.environment(revision)}
    return replace(contestant, label=f"splitstep at {revision}", environment=environment)


def choose(names: Iterable[str]) -> dict[str, Contestant]:
    """These contestants, less the peers that are not installed."""
    known, chosen = everyone(), {}
    needs = dict.fromkeys(["tensorflow", "tensorflow-2"], TENSORFLOW_PYTHON)
    needs |= dict.fromkeys(["fbgemm", "torchrec"], TORCHREC_FOLDER)
    for name in names:
        plain, _, revision = name.partition("@")
        if plain not in known:
            raise SystemExit(f"There is no contestant {plain!r}; choose from {', '.join(known)}.")
        if name in needs and not needs[name].exists():
            print(f"Leaving {name} out: `make bench` has not made {needs[name]}.", file=sys.stderr)
        else:
            chosen[name] = at(revision, known[plain]) if revision else known[plain]
    return chosen


def everyone() -> dict[str, Contestant]:
    tcp, two = {"SPLITSTEP_TRANSPORT": "tcp"}, {"trainers": 2, "servers": 1}
    replacing = ["--max-replacements=1"]
    return {
        "one": splitstep("One process"),
        "one-fit": splitstep("One process, `fit`", "--fit"),
        "one-26": splitstep("One process, 26 tables", "--tables", "26"),
        "one-keyed": splitstep("One process, keyed", "--keyed", "stored"),
        "one-new-keys": splitstep("One process, keyed, from empty", "--keyed", "new"),
        "one-26-keyed": splitstep("One process, 26 keyed tables", "--tables", "26", "--keyed", "stored"),
        "adam": splitstep("One process, exact Adam", "--adam", "exact"),
        "lazy-adam": splitstep("One process, lazy Adam", "--adam", "lazy"),
        "jax": _script("plain JAX + optax", "with_jax", "plain"),
        "jax-sparse": _script("hand-written sparse JAX", "with_jax", "sparse"),
        "floor": _script("the MLP alone", "with_jax", "floor"),
        "torch": _script("PyTorch sparse Embedding", "with_torch"),
        "fbgemm": _on_fbgemm("FBGEMM", "fbgemm"),
        "torchrec": _on_fbgemm("TorchRec", "torchrec"),
        "server": splitstep("1 trainer + 1 server", servers=1),
        "server-fit": splitstep("1 trainer + 1 server, `fit`", "--fit", servers=1),
        "server-keyed": splitstep("1 trainer + 1 server, keyed", "--keyed", "stored", servers=1),
        "server-tcp": splitstep("1 trainer + 1 server, TCP alone", servers=1, **tcp),
        "servers": splitstep("1 trainer + 2 servers", servers=2),
        "servers-26": splitstep("1 trainer + 2 servers, 26 tables", "--tables", "26", servers=2),
        "replaceable": splitstep("1 trainer + 2 servers, replaceable", servers=2, launcher=replacing),
        "two-copies": splitstep(
            "1 trainer + 2 servers, two copies", servers=2, launcher=[*replacing, "--server-copies=2"]
        ),
        "torch-rpc": torch_rpc(1),
        "tensorflow": tensorflow(1),
        "async": splitstep("2 trainers + 1 server, asynchronous", "--asynchronous", **two),
        "async-tcp": splitstep(
            "2 trainers + 1 server, asynchronous, TCP alone", "--asynchronous", **two, **tcp
        ),
        "torch-rpc-2": torch_rpc(2),
        "tensorflow-2": tensorflow(2),
        "module": module("One process"),
        "module-26": module("One process, 26 tables", "--tables", "26"),
        "module-adam": module("One process, Adam", "--optimizer", "adam"),
        "module-server": module("1 trainer + 1 server", servers=1),
        "plain-module": module("the plain script, `sparse=True`", "--plain"),
        "plain-module-26": module("the plain script, `sparse=True`", "--plain", "--tables", "26"),
        "plain-module-adam": module("the plain script, fused Adam", "--plain", "--optimizer", "adam"),
    }
