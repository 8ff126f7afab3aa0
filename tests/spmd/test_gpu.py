import os
from pathlib import Path

import pytest

from splitstep._launch.gpus import find_gpus
from tests.jobs import run_job

pytestmark = pytest.mark.processes

GPU = {"JAX_PLATFORMS": "cuda,cpu"}


@pytest.fixture(params=[1, 2])
def trainers(request):
    gpus = find_gpus({**os.environ, **GPU})
    if not gpus.for_jax or len(gpus.ids) < request.param:
        pytest.skip("needs a GPU for each trainer, and JAX's CUDA plugin")
    return request.param


def test_the_loss_runs_on_the_gpu_and_tables_and_servers_stay_off_it(trainers):
    script = Path(__file__).with_name("training_on_gpus.py")
    result = run_job(script, "--trainers", trainers, "--servers", 1, "--devices", 1, env=GPU)
    assert result.lines() == ["loss on a GPU: True table on a GPU: False"] * 4 + ["server on: cpu"]


def test_programs_run_on_gpus(trainers):
    script = """
        import jax, numpy as np, splitstep as ss
        from splitstep._cluster.context import current_context
        from splitstep._jax.spmd import all_reduce

        results = [
            ss.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(1, np.float32)),
            ss.data_parallel(jax.numpy.sum)(np.ones(ss.job().trainers, np.float32)),
            *all_reduce(current_context(), "test", [np.ones(1, np.float32)], 60),
        ]
        for result in results:
            print(result.devices().pop().platform, result.item())
    """
    result = run_job(script, "--trainers", trainers, "--devices", 1, env=GPU)
    assert result.lines() == [f"gpu {float(trainers)}"] * 3
