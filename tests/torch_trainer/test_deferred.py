"""`deferred()` changes neither the bits of a table nor the state of the generator."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import splitstep as ss
from splitstep.torch._trainer import deferred, start_values

ROWS, WIDTH = 203, 7
PRETRAINED = torch.arange(ROWS * WIDTH, dtype=torch.float32).view(ROWS, WIDTH)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_DEFERRED", 0)
    monkeypatch.setattr(start_values, "PIECE_SIZE", 100)


def assign(table, values):
    table.weight.data = values


def scale(table):
    table.weight *= 0.5
    table.weight.data /= 3


INITIALIZERS = {
    "default": lambda t: None,
    "normal": lambda t: nn.init.normal_(t.weight, 1, 0.1),
    "uniform": lambda t: t.weight.data.uniform_(-0.1, 0.1),
    "xavier": lambda t: nn.init.xavier_normal_(t.weight.data),
    "kaiming": lambda t: nn.init.kaiming_uniform_(t.weight, a=2),
    "truncated": lambda t: nn.init.trunc_normal_(t.weight),
    "truncated narrowly": lambda t: nn.init.trunc_normal_(t.weight, a=-0.1, b=0.3),
    "constant": lambda t: nn.init.constant_(t.weight, 0.25),
    "zeros": lambda t: nn.init.zeros_(t.weight),
    "own generator": lambda t: t.weight.normal_(generator=torch.Generator().manual_seed(5)),
    "arithmetic": lambda t: t.weight.normal_().fmod_(2).mul_(0.1).add_(torch.arange(WIDTH)).clamp_(max=3),
    "augmented": scale,
    "new data": lambda t: assign(t, functional.normalize(1 - t.weight.data * 2)),
    "pretrained": lambda t: t.weight.copy_(PRETRAINED),
    "load_state_dict": lambda t: t.load_state_dict({"weight": PRETRAINED}),
    "one row": lambda t: t.weight.data.__setitem__(-1, torch.ones(WIDTH)),
    "by keyword": lambda t: (t.weight.fill_(value=2), t.weight[:9].copy_(other=PRETRAINED[:9])),
    "row by row": lambda t: [t.weight.data.__setitem__(i * 5 % ROWS, i) for i in range(1200)],
    "a range": lambda t: (
        t.weight[:50].copy_(PRETRAINED[:50]),
        t.weight[45:190].normal_(),
        t.weight[7].mul_(2),
    ),
    "rows from rows": lambda t: t.weight[:30].copy_(t.weight[100:130].clone()),
    "double": lambda t: t.double().weight.normal_(),
    "bfloat16": lambda t: t.to(torch.bfloat16),
}


def build(initialize, kind=nn.Embedding, rows=ROWS):
    torch.manual_seed(0)
    table = kind(rows, WIDTH, padding_idx=1)
    with torch.no_grad():
        initialize(table)
    return table, torch.rand(3)


@pytest.mark.parametrize("name", INITIALIZERS)
def test_start_values_are_pytorchs(name):
    plain, next_draw = build(INITIALIZERS[name])
    with ss.torch.deferred():
        table, draw = build(INITIALIZERS[name])
    assert isinstance(table.weight, deferred.DeferredTensor) and isinstance(table.weight, nn.Parameter)
    assert table.weight.dtype == plain.weight.dtype and table.weight.requires_grad
    assert torch.equal(table.weight.start_values.whole(), plain.weight)
    assert torch.equal(draw, next_draw)


@pytest.mark.parametrize("rows", [2, 3, 16, 17, 18, 19, 32, 33])
def test_draws_of_any_length(rows):
    plain, next_draw = build(lambda table: None, nn.EmbeddingBag, rows)
    with ss.torch.deferred():
        table, draw = build(lambda table: None, nn.EmbeddingBag, rows)
    assert torch.equal(table.weight.start_values.whole(), plain.weight) and torch.equal(draw, next_draw)


def test_a_copy_goes_its_own_way():
    with ss.torch.deferred():
        table = nn.Embedding(ROWS, WIDTH)
    other, before = copy.deepcopy(table), table.weight.start_values.whole()
    nn.init.zeros_(table.weight)
    assert torch.equal(other.weight.start_values.whole(), before)


def test_an_optimizers_state_is_deferred_too():
    with ss.torch.deferred():
        table = nn.Embedding(ROWS, WIDTH)
    total = torch.optim.Adagrad(table.parameters(), initial_accumulator_value=0.5).state[table.weight]["sum"]
    assert torch.equal(total.start_values.whole(), torch.full((ROWS, WIDTH), 0.5))


@pytest.mark.parametrize(
    "use",
    [
        lambda t: nn.init.orthogonal_(t.weight),
        lambda t: t.weight.std(),
        lambda t: t(torch.tensor([1])),
        lambda t: t.weight.data[:, 0].zero_(),
        lambda t: PRETRAINED.clone().add_(t.weight.data),
    ],
)
def test_what_needs_the_values_is_refused(use):
    with ss.torch.deferred():
        table = nn.Embedding(ROWS, WIDTH)
    with pytest.raises(RuntimeError, match=r"made under deferred\(\)"):
        use(table)


def test_a_source_that_changes_is_noticed():
    source = PRETRAINED.clone()
    with ss.torch.deferred():
        table = nn.Embedding(ROWS, WIDTH)
    table.weight.data.copy_(source)
    source.zero_()
    with pytest.raises(RuntimeError, match="has changed since"):
        table.weight.start_values.whole()


def test_small_tables_and_other_tensors_are_made_as_usual(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_DEFERRED", 1000)
    with ss.torch.deferred():
        made = [nn.Embedding(10, 4).weight, nn.Linear(100, 100).weight]
    assert all(type(weight) is nn.Parameter for weight in made)
