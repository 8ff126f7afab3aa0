"""Every loop of `cases` gives the plain script's numbers, alone and on several trainers and servers."""

import functools

import pytest
import torch

import splitstep as ss
from splitstep.torch._trainer import deferred
from tests.cluster.memory import run_cluster
from tests.torch_trainer.cases import CASES, assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore:.* reads all of the table")


@pytest.fixture(autouse=True)
def small_tables_are_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_DEFERRED", 0)


@functools.cache
def plain(name):
    return run(CASES[name], attached=False)


@pytest.mark.parametrize("name", CASES)
def test_alone(name):
    assert_same(run(CASES[name], attached=True), plain(name), CASES[name].tolerance)


@pytest.mark.parametrize(
    "name",
    [
        *("Adam with OneCycle", "RMSprop", "two optimizers on one table", "a tied head", "summed losses"),
        *("clip_grad_value_, foreach", "scaling by hand", "accumulation", "a closure", "zeroing to zeros"),
        *("freezing and thawing", "reloading", "deepcopy", "model.to"),
    ],
)
def test_with_the_dense_params_on_the_servers(name):
    for found in run_cluster(lambda job: run(CASES[name], attached=True, strategy=ss.Servers()), 2, 2):
        assert_same(found, plain(name), CASES[name].tolerance)


@pytest.mark.parametrize("name", CASES)
def test_in_a_job(name):
    case, number = CASES[name], list(CASES).index(name)
    trainers, servers = (1, 2) if case.one_trainer else [(2, 2), (3, 0), (2, 3), (2, 1)][number % 4]
    first, *others = run_cluster(lambda job: run(case, attached=True), trainers, servers)
    assert_same(first, plain(name), case.tolerance)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
