"""A model over three workers, against the same model and optimizer in one process."""

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from splitstep.torch import DistributedOptimizer, RemoteModule, _sparse_adagrad, autograd, rpc

pytestmark = [
    pytest.mark.processes,
    pytest.mark.usefixtures("group"),
    pytest.mark.filterwarnings("ignore:Sparse"),
]
CLASSES = [c for c in vars(optim).values() if isinstance(c, type) and c is not optim.Optimizer]


def layer(index, sparse):
    """From a generator of its own, since one worker may make two layers at once."""
    made = nn.Embedding(20, 4, sparse=sparse) if index == 0 else nn.Linear(4, 4, bias=False)
    nn.init.normal_(made.weight, std=0.3 if index else 1, generator=torch.Generator().manual_seed(index))
    return made.double()


class Model:
    """An embedding table and two layers, on the workers named or else all here."""

    def __init__(self, optimizer_class, names=None, sparse=False, **settings):
        trained = 1 if optimizer_class is optim.SparseAdam else 3
        if names is None:
            self.layers = [layer(index, sparse) for index in range(3)]
            self.parameters = [module.weight for module in self.layers]
            self.optimizer = optimizer_class(self.parameters[:trained], **settings)
        else:
            self.layers = [RemoteModule(name, layer, (index, sparse)) for index, name in enumerate(names)]
            self.parameters = [module.remote_parameters()[0] for module in self.layers]
            self.optimizer = DistributedOptimizer(optimizer_class, self.parameters[:trained], **settings)

    def loss(self, step):
        x = self.layers[0](torch.randint(20, (8,), generator=torch.Generator().manual_seed(step)))
        x = self.layers[1](x).tanh() + x
        return (x if step % 3 == 1 else self.layers[2](x)).square().mean()  # The last is not always used.

    def train(self, steps):
        for step in steps:
            if isinstance(self.optimizer, DistributedOptimizer):
                self._distributed_step(step)
            else:
                self._local_step(step)
        return [p.to_here() if isinstance(p, rpc.RRef) else p for p in self.parameters]

    def _local_step(self, step):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(step)).backward()
            return loss

        self.optimizer.step(closure)

    def _distributed_step(self, step):
        def closure():
            autograd.backward(context_id, [loss := self.loss(step)])
            return loss

        with autograd.context() as context_id:
            if self.optimizer._coupled is None:
                closure()
                self.optimizer.step(context_id)
            else:
                self.optimizer.step(context_id, closure)


@pytest.mark.parametrize("optimizer_class", CLASSES, ids=lambda c: c.__name__)
def test_every_optimizer_steps_saves_and_loads(optimizer_class):
    settings = {"lr": 0.05, "sparse": optimizer_class is optim.SparseAdam}
    settings |= {optim.SGD: {"momentum": 0.9}, optim.LBFGS: {"max_iter": 3}}.get(optimizer_class, {})
    local, split = Model(optimizer_class, **settings), Model(optimizer_class, ["w1", "w2", "w1"], **settings)
    assert_close(split.train(range(3)), local.train(range(3)))
    saved, expected = split.optimizer.state_dict(), local.optimizer.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    assert_close(saved["state"], expected["state"])

    moved = Model(optimizer_class, ["w2", "w0", "w1"], **settings | {"lr": 0.9})
    for rref, value in zip(moved.parameters, local.parameters, strict=True):
        rpc.rpc_sync(rref.owner(), lambda r, v: r.local_value().data.copy_(v), (rref, value.detach()))
    moved.optimizer.load_state_dict(saved)
    assert_close(moved.train(range(3, 6)), local.train(range(3, 6)))


@pytest.mark.parametrize(
    ("optimizer_class", "settings"),
    [(optim.SGD, {}), (optim.Adagrad, {}), (optim.Adagrad, {"lr_decay": 0.5, "maximize": True, "eps": 0.1})],
)
def test_sparse_tables(optimizer_class, settings):
    local, split = (
        Model(optimizer_class, names, sparse=True, lr=0.1, **settings) for names in (None, ["w2", "w1", "w0"])
    )
    assert_close(split.train(range(5)), local.train(range(5)))
    assert_close(split.optimizer.state_dict()["state"], local.optimizer.state_dict()["state"])


@pytest.mark.parametrize("ids", [[], [4, 4, 1], range(0, 900, 2), range(899, 0, -1)])
def test_adagrad_by_rows_is_pytorchs(ids, monkeypatch):
    monkeypatch.setattr(_sparse_adagrad, "_LARGE_BYTES", 1 << 20)
    generator = torch.Generator().manual_seed(0)
    start, values = (torch.randn(rows, 300, generator=generator) for rows in (900, len(ids)))
    gradient = torch.sparse_coo_tensor(torch.tensor([list(ids)], dtype=int), values, start.shape)
    results = []
    for step in (_sparse_adagrad.update_tables, optim.Adagrad.step):
        table = nn.Parameter(start.clone())
        optimizer = optim.Adagrad([table], lr=0.1, lr_decay=0.3, initial_accumulator_value=0.1)
        for _ in range(2):
            table.grad = gradient
            step(optimizer)
        results.append((table, optimizer.state[table], table._version > 0))
    assert_close(*results)


@pytest.mark.parametrize(
    ("optimizer_class", "settings"),
    [
        (optim.Adam, {}),
        (optim.Adam, {"lr": torch.tensor(0.5, dtype=torch.float64)}),
        (optim.Adagrad, {"sparse": True}),
        (optim.LBFGS, {"max_iter": 2}),
    ],
)
def test_the_learning_rate_follows_a_schedule(optimizer_class, settings):
    split, local = (Model(optimizer_class, names, **settings) for names in (["w1", "w2", "w0"], None))
    for step, lr in enumerate([0.1, 0.0, torch.tensor(0.25)]):
        split.optimizer.set_lr(lr)
        local.optimizer.param_groups[0]["lr"] = float(lr)
        assert_close(split.train([step]), local.train([step]))
    assert split.optimizer.state_dict()["param_groups"][0]["lr"] == 0.25
    for wrong, kind in ((-1, ValueError), (float("nan"), ValueError), ("0.1", TypeError)):
        with pytest.raises(kind, match="learning rate must be"):
            split.optimizer.set_lr(wrong)


def test_a_step_leaves_grad_alone_and_needs_no_current_context():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = own = torch.full((2,), 7.0)
    optimizer = DistributedOptimizer(optim.SGD, [rpc.RRef(parameter), rpc.RRef(parameter * 2)], lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [parameter.sum()])
        rpc.rpc_sync("w1", optimizer.step, (context_id,))
    assert parameter.tolist() == [0, 0]
    assert parameter.grad is own


def test_misuse():
    split = Model(optim.LBFGS, ["w1", "w2", "w1"])
    with autograd.context() as context_id, pytest.raises(TypeError, match="LBFGS needs a closure"):
        split.optimizer.step(context_id)
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        split.optimizer.step(context_id)
    with pytest.raises(ValueError, match="for 1 parameters, but the optimizer has 3"):
        split.optimizer.load_state_dict(optim.SGD([torch.ones(1)]).state_dict())
    with pytest.raises(TypeError, match="item 0 is a Parameter"):
        DistributedOptimizer(optim.SGD, nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(optim.SGD, split.parameters, lr=-1)
