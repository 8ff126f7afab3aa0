"""Losing trainers and servers of a PyTorch job, at every point of a step. The bits must not change."""

import copy
import functools
import math
import random

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import splitstep as ss
from splitstep._cluster.errors import JobError
from tests.cluster.faults import After, strike
from tests.cluster.memory import Network, run_cluster
from tests.engine.test_replacing import random_faults
from tests.torch_trainer import cases
from tests.torch_trainer.cases import assert_same

BATCHES = [[3, 1], [1, 2]]  # By epoch and trainer, so that each is once left behind in `join`.
OPTIONS = {"replaceable": True, "copies": 2}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item, self.rare = nn.Embedding(4201, 2), nn.Embedding(9, 2), nn.Linear(2, 2)
        self.out = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        generator = torch.Generator().manual_seed(0)
        for param in self.parameters():
            param.data.normal_(generator=generator)

    def forward(self, ids, rare):
        rows = self.user(ids[:, 0]) * self.item(ids[:, 1] << 40)
        return self.out(self.rare(rows) if rare else rows)[:, 0]


def script(job, folder):
    """Accumulates, clips, has two optimizers, and schedulers by step and by epoch."""
    with cases.SEEDING:
        torch.manual_seed(0)
        model = Net()
    tables = optim.Adam([model.user.weight, model.item.weight], 0.1)
    dense = optim.SGD([*model.rare.parameters(), *model.out.parameters()], 0.1, 0.9)
    by_step, by_epoch = (optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (tables, dense))
    start = copy.deepcopy(model.user.state_dict())
    keyed, checkpoint = {"item.weight": ss.Keyed(admit=2, expire=2)}, ss.Checkpoint(folder, 2, keep=None)
    objects = model, tables, dense, by_step, by_epoch
    with ss.torch.Trainer(*objects, keyed=keyed, checkpoint=checkpoint, timeout=60) as trainer:
        model.user.load_state_dict({"weight": start["weight"] / 2})
        extra = trainer.extra
        losses = extra.setdefault("losses", [])
        for epoch in range(extra.get("epoch", 0), len(BATCHES)):
            for number in range(extra.get("batches", 0), BATCHES[epoch][job.index]):
                extra["batches"] = number + 1
                for micro in range(2):
                    seed = sum(filter(None, job.all_gather(1000 * epoch + 10 * number + micro)))
                    ids, target = cases.batch(seed + 100 * job.index, 4 + job.index)
                    loss = functional.mse_loss(model(ids, rare=job.index and not micro), target)
                    loss.backward()
                    losses.append(loss.item())
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                tables.step()
                dense.step()
                model.zero_grad()
                by_step.step()
            trainer.join()
            by_epoch.step()
            extra.update(epoch=epoch + 1, batches=0)
    states = [each.state_dict() for each in (model, tables, dense)]
    rates = [each.get_last_lr() for each in (by_step, by_epoch)]
    arrays = copy.deepcopy([dict(states[0]), states[1]["state"], states[2]["state"]])
    return arrays, rates, trainer.step_count, losses


def run(folder, network, trainers=2):
    results = run_cluster(functools.partial(script, folder=folder), trainers, 2, network=network, **OPTIONS)
    return results, [(reader := ss.Reader(folder)).step_count, reader.rows("out.1.weight", [0])]


@pytest.fixture(autouse=True)
def one_seed(monkeypatch):
    """Trainers that are threads share a generator, whose seed a replacement must not see change."""
    monkeypatch.setattr(torch, "initial_seed", lambda: 0)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return functools.cache(lambda trainers=2: run(tmp_path_factory.mktemp("job"), Network(), trainers))


def after_commit(count, trainer="trainer-0"):
    return After("reply", "report", sender=trainer, count=count)


LOSSES = {
    # A step is four commits, and the first report of trainer 0 only installs the rule.
    **{f"after commit {n}": [(after_commit(n + 1), ["trainer-0"])] for n in (0, 1, 5, 6, 7, 8, 12, 13, 16)},
    "after the last step before a join": [(after_commit(4, "trainer-1"), ["trainer-1"])],
    "while it is left behind": [(after_commit(10), ["trainer-1"])],
    "while it catches up": [(After("reply", op="the end of join", count=3), ["trainer-1"])],
    "once it has caught up": [(After("reply", op="the end of the end of join"), ["trainer-1"])],
    "during load_state_dict": [(After("reply", op="load_state_dict", count=2), ["trainer-0"])],
    "during a save": [(After("reply", "defer"), ["trainer-0"])],
    "all the trainers": [(after_commit(4), ["trainer-0", "trainer-1"])],
    "a replacement": [(after_commit(6), ["trainer-0"]), (after_commit(1), ["trainer-0"])],
    "each server, before a step": [(after_commit(3), ["server-0"]), (After("reply", "copied"), ["server-1"])],
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_loss_changes_no_bit(tmp_path, undisturbed, case):
    network = strike(Network(), *LOSSES[case])
    assert_same(run(tmp_path, network), undisturbed(), 0)
    assert len(network.lost) == sum(len(victims) for _, victims in LOSSES[case])


@pytest.mark.parametrize("seed", range(4))
def test_random_losses_change_no_bit(tmp_path, undisturbed, seed):
    trainers = 1 + seed % 2
    network = strike(Network(seed), *random_faults(random.Random(seed), trainers, 250 * trainers))
    assert_same(run(tmp_path, network, trainers), undisturbed(trainers), 0)
    assert network.lost


def with_dropout(job, passes=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = optim.RMSprop(model.parameters())
    with ss.torch.Trainer(model, optimizer) as trainer:
        for step in range(trainer.step_count, 5):
            assert trainer.step_count == step
            optimizer.zero_grad()
            for _ in range(passes):
                model(torch.randint(9, (4, 2))).mean().backward()
            optimizer.step()
            job.all_gather(torch.rand(1))
    return copy.deepcopy(dict(model.state_dict()))


@pytest.mark.parametrize("commit", [5, 6])
def test_a_replacement_draws_the_same_random_numbers(commit):
    network = strike(Network(), (after_commit(commit + 1), ["trainer-0"]))
    (found,) = run_cluster(with_dropout, 1, 2, network=network, **OPTIONS)
    assert_same(found, with_dropout(ss.job()), 1e-6)
    assert network.lost


def steered_by_its_loss(job, seen):
    """Two optimizers take turns. A step draws its batch, and its loss and norm set the next one's rate."""
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"rows": nn.Embedding(4201, 4), "raw": nn.Embedding(9, 4), "out": nn.Linear(4, 4201)}
    )
    first = optim.AdamW([model.rows.weight, model.raw.weight], 0.1)
    second = optim.Adagrad(model.out.parameters(), 0.1)
    model.forward = lambda ids: model.out(functional.dropout(model.rows(ids) + model.raw(ids << 40)))
    with ss.torch.Trainer(model, first, second, keyed={"raw.weight": ss.Keyed(admit=2)}) as trainer:
        for step in range(trainer.step_count, 4):
            ids, values = torch.randint(9, (6,)), []
            for optimizer in (first, second):
                model.zero_grad()
                (loss := functional.cross_entropy(model(ids), ids)).backward()
                values += loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
                optimizer.step()
            first.param_groups[0]["lr"] = 1 / sum(values)
            seen.add((step, *values))
    return copy.deepcopy(dict(model.state_dict()))


@pytest.mark.parametrize(
    "losses",
    [
        *([(after_commit(commit + 1), ["trainer-0"])] for commit in (4, 5, 6, 7, 8)),
        [(after_commit(9), ["trainer-0", "server-1"])],
        [(after_commit(9), ["trainer-0", "server-0"]), (After("reply", "copied"), ["trainer-0", "server-1"])],
    ],
)
def test_a_replacement_reads_what_the_lost_trainer_read(losses):
    def outcome(network):
        script = functools.partial(steered_by_its_loss, seen=(seen := set()))
        return run_cluster(script, 1, 2, network=network, **OPTIONS), sorted(seen)

    assert_same(outcome(network := strike(Network(), *losses)), outcome(Network()), 0)
    assert len(network.lost) == sum(len(victims) for _, victims in losses)


def with_overflow(job, seen):
    """A `GradScaler` leaves out the second step. The loss reads whole tables, and is summed after a step."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"rows": nn.Embedding(4201, 2), "bags": nn.EmbeddingBag(4201, 2)})
    model.scale, model.signs = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor([1, -1]), False)
    optimizer, scaler = (
        optim.Adagrad([p for p in model.parameters() if p.requires_grad]),
        torch.GradScaler("cpu"),
    )
    with ss.torch.Trainer(model, optimizer, scaler) as trainer:
        for batch in range(trainer.extra.get("batches", 0), 4):
            trainer.extra["batches"], ids = batch + 1, torch.tensor([[batch, 4200]])
            optimizer.zero_grad()
            rows = model.bags(ids) * model.scale * model.signs + model.bags.weight.detach().sum(0)
            loss = functional.cross_entropy(rows @ model.rows.weight.T / 100, ids[:, 0])
            scaler.scale(loss).backward(retain_graph=True)
            scaler.scale(loss * (math.inf if batch == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            trainer.extra["sum"] = trainer.extra.get("sum", 0) + loss.item()
            seen.add((batch, loss.item()))
    assert trainer.step_count == 3
    return copy.deepcopy(dict(model.state_dict())), trainer.extra["sum"], scaler.get_scale()


@pytest.mark.filterwarnings("ignore:.*reads all of the table")
@pytest.mark.parametrize("commits", [[4], [6], [8], [9], [5, 1]], ids=str)
def test_a_replacement_repeats_a_step_that_overflowed(commits):
    def outcome(network):
        script = functools.partial(with_overflow, seen=(seen := set()))
        return run_cluster(script, 1, 2, network=network, **OPTIONS), sorted(seen)

    losses = [(after_commit(count + (not index)), ["trainer-0"]) for index, count in enumerate(commits)]
    assert_same(outcome(network := strike(Network(), *losses)), outcome(Network()), 0)
    assert len(network.lost) == len(commits)


def test_a_replacement_does_not_take_one_loss_s_backward_for_another_s():
    def adversarial(job):
        model = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 1))
        maker, critic = (optim.SGD(module.parameters()) for module in model)
        with ss.torch.Trainer(model, critic, maker) as trainer:
            for step in range(trainer.step_count, 3):
                critic.zero_grad()
                model[1](model[0](torch.tensor(step)).detach()).backward()
                critic.step()
                maker.zero_grad()
                (-model(torch.tensor(step))).backward()
                maker.step()

    with pytest.raises(JobError, match=r"backward\(\) and step\(\) differ from the lost trainer's"):
        run_cluster(adversarial, 1, 2, network=strike(Network(), (after_commit(4), ["trainer-0"])), **OPTIONS)


def test_a_replacement_that_makes_other_calls_is_out_of_step():
    network = strike(Network(), (after_commit(5), ["trainer-0"]))
    with pytest.raises(JobError, match=r"backward\(\) and step\(\) differ from the lost trainer's"):
        run_cluster(lambda job: with_dropout(job, 1 + len(network.lost)), 1, 2, network=network, **OPTIONS)


@pytest.mark.parametrize("seed", range(3))
def test_under_staleness_each_batch_is_applied_once(seed):
    def count_batches(job):
        model = nn.Embedding.from_pretrained(torch.zeros(20, 1), freeze=False)
        optimizer = optim.SGD(model.parameters(), 1.0)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step + 1)
        with ss.torch.Trainer(model, optimizer, scheduler, strategy=ss.Servers(staleness=2)) as trainer:
            while (done := trainer.extra.get("batches", 0)) < 10:
                trainer.extra["batches"] = done + 1
                optimizer.zero_grad()
                model(torch.tensor(job.index * 10 + done)).backward()
                optimizer.step()
                scheduler.step()
        return trainer.step_count, model.weight.data.flatten().tolist()

    network = strike(Network(seed), *random_faults(random.Random(seed), 2, 200))
    expected = 20, [-1.0 - row % 10 for row in range(20)]
    assert run_cluster(count_batches, 2, 2, network=network, **OPTIONS) == [expected] * 2
    assert network.lost


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.torch.Trainer(nn.Linear(1, 1), strategy=ss.Hybrid()), "needs the Servers strategy"),
        (lambda: ss.torch.Trainer(nn.Linear(1, 1, dtype=torch.cfloat)), "cannot hold weight"),
        (lambda: ss.torch.Trainer(nn.Embedding(1, 1, max_norm=1)), "max_norm, which rewrites rows"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        run_cluster(lambda job: make(), 1, 2, **OPTIONS)
