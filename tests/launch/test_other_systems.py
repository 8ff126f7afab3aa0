"""One process needs nothing of Linux. These tests run on Linux, with what macOS lacks taken away."""

import sys

import pytest

from tests.jobs import QUICK_COMPILING, start_command

WITHOUT_LINUX = """
import mmap, os, select, socket, sys
import jax, numpy as np, optax

jax.devices()
only_linux = {
    os: "sched_getaffinity sched_setaffinity pipe2 memfd_create eventfd pidfd_open fdatasync posix_fadvise"
        " posix_fallocate O_DIRECT O_TMPFILE O_PATH",
    socket: "SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK",
    mmap: "MADV_HUGEPAGE MADV_REMOVE MAP_POPULATE",
    select: "epoll",
}
for module, names in only_linux.items():
    for name in names.split():
        vars(module).pop(name, None)

def hide_kernel_files(event, args):
    if event == "open" and str(args[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(args[0])

sys.addaudithook(hide_kernel_files)
sys.platform = "darwin"

import splitstep as ss

def loss_fn(params, ids):
    return params["numbered"][ids].sum()

start = {"numbered": np.ones((100, 4), np.float32)}
with ss.Trainer(loss_fn, optax.sgd(0.25), start) as trainer:
    print(trainer.step(np.arange(4)), trainer.stats()["step"])
    trainer.save("saved")
print(ss.load("saved")["['numbered']"][3:5, 0].tolist())
"""


@pytest.mark.processes
def test_one_process_trains_saves_and_loads(tmp_path):
    with start_command([sys.executable, "-c", WITHOUT_LINUX], cwd=tmp_path, env=QUICK_COMPILING) as script:
        result = script.finish()
    assert (result.code, result.stdout.splitlines()) == (0, ["16.0 1", "[0.75, 1.0]"]), result.output
