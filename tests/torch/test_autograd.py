"""Gradients over three workers, against the same computation in one process."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from splitstep.torch import autograd, rpc
from tests.rpc.cluster import wait_until
from tests.torch.workers import NAMES, identity, is_freed, wait_for_no_contexts

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("group")]


def leaf(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 3, generator=generator, dtype=torch.float64).requires_grad_()


def gradient_of(context_id, rref):
    return autograd.get_gradients(context_id).get(rref.local_value())


def gradients(context_id, rrefs):
    return [rpc.rpc_sync(rref.owner(), gradient_of, (context_id, rref)) for rref in rrefs]


def fetched(value):
    return value.to_here() if isinstance(value, rpc.RRef) else value


def evaluate(seed, depth, distributed, *values):
    """A random program. Its steps reuse each other's results, or leave them unused, and are programs too."""
    rng, values = random.Random(seed), list(values)
    if depth == 0:
        a, b = map(fetched, values)
        return (a @ b).tanh() * 0.5 + a if rng.random() < 0.7 else a.sin()
    for _ in range(rng.randint(2, 5)):
        args = rng.randrange(1 << 30), depth - 1, distributed, rng.choice(values[-2:]), rng.choice(values)
        how, to = rng.choice(["local", "sync", "async", "remote"]), rng.choice(NAMES)
        if how == "local" or not distributed:
            values.append(evaluate(*args))
        elif how == "sync":
            values.append(rpc.rpc_sync(to, evaluate, args))
        elif how == "async":
            values.append(rpc.rpc_async(to, evaluate, args).wait())
        else:
            values.append(rpc.remote(to, evaluate, args))
    return fetched(values[-1]) * fetched(rng.choice(values)).cos()


def check_program(seed, rrefs):
    leaves = [leaf(index) for index in range(len(rrefs))]
    expected = torch.autograd.grad(evaluate(seed, 2, False, *leaves).sum(), leaves, allow_unused=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [evaluate(seed, 2, True, *rrefs).sum()])
        assert_close(gradients(context_id, rrefs), expected)


@pytest.fixture
def rrefs():
    return [rpc.remote(name, leaf, (index,)) for index, name in enumerate(NAMES)]


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed, rrefs):
    check_program(seed, rrefs)


def test_concurrent_contexts_share_leaves(rrefs):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check_program(seed, rrefs), range(100, 124)))
    assert [rpc.rpc_sync(r.owner(), lambda r: r.local_value().grad, (r,)) for r in rrefs] == [None] * 3


def test_a_long_residual_chain_runs_each_node_once():
    def chain(call, x):
        for index in range(150):
            x = x + 0.01 * call(NAMES[index % 3], torch.sin, (x,))
        return x.sum()

    x = leaf(0)
    with autograd.context() as context_id:
        autograd.backward(context_id, [chain(rpc.rpc_sync, x)])
        expected = torch.autograd.grad(chain(lambda _, f, args: f(*args), x), x)
        assert_close(autograd.get_gradients(context_id)[x], expected[0])


def test_an_unused_result_holds_nothing_up_and_keeps_its_graph():
    x, y = leaf(0), leaf(1)
    with autograd.context() as context_id:
        rpc.rpc_sync("w2", torch.mul, (x, y))
        first, second = rpc.rpc_sync("w1", lambda x, y: (x.exp(), y.exp()), (x, y))
        autograd.backward(context_id, [first.sum()])
        assert_close(list(autograd.get_gradients(context_id).values()), [x.exp()])
        autograd.backward(context_id, [second.sum()])
        assert_close(autograd.get_gradients(context_id)[y], y.exp())


def test_a_returned_parameter_gets_its_gradient_on_its_owner():
    module, x = rpc.remote("w1", nn.Linear, (3, 2)), torch.rand(4, 3)
    owned = rpc.rpc_sync("w1", lambda m: [rpc.RRef(p) for p in m.local_value().parameters()], (module,))
    with autograd.context() as context_id:
        weight = rpc.rpc_sync("w2", lambda m: m.to_here().weight, (module,))  # By way of a third worker.
        autograd.backward(context_id, [weight.sum() + module.to_here()(x).sum()])
        assert type(weight) is nn.Parameter
        assert_close(gradients(context_id, owned), [1 + x.sum(0).expand(2, 3), torch.full((2,), 4.0)])
    weight.sum().backward()  # Afterwards it is an ordinary parameter.
    assert_close(weight.grad, torch.ones(2, 3))


def test_hooks_run_once_on_the_whole_gradient():
    def loss(call, x, seen):
        hidden = x * 2
        for tensor in (x, hidden):
            tensor.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.clamp(-1, 1))
        outputs = [call(name, torch.sin, (hidden,)) for name in NAMES]
        outputs[1].register_hook(lambda gradient: gradient * 3)
        return (sum(outputs) * call("w1", torch.cos, (x,))).sum()

    x, local, seen, expected = leaf(0), leaf(0), [], []
    loss(lambda _, f, args: f(*args), local, expected).backward()
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss(rpc.rpc_sync, x, seen)])
        assert_close(autograd.get_gradients(context_id)[x], local.grad)
    assert_close(seen, expected)


def test_retain_graph():
    x = leaf(0)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync("w1", lambda x: x.exp().sum(), (x,))
        autograd.backward(context_id, [loss], retain_graph=True)
        autograd.backward(context_id, [loss])
        assert_close(autograd.get_gradients(context_id)[x], 2 * x.exp())
        with pytest.raises(RuntimeError, match="a second time"):
            autograd.backward(context_id, [loss])


def test_sparse_gradients_stay_sparse():
    table, ids = nn.Parameter(torch.rand(100, 4)), torch.tensor([3, 3, 7])
    with autograd.context() as context_id:
        for name in ("w1", "w2"):
            rows = rpc.rpc_sync(name, nn.functional.embedding, (ids, table), {"sparse": True})
            autograd.backward(context_id, [rows.sum()])
        gradient = autograd.get_gradients(context_id)[table].coalesce()
    assert gradient.indices().tolist() == [[3, 7]]
    assert gradient.values().tolist() == [[4] * 4, [2] * 4]


@pytest.mark.parametrize("counted", [True, False])
def test_each_gradient_has_memory_of_its_own(monkeypatch, counted):
    if not counted:
        monkeypatch.setattr("splitstep.torch._gradients._storage_users", None)
    x, y, z, kept = leaf(0), leaf(1), leaf(2), torch.ones(3, 3, dtype=torch.float64)
    z.register_hook(lambda _: kept)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync("w1", torch.neg, (x + y,)).sum(), z.sum()])
        found = autograd.get_gradients(context_id)
    found[x].zero_()
    found[z].zero_()
    assert_close(found[y], -kept)
    assert kept.all()


def test_received_tensors_can_be_changed_in_place():
    for x in (leaf(0), torch.randn(300, 300, dtype=torch.bfloat16).requires_grad_()):
        with autograd.context() as context_id:
            autograd.backward(context_id, [rpc.rpc_sync("w1", torch.relu_, (x.t(),)).mul_(2).sum()])
            assert_close(autograd.get_gradients(context_id)[x], (x > 0).to(x.dtype) * 2)


@rpc.functions.async_execution
def two_calls(x):
    return rpc.rpc_async("w2", torch.sin, (x,)).then(lambda y: rpc.rpc_sync("w0", torch.exp, (y.value(),)))


def test_callbacks_continue_their_calls_context():
    x = leaf(0)
    with autograd.context() as context_id:
        rpc.remote("w1", two_calls, (x,)).remote().sum().backward(context_id)
        assert_close(autograd.get_gradients(context_id)[x], x.sin().exp() * x.cos())


@pytest.mark.filterwarnings("ignore")
def test_activation_checkpoints():
    x = leaf(0)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync("w1", checkpoint, (torch.sin, x), {"use_reentrant": False}).sum()
        autograd.backward(context_id, [loss])
        assert_close(autograd.get_gradients(context_id)[x], x.cos())
        loss = rpc.rpc_sync("w1", checkpoint, (torch.sin, x), {"use_reentrant": True}).sum()
        with pytest.raises(RuntimeError, match="use_reentrant"):
            autograd.backward(context_id, [loss])


def failing(x):
    x = x * 1
    x.register_hook(lambda _: 1 / 0)
    return x


@pytest.mark.parametrize("where", NAMES)
def test_an_error_anywhere_ends_the_pass_and_the_context_goes_on(where):
    x = leaf(0)
    with autograd.context() as context_id:
        hidden = rpc.rpc_sync("w1", torch.sin, (rpc.rpc_sync("w2", torch.sin, (x,)),))
        loss = rpc.rpc_sync("w1", torch.add, (rpc.rpc_sync(where, failing, (hidden,)), x)).sum()
        with pytest.raises(RuntimeError, match=f"Error on Node {where[1]}: division by zero"):
            autograd.backward(context_id, [loss])
        y = leaf(1)
        autograd.backward(context_id, [rpc.rpc_sync("w1", torch.sum, (y,))])
        assert_close(autograd.get_gradients(context_id)[y], torch.ones_like(y))


def test_misuse():
    x = leaf(0)
    with autograd.context() as first:
        old = rpc.rpc_sync("w1", torch.sum, (x,))
        with pytest.raises(RuntimeError, match=r"continues on 'w1'.*autograd\.backward"):
            old.backward()
        with pytest.raises(RuntimeError, match="do not nest"), autograd.context():
            pass
        with pytest.raises(TypeError, match=r"Write \[loss\]"):
            autograd.backward(first, old)
        with pytest.raises(RuntimeError, match="not a scalar"):
            autograd.backward(first, [x * 2])
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        autograd.get_gradients(first)
    wait_for_no_contexts()
    with autograd.context() as second, pytest.raises(RuntimeError, match="context which has ended"):
        autograd.backward(second, [old * 2])


def test_leaving_a_context_frees_it_everywhere():
    x = leaf(0)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", torch.exp, (x,))).sum()
        autograd.backward(context_id, [loss], retain_graph=True)
        references = [weakref.ref(x), weakref.ref(autograd.get_gradients(context_id)[x])]
    del x, loss
    wait_for_no_contexts()
    wait_until(lambda: all(map(is_freed, references)), 5)


def test_calls_that_outlast_their_context_do_not_revive_it():
    futures = []
    for _ in range(100):
        with autograd.context():
            futures.append(rpc.rpc_async("w1", rpc.rpc_sync, ("w2", identity, (leaf(0),))))
    assert_close(torch.futures.wait_all(futures), [leaf(0)] * 100)
    wait_for_no_contexts()
