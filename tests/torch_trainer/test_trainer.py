"""What `ss.torch.Trainer` does besides a plain step: weights, joining, staleness, the plan and refusals."""

import copy
import gc
import io
import weakref
from dataclasses import replace

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import splitstep as ss
from splitstep._cluster.errors import JobError
from splitstep._engine.shards import ShardGroup
from splitstep._tables import _native
from tests.cluster.memory import run_cluster
from tests.torch_trainer import cases
from tests.torch_trainer.cases import ROWS, WIDTH, Case, assert_same, batch, build, final_values, using

ADAM = replace(using(optim.Adam, 0.01), scheduler=lambda o: optim.lr_scheduler.StepLR(o, 2, 0.5))


def attach(case=ADAM, **options):
    model, (optimizer,), schedulers = build(case, attached=True)
    return model, optimizer, schedulers, ss.torch.Trainer(model, optimizer, *schedulers, **options)


def step(model, optimizer, schedulers, x, y):
    optimizer.zero_grad()
    functional.mse_loss(model(x), y.double()).backward()
    cases.clip(model)
    optimizer.step()
    for scheduler in schedulers:
        scheduler.step()


def plainly(batches, case=ADAM):
    model, (optimizer,), schedulers = build(case, attached=False)
    for parts in batches:
        step(model, optimizer, schedulers, *map(torch.cat, zip(*parts, strict=True)))
    return final_values(model, [optimizer])


@pytest.mark.parametrize(("servers", "counts"), [(0, [1, 3, 0]), (2, [2, 4])])
def test_trainers_that_have_joined_catch_up(servers, counts):
    def script(job):
        model, optimizer, schedulers, trainer = attach()
        for epoch in range(2):
            for number in range(counts[job.index - epoch]):
                step(model, optimizer, schedulers, *batch(100 * epoch + 10 * number + job.index, 4))
            trainer.close() if epoch else trainer.join()
        assert trainer.step_count == 2 * max(counts)
        return final_values(model, [optimizer])

    ranks = range(len(counts))
    expected = plainly(
        [batch(100 * epoch + 10 * number + rank, 4) for rank in ranks if number < counts[rank - epoch]]
        for epoch in range(2)
        for number in range(max(counts))
    )
    for found in run_cluster(script, len(counts), servers, seed=servers):
        assert_same(found, expected, 1e-11)


def test_every_trainer_starts_with_the_first_ones_values():
    def script(job):
        generator = torch.Generator().manual_seed(job.index)
        model = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        for tensor in (*model.parameters(), model[2].running_mean):
            tensor.data.normal_(generator=generator)
        before = copy.deepcopy(model.state_dict())
        ss.torch.Trainer(model)
        return before, copy.deepcopy(model.state_dict())

    for servers in (0, 1):
        (start, first), (_, second) = run_cluster(script, 2, servers)
        assert_same([first, second], [start, start], 0)


@pytest.mark.parametrize("servers", [0, 1])
def test_a_model_with_no_table_averages_its_buffers(servers):
    x = torch.arange(8.0).view(4, 2)

    def script(job):
        model = nn.BatchNorm1d(2, momentum=1.0)
        optimizer = optim.SGD(model.parameters(), 1.0)
        with ss.torch.Trainer(model, optimizer):
            model(job.shard(x)).mean().backward()
            optimizer.step()
        return model.running_mean, model.num_batches_tracked, model.bias.data

    expected = x.mean(0), torch.tensor(1), torch.full((2,), -0.5)
    assert_same(run_cluster(script, 2, servers), [expected, expected], 1e-6)


def test_bags_of_different_sizes_need_a_weight():
    def script(job):
        model = nn.EmbeddingBag.from_pretrained(torch.zeros(3, 1), freeze=False, mode="sum")
        trainer = ss.torch.Trainer(model)
        inputs = [([0, 0, 1], [0]), ([2, 2], [0, 1, 2])][job.index]
        with pytest.raises(RuntimeError, match=r"leading sizes \[\d, 3\].*trainer.weight"):
            model(*map(torch.tensor, inputs)).mean().backward()
        trainer.weight = len(inputs[1])
        model(*map(torch.tensor, inputs)).mean().backward()
        assert trainer.weight is None
        return model.weight.grad.flatten().tolist()

    assert run_cluster(script, 2, 1) == [[0.5, 0.25, 0.5]] * 2


def test_one_trainer_alone_may_read_the_gradients():
    def script(job):
        model, _, _, _ = attach()
        x, y = job.shard(batch(0))
        functional.mse_loss(model(x), y.double()).backward()
        return job.index and model.a.weight.grad.norm()

    model, *_ = build(ADAM, attached=False)
    functional.mse_loss(model(batch(0)[0]), batch(0)[1].double()).backward()
    assert_same(run_cluster(script, 2, 2)[1], model.a.weight.grad.norm(), 1e-12)


@pytest.mark.parametrize(
    "name", ["Adam with OneCycle", "RMSprop", "accumulation", "reloading", "a tied head"]
)
def test_a_lone_stale_trainer_has_the_plain_numbers(name):
    case = cases.CASES[name]
    (found,) = run_cluster(lambda job: cases.run(case, True, strategy=ss.Servers(staleness=1)), 1, 2)
    assert_same(found, cases.run(case, attached=False), case.tolerance)


def test_stale_trainers_apply_every_step_once():
    def script(job):
        model = nn.ModuleDict({"table": nn.Embedding(4, 1), "head": nn.Linear(1, 1)})
        for param in model.parameters():
            nn.init.zeros_(param)
        optimizer = optim.SGD(model.parameters(), 1.0)
        with ss.torch.Trainer(model, optimizer, strategy=ss.Servers(staleness=2)) as trainer:
            for _ in range(3 + 4 * job.index):
                optimizer.zero_grad()
                (model["table"](torch.tensor([0, 1 + job.index])).sum() + model["head"].bias).backward()
                optimizer.step()
        return trainer.step_count, model["table"].weight.data.flatten().tolist(), model["head"].bias.item()

    assert run_cluster(script, 2, 2, seed=1) == [(10, [-10, -3, -7, 0], -10)] * 2


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Rprop])
def test_lazy_updates_only_the_rows_that_were_looked_up(kind):
    start = torch.arange(8.0).view(4, 2)
    model = nn.Embedding.from_pretrained(start.clone(), freeze=False)
    optimizer = kind(model.parameters(), 0.1)
    ss.torch.Trainer(model, optimizer, lazy=["weight"])
    seen = []
    for row in (1, 2):
        optimizer.zero_grad()
        model(torch.tensor(row)).sum().backward()
        optimizer.step()
        seen.append(model.weight.detach().clone())
    assert [
        (after != before).any(1).tolist() for before, after in zip([start, *seen], seen, strict=False)
    ] == [
        [False, True, False, False],
        [False, False, True, False],
    ]


def test_a_call_of_the_model_pulls_once(monkeypatch):
    pulls, pull = [], ShardGroup.pull
    monkeypatch.setattr(ShardGroup, "pull", lambda *args: pulls.append(args[1].counts) or pull(*args))
    model, optimizer, schedulers, _ = attach(cases.CASES["weight[ids]"])
    for number in range(3):
        pulls.clear()
        step(model, optimizer, schedulers, *batch(number, 5 + number))
        assert [len(tables) for tables in pulls] == ([3] if number else [1, 1, 1])


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs a PyTorch with OpenMP")
def test_the_kernels_give_the_same_bits_on_pytorchs_threads():
    def train(threads):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        model = nn.Embedding(20_000, 32)
        optimizer = optim.Adam(model.parameters())
        with ss.torch.Trainer(model, optimizer):
            assert _native.use_openmp(threads > 1) == (threads > 1)
            for _ in range(3):
                model(torch.randint(20_000, (20_000,))).square().sum().backward()
                optimizer.step()
        return model.weight.detach().clone()

    assert_same(train(3), train(1), 0)


def test_compiled_models():
    case = Case(wrap=lambda model: torch.compile(model, backend="aot_eager"), steps=3)
    assert_same(cases.run(case, attached=True), cases.run(Case(steps=3), attached=False), 1e-11)


def test_grad_scaler_skips_a_step_that_overflows_in_a_table():
    def run(attached):
        model, (optimizer,), _ = build(cases.in_float32(using(optim.Adam, 0.01, fused=True)), attached)
        scaler = torch.amp.GradScaler("cpu", 4.0)
        trainer = attached and ss.torch.Trainer(model, optimizer, scaler)
        for number in range(3):
            optimizer.zero_grad()
            x = ss.job().shard(batch(number)[0])
            scaler.scale(model(x).mean() + model.a(x).mean() * (3e38 if number == 1 else 0) * 1e3).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2 and (not trainer or trainer.step_count == 2)
        return final_values(model, [optimizer])

    assert_same(run_cluster(lambda job: run(True), 2, 1)[0], run(False), 2e-5)


def test_a_backward_that_fails_leaves_the_gradients_as_they_were():
    def fail(gradient):
        raise MemoryError

    def script(job):
        model, optimizer, _, _ = attach()
        x, y = job.shard(batch(0))
        for fails in (False, True):
            hook = model.out[0].register_full_backward_hook(
                lambda *_, fails=fails: fail(0) if fails else None
            )
            try:
                functional.mse_loss(model(x), y.double()).backward()
            except MemoryError:
                assert fails
            hook.remove()
        cases.clip(model)
        optimizer.step()
        return final_values(model, [optimizer])

    assert_same(run_cluster(script, 2, 1)[0], plainly([[batch(0)]]), 1e-11)


def test_another_trainer_may_follow_a_closed_one():
    model, optimizer, schedulers, trainer = attach()
    for number in range(4):
        step(model, optimizer, schedulers, *batch(number))
        if number == 1:
            with pytest.raises(RuntimeError, match=r"already has an ss.torch.Trainer. close\(\)"):
                ss.torch.Trainer(model, optimizer)
            trainer.close()
            with pytest.raises(RuntimeError, match="is closed"):
                optimizer.step()
            ss.torch.Trainer(model, optimizer)
    assert_same(final_values(model, [optimizer]), plainly([batch(n)] for n in range(4)), 1e-11)


def test_a_pickled_model_is_a_plain_one():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1))
    ss.torch.Trainer(model)
    torch.save(model, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(twin[0].weight) is nn.Parameter
    assert_same(twin(torch.arange(5)), model(torch.arange(5)), 0)


def test_a_copy_of_an_optimizer_has_the_tables_state():
    model, optimizer, schedulers, _ = attach()
    step(model, optimizer, schedulers, *batch(0))
    assert_same(copy.deepcopy(optimizer).state_dict()["state"], optimizer.state_dict()["state"], 0)


def test_a_hook_that_sees_one_trainers_gradient_warns():
    def script(job):
        model, optimizer, schedulers, _ = attach()
        model.out[0].bias.register_hook(torch.tanh)
        step(model, optimizer, schedulers, *batch(job.index))

    with pytest.warns(UserWarning, match="A hook on out.0.bias sees this trainer's own gradient"):
        run_cluster(script, 2, 0)


def test_the_tables_are_freed_with_the_model():
    model, optimizer, schedulers, trainer = attach()
    step(model, optimizer, schedulers, *batch(0))
    store = weakref.ref(trainer._engine.shards.local.store)
    del model, optimizer, schedulers, trainer
    gc.collect()
    assert store() is None


def test_the_plan_and_the_figures():
    def script(job):
        model, *_ = build(cases.in_float32(cases.CASES["a tied head"]), attached=True)
        model.extra = nn.Embedding(3, 2)
        groups = [{"params": [model.b.weight]}, {"params": [model.bag.weight], "weight_decay": 0.1}]
        optimizers = optim.Adam(groups), optim.RMSprop([model.extra.weight])
        trainer = ss.torch.Trainer(model, *optimizers)
        model(batch(0)[0]).sum().backward()
        optimizers[0].step()
        return trainer.plan, trainer.stats()

    ((plan, stats),) = run_cluster(script, 1, 2)
    assert plan.tables == ["b.weight", "bag.weight", "extra.weight"]
    assert [" ".join(line.split()) for line in str(plan).splitlines()[:5]] == [
        "Plan for Net: 1 trainer, 2 servers, Hybrid()",
        "parameter shape kind blocks why",
        "a.weight float32[4201, 4] dense 1 in each trainer a Linear shares it",
        "b.weight float32[4201, 4] table 2 on servers 0, 1 an update costs the rows touched",
        "bag.weight float32[4201, 4] table 2 on servers 0, 1 an update costs all its rows, since Adam adds "
        "weight_decay to every row's gradient",
    ]
    assert "since RMSprop runs as itself" in plan._repr_html_()
    assert stats["step"] == 1 and stats["examples_per_second"] > 0 and len(stats["servers"]) == 2


def test_a_read_of_a_whole_table_that_takes_a_gradient_warns_once():
    model, *_ = attach()
    with pytest.warns(UserWarning, match="sum reads all of the table a.weight") as caught:
        model.a.weight.sum() + model.a.weight.mean()
    assert [warning.filename for warning in caught] == [__file__]


class Normalized(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 100.0)
        super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: ss.torch.Trainer(m, optim.LBFGS(m.parameters())), "LBFGS decides"),
        (lambda m: ss.torch.Trainer(m, optim.Adafactor(m.parameters())), "Adafactor cannot update a.weight"),
        (lambda m: ss.torch.Trainer(m, optim.Muon([m.b.weight])), "Muon .* depends on other rows"),
        (lambda m: ss.torch.Trainer(m, Normalized(m.parameters())), "Normalized .* depends on other rows"),
        (lambda m: ss.torch.Trainer(nn.DataParallel(m)), "wrapped in DataParallel"),
        (lambda m: ss.torch.Trainer(m, strategy=ss.Geo()), "has no Geo"),
        (lambda m: ss.torch.Trainer(m, strategy=ss.Servers(1, 0.1)), "no delay_compensation"),
        (lambda m: ss.torch.Trainer(m, lazy=["out/0/weight"]), "out.0.weight, which is no table"),
        (lambda m: ss.torch.Trainer(m, tables=["a.wieght"]), "nearest are 'a/weight'"),
        (lambda m: ss.Trainer(m, optim.SGD(m.parameters())), r"use splitstep.torch.Trainer\(model"),
        (lambda m: m.a.weight.register_hook(abs) and ss.torch.Trainer(m), "a.weight has a hook"),
        (lambda m: m.b.weight.register_post_accumulate_grad_hook(id) and ss.torch.Trainer(m), "has a hook"),
        (lambda m: ss.torch.Trainer(m, m), "not a Net"),
        (lambda m: ss.torch.Trainer(m.forward), "takes a torch.nn.Module"),
        (lambda m: ss.torch.Trainer(nn.Sequential(m, nn.LazyLinear(1))), "1.weight has no shape yet"),
        (lambda m: ss.torch.Trainer(nn.Sequential(m, nn.Linear(1, 1, device="meta"))), "on the meta device"),
    ],
)
def test_refusals_leave_the_model_as_it_was(make, message):
    model = cases.Net()
    with pytest.raises((TypeError, ValueError), match=message):
        make(model)
    assert all(type(param) is nn.Parameter for param in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, o: m.a.weight.data.mul_(2), "mul_ would write to the table a.weight"),
        (lambda m, o: m.a.weight.data[3].zero_(), "only a copy"),
        (lambda m, o: m.state_dict()["a.weight"].add_(1), "only a copy"),
        (lambda m, o: nn.init.normal_(m.a.weight), "would write to the table"),
        (lambda m, o: optim.SGD(m.parameters()).step(), "would write to the table"),
        (lambda m, o: m.a.weight.grad.add_(1), "add_ cannot be applied to the gradient"),
        (lambda m, o: setattr(m.a.weight, "grad", torch.zeros(ROWS, WIDTH)), "Assigning to it"),
        (lambda m, o: m.a.weight.register_hook(print), "A hook cannot"),
        (lambda m, o: o.state.pop(m.a.weight) or o.step(), "state for a.weight is on the shards"),
        (lambda m, o: [state["exp_avg"] for state in o.state.values()], "is on the shards"),
        (lambda m, o: [v.zero_() for v in o.state[m.a.weight].values()], "is on the shards"),
        (lambda m, o: [v.data.mul_(2) for _, v in o.state[m.a.weight].items()], "is on the shards"),
        (lambda m, o: [v.to(torch.half) for v in o.state[m.a.weight].values()], "is on the shards"),
        (lambda m, o: [o.state[m.a.weight][key] for key in o.state[m.a.weight]], "is on the shards"),
        (lambda m, o: (m.a.weight.grad, o.zero_grad())[0].norm(), "from before zero_grad"),
        (lambda m, o: setattr(m.a.weight, "grad", (m.a.weight.grad, o.zero_grad())[0]), "Assigning to it"),
        (lambda m, o: m.a.float(), "cannot change its dtype"),
        (lambda m, o: m.a(torch.tensor([-1])), "id -1 is before the start of a.weight"),
        (lambda m, o: m(torch.full((1, 5), ROWS)), f"id {ROWS} is past the end of .*a.weight"),
        (lambda m, o: m.a(torch.zeros(1)), "must be int64 or int32"),
        (lambda m, o: o.param_groups[0].update(amsgrad=True) or o.step(), "now needs max_exp_avg_sq"),
    ],
)
def test_what_cannot_be_exact_is_refused_and_training_goes_on(change, message):
    model, optimizer, schedulers, _ = attach()
    step(model, optimizer, schedulers, *batch(0))
    with pytest.raises((RuntimeError, IndexError), match=message):
        change(model, optimizer)
    optimizer.param_groups[0]["amsgrad"] = False
    step(model, optimizer, schedulers, *batch(1))
    assert_same(final_values(model, [optimizer]), plainly([[batch(0)], [batch(1)]]), 1e-11)


def other_rate(job):
    model, optimizer, schedulers, _ = attach(using(optim.SGD, 0.1 + job.index))
    step(model, optimizer, schedulers, *batch(job.index))


def other_scale(job):
    model, optimizer, _, _ = attach()
    model(batch(job.index)[0]).mean().backward()
    model.a.weight.grad /= 1 + job.index
    optimizer.step()


def other_values(job):
    model, *_ = attach()
    model.a.load_state_dict({"weight": torch.full((ROWS, WIDTH), job.index)})


def other_calls(job):
    model, optimizer, _, _ = attach()
    optimizer.step() if job.index else model(batch(0)[0]).mean().backward()


def new_param(job):
    _, optimizer, _, _ = attach()
    optimizer.add_param_group({"params": [torch.zeros(2, requires_grad=True)]})
    optimizer.step()


def sizes_of_an_earlier_step(job):
    model, optimizer, schedulers, _ = attach()
    step(model, optimizer, schedulers, *batch(job.index))
    model.forward(batch(1, 2 + job.index)[0]).mean().backward()


def sparse_adam_on_no_table(job):
    model, optimizer, schedulers, _ = attach(using(optim.SparseAdam), strategy=ss.Servers())
    step(model, optimizer, schedulers, *batch(job.index))


def edit_under_staleness(job):
    model, optimizer, _, _ = attach(strategy=ss.Servers(staleness=None))
    model.out[0].bias.data.zero_()
    optimizer.step()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (other_rate, r"param_groups\[0\]\['lr'\] is 0.1 on trainer-0 and 1.1 on trainer-1"),
        (other_scale, r"what was done to a.weight.grad is .*1.0.* on trainer-0 and .*0.5"),
        (other_values, "loading different values into a.weight"),
        (other_calls, r"the call is backward\(\) on trainer-0 and step\(\)"),
        (new_param, "made after ss.torch.Trainer"),
        (sizes_of_an_earlier_step, "share of the job's loss is not known"),
        (sparse_adam_on_no_table, "out.0.weight is no table"),
        (edit_under_staleness, "changed out.0.bias in place"),
        (lambda job: attach(cases.CASES["max_norm"]), "a.weight has max_norm"),
        (lambda job: attach(cases.CASES["scale_grad_by_freq"]), "a.weight has scale_grad_by_freq"),
        (
            lambda job: ss.torch.Trainer(nn.Linear(1, 1 + job.index)),
            r"weight is float32\[1, 1\] on trainer-0",
        ),
    ],
)
def test_trainers_that_would_drift_apart_fail(script, message):
    with pytest.raises((JobError, RuntimeError, ValueError), match=message):
        run_cluster(script, 2, 1)


def test_ddp_and_fsdp_are_refused():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)  # It has no socket.
    try:
        with pytest.raises(TypeError, match="The model is wrapped in DistributedDataParallel"):
            ss.torch.Trainer(nn.parallel.DistributedDataParallel(cases.Net(), init_sync=False))
        model = cases.Net()
        fully_shard(model.out, mesh=distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match="out is wrapped in FSDPModule"):
            ss.torch.Trainer(model)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda param: param.grad.add_(1), "add_ cannot be applied to .* out.0.bias, which the servers keep"),
        (lambda param: setattr(param, "grad", param.grad + 1), "Assigning to it cannot"),
        (lambda param: param.data.zero_(), "changed out.0.bias in place"),
    ],
)
def test_what_the_servers_hold_of_a_dense_param_cannot_be_edited(change, message):
    def script(job):
        model, optimizer, _, _ = attach(strategy=ss.Servers())
        model(batch(job.index)[0]).mean().backward()
        change(model.out[0].bias)
        optimizer.step()

    with pytest.raises(RuntimeError, match=message):
        run_cluster(script, 2, 1)


def test_verify_is_refused():
    with pytest.raises(ValueError, match="owns its loop"):
        run_cluster(lambda job: attach(), verify=3)
