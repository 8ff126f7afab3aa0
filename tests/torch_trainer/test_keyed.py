"""Keyed tables give the numbers of a plain script whose table has a row for each key."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn import functional
from typer.testing import CliRunner

import splitstep as ss
from splitstep._cli import app
from tests.cluster.memory import run_cluster
from tests.keyed.reference import KEYS, Dictionary, batches
from tests.torch_trainer.cases import SEEDING, RowWiseAdagrad, assert_same

PATH, STEPS = "table.weight", 12
BATCHES = [(torch.from_numpy(b["keys"]), torch.from_numpy(b["target"])) for b in batches(STEPS)]
ALL = torch.from_numpy(KEYS)


class Net(nn.Module):
    def __init__(self, mode, padding_idx=None):
        super().__init__()
        self.table, self.out, self.mode = nn.Embedding(len(KEYS), 3, padding_idx), nn.Linear(3, 1), mode

    def forward(self, keys):
        if self.mode == "rows":
            rows = self.table(keys[:, 0]) * self.table.weight[keys[:, 1]]
        else:
            table = self.table
            rows = functional.embedding_bag(keys, table.weight, mode=self.mode, padding_idx=table.padding_idx)
        return self.out(rows)[:, 0]


def make(optimizers=lambda m: [optim.Adam(m.parameters(), 0.05)], mode="rows", padding=None, **options):
    with SEEDING:
        torch.manual_seed(3)
        model = Net(mode, padding)
    ss.job().all_gather(None)
    optimizers = optimizers(model)
    return model, optimizers, ss.torch.Trainer(model, *optimizers, **{"keyed": [PATH]} | options)


def train(model, optimizers, some, micro_batches=1):
    for whole in some:
        model.zero_grad()
        for part in zip(*(x.chunk(micro_batches) for x in whole), strict=True):
            keys, target = ss.job().shard(part)
            (functional.mse_loss(model(keys), target) / micro_batches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()


def values(model, optimizers):
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return copy.deepcopy((dict(model.state_dict()), states))


def plainly(start, optimizers, mode, padding, settings):
    """Keys with no row are put back to their start values, and their state to that of an unused row."""
    with SEEDING:
        torch.manual_seed(3)
        model = Net(mode, None if padding is None else int(KEYS.searchsorted(padding)))
    model.table.weight = table = nn.Parameter(torch.cat([start, 0 * start[:1]]))
    optimizers, known = optimizers(model), Dictionary(settings.admit, settings.expire, padding)
    for keys, target in BATCHES:
        train(model, optimizers, [(torch.searchsorted(ALL, keys), target)])
        known.train_on(keys.numpy())
        lacks = np.flatnonzero(known.lacks())
        table.data[lacks] = start[lacks]
        for state in (x for o in optimizers for x in o.state.get(table, {}).values() if x.dim()):
            state[lacks] = state[-1].clone()
    stored = {f"{PATH}.keys": ALL[~known.lacks()], f"{PATH}.values": table.data[:-1][~known.lacks()]}
    return stored | {f"out.{name}": x for name, x in model.out.state_dict().items()}, known.figures


def dense_first(model):
    return [optim.SGD(model.out.parameters(), 0.1), optim.Adagrad([model.table.weight], 0.1, 0, 0, 0.2)]


@pytest.mark.parametrize(
    ("optimizers", "mode", "padding", "settings", "layout"),
    [
        (lambda m: [optim.AdamW(m.parameters(), 0.05)], "rows", None, ss.Keyed(admit=2, expire=3), (2, 2)),
        (lambda m: [optim.SGD(m.parameters(), 0.1, 0.9)], "rows", 5, ss.Keyed(), (3, 0)),
        (lambda m: [optim.Adam(m.parameters(), weight_decay=0.1)], "mean", 0, ss.Keyed(admit=3), (1, 3)),
        (dense_first, "max", 1, ss.Keyed(admit=2, expire=1), (2, 1)),
        (lambda m: [RowWiseAdagrad(m.parameters())], "sum", None, ss.Keyed(admit=2, expire=4), (2, 2)),
        (lambda m: [optim.Rprop(m.parameters())], "rows", None, ss.Keyed(expire=2), (1, 2)),
    ],
)
def test_the_numbers_of_a_dictionary_of_rows(optimizers, mode, padding, settings, layout):
    def script(job, micro_batches=2):
        model, own, trainer = make(optimizers, mode, padding, keyed={"table/weight": settings})
        with trainer, torch.no_grad():
            start = model.table(ALL.view(torch.uint64))
            job.all_gather(None)
            with torch.enable_grad():
                train(model, own, BATCHES, micro_batches)
            return start, values(model, own)[0], trainer.stats()["keyed"][PATH]

    start, *alone = script(ss.job(), 1)
    expected, figures = plainly(start, optimizers, mode, padding, settings)
    assert padding is None or not start[KEYS.searchsorted(padding)].any()
    for found in [(start, *alone), *run_cluster(script, *layout)]:
        assert_same(found[:2], (start, expected), 1e-5)
        assert found[2] == figures


def test_checkpoints_resume_with_the_same_bits_and_are_exported_and_read(tmp_path):
    def run(stop, folder):
        checkpoint = ss.Checkpoint(tmp_path / folder, 2, background=True, incremental=True)
        model, optimizers, trainer = make(keyed={PATH: ss.Keyed(admit=2, expire=4)}, checkpoint=checkpoint)
        with trainer, torch.no_grad():
            with torch.enable_grad():
                train(model, optimizers, BATCHES[trainer.step_count : stop])
            return values(model, optimizers), model.table(ALL)

    run(5, "broken")
    expected = run(STEPS, "whole")
    assert_same(run_cluster(lambda job: run(STEPS, "broken"), 1, 3)[0], expected, 0)
    assert_same(torch.from_numpy(ss.Reader(tmp_path / "broken").rows(PATH, KEYS)), expected[1], 0)
    result = CliRunner().invoke(app, ["export", str(tmp_path / "whole"), str(tmp_path / "model.safetensors")])
    assert result.exit_code == 0, result.output
    model, optimizers, _ = make()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(values(model, optimizers)[0], expected[0][0], 0)


@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_take_a_job_back(order):
    def script(job):
        model, optimizers, trainer = make()
        train(model, optimizers, BATCHES[:3])
        saved = [(each, copy.deepcopy(each.state_dict())) for each in (model, *optimizers)]
        train(model, optimizers, BATCHES[3:6])
        first = values(model, optimizers)
        train(model, optimizers, BATCHES[6:])
        for each, state in saved[::order]:
            each.load_state_dict(state)
        train(model, optimizers, BATCHES[3:6])
        return first, values(model, optimizers), str(trainer.plan)

    for first, second, plan in run_cluster(script, 2, 2):
        assert_same(second, first, 1e-6)
        assert_same(first[1][0][0]["keys"], first[0][f"{PATH}.keys"], 0)
        assert "float32[keys, 3]  keyed" in plan and f"{len(first[0][f'{PATH}.keys'])} rows" in plan


def test_start_values_follow_the_first_trainers_seed_and_the_declared_rows(tmp_path):
    def start(seed, **options):
        torch.manual_seed(seed)
        with ss.torch.deferred():
            model = nn.Embedding(300_000, 4)
            nn.init.normal_(model.weight, 5, 0.1)
        trainer = ss.torch.Trainer(model, keyed=["weight"], **options)
        return trainer, model(torch.arange(-500, 500)).detach()

    (_, first), (_, same), (_, other) = start(1), start(1), start(2)
    assert torch.equal(first, same) and (first - other).std() > 0.1
    assert (first.mean(), first.std()) == pytest.approx((5, 0.1), abs=0.01)
    pretrained = torch.randn(500, 4)
    ss.torch.Trainer(nn.Embedding.from_pretrained(pretrained.clone())).save(tmp_path)
    assert_same(start(1, start_from=tmp_path)[1], torch.cat([first[:500], pretrained]), 0)


@pytest.mark.parametrize(("dtype", "cast"), [(torch.float32, torch.int64), (torch.int64, torch.int32)])
@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_cast_that_may_lose_a_keys_bits_is_an_error(dtype, cast, good_calls):
    model = Net("rows")
    model.forward = lambda x: model.table(x[:, 0].to(cast) + 1)
    ss.torch.Trainer(model, keyed=[PATH])
    for _ in range(good_calls):
        model(torch.tensor([[2**24 - 1, 2**40]], dtype=dtype))
    with pytest.raises(OverflowError, match=f"key for {PATH} was cast from a {dtype}"):
        model(torch.tensor([[2**40, 0]], dtype=dtype))


def load(model, keys, rows):
    model.table.load_state_dict({"weight.keys": keys, "weight.values": torch.zeros(rows, 3)})


def tied():
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m, o: m.table.weight.sum(), "sum needs a table of numbered rows"),
        (lambda m, o: m.table.weight[:3], "A slice needs"),
        (lambda m, o: copy.deepcopy(m), "a copy needs .* state_dict"),
        (lambda m, o: m.table.weight.grad.abs(), "abs of a gradient needs"),
        (lambda m, o: m.table.requires_grad_(False) and o.step(), "frozen .* would expire"),
        (lambda m, o: load(m, torch.tensor([1, 1]), 2), "each of 1 distinct keys"),
        (lambda m, o: load(m, torch.tensor([1, 2]), 3), r"was given \[3, 3\]"),
        (lambda m, o: load(m, torch.ones(1), 1), "vector of int64"),
        (lambda m, o: make(lambda m: [optim.ASGD(m.parameters())]), "a new key's 'ax'"),
        (lambda m, o: make(lambda m: [optim.SGD(m.parameters()) for _ in "ab"]), "several optimizers"),
        (lambda m, o: ss.torch.Trainer(tied(), keyed=["1.weight"]), "a Linear shares it"),
        (lambda m, o: ss.torch.Trainer(nn.Embedding(3, 3, max_norm=1), keyed=["*"]), "max_norm needs"),
    ],
)
def test_refusals(act, message):
    model, optimizers, _ = make(keyed={PATH: ss.Keyed(expire=5)})
    train(model, optimizers, BATCHES[:1])
    before = values(model, optimizers)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        act(model, *optimizers)
    assert_same(values(model, optimizers), before, 0)
