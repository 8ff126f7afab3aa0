"""The trainers' JAX runtimes connect when a script first imports JAX."""

import sys

import pytest

from splitstep._cluster.context import ProcessContext
from splitstep._cluster.settings import Settings
from splitstep._launch.jax_import import connecting_jax
from tests.jobs import run_job


@pytest.mark.processes
def test_one_trainers_import_connects_all_with_the_variables_that_their_scripts_have_set():
    script = """
        import importlib.util, os, sys, splitstep as ss

        job = ss.job()
        os.environ["JAX_NUM_CPU_DEVICES"] = "3"
        assert importlib.util.find_spec("jax").origin.endswith("__init__.py")
        print(job.all_gather("jax" in sys.modules))
        if job.index == 1:
            if os.fork() == 0:
                import jax
                print("a fork has", jax.device_count())
                os._exit(0)
            os.wait()
            import optax
        print(job.all_gather(job.index))
        import jax
        print(jax.process_index(), jax.device_count(), type(jax.__loader__).__name__)
    """
    result = run_job(script, "--trainers", 2, env={"JAX_PLATFORMS": "cpu"})
    assert result.lines("trainer-0") == ["[False, False]", "[0, 1]", "0 6 SourceFileLoader"]
    assert result.lines("trainer-1") == ["[False, False]", "a fork has 3", "[0, 1]", "1 6 SourceFileLoader"]


def test_an_import_while_another_frameworks_model_trains_waits_for_no_one(monkeypatch, tmp_path):
    class Model:
        pass

    (tmp_path / "jax.py").write_text("stand_in = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "jax", None)  # So that what stood there is put back.
    del sys.modules["jax"]
    context, finders = ProcessContext(Settings(trainers=2)), list(sys.meta_path)
    context.participants[0] = _kept = Model()
    with connecting_jax(context):  # It has no transport, so a call to the coordinator would raise.
        import jax
    assert jax.stand_in and sys.meta_path == finders
