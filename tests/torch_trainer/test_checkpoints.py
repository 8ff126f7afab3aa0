"""A PyTorch job saves all that its script holds, and resumes in any layout."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler
from typer.testing import CliRunner

import splitstep as ss
from splitstep._checkpoint import MismatchError
from splitstep._cli import app
from tests.cluster.memory import run_cluster
from tests.torch_trainer import cases
from tests.torch_trainer.cases import Case, assert_same, batch, build, final_values, train, using

ADAM = replace(
    cases.in_float32(using(optim.AdamW, 0.01)), scheduler=lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 9])
)
STALE = ss.Servers(staleness=1)


def run(case, folder, stop, every=None, **options):
    """Trains from wherever the series stands."""
    model, optimizers, schedulers = build(case, attached=True)
    checkpoint = ss.Checkpoint(folder, every, keep=None)
    with ss.torch.Trainer(model, *optimizers, *schedulers, checkpoint=checkpoint, **options) as trainer:
        return train(case, model, optimizers, schedulers, ss.job().shard, range(trainer.step_count, stop))


@pytest.mark.parametrize(
    "case", [ADAM, *map(cases.CASES.get, ["NAdam", "a class with state by rows", "SparseAdam beside AdamW"])]
)
def test_resuming_in_other_layouts(case, tmp_path):
    case = replace(case, steps=6, between=lambda model: None)
    run(case, tmp_path, 1)
    run_cluster(lambda job: run(case, tmp_path, 3), 2, 2)
    for found in run_cluster(lambda job: run(case, tmp_path, 6), 2, 0):
        assert_same(found, cases.run(case, attached=False), case.tolerance)


def test_background_and_incremental_saves_hold_whole_steps(tmp_path):
    def script(job):
        model, optimizers, schedulers = build(ADAM, attached=True)
        checkpoint = ss.Checkpoint(tmp_path, 1, keep=None, background=True, incremental=True)
        with ss.torch.Trainer(model, *optimizers, *schedulers, checkpoint=checkpoint):
            return [
                copy.deepcopy(train(ADAM, model, optimizers, schedulers, job.shard, [n])) for n in range(6)
            ]

    by_step, _ = run_cluster(script, 2, 2)
    model, optimizers, schedulers = build(ADAM, attached=True)
    trainer, sizes = ss.torch.Trainer(model, *optimizers, *schedulers), []
    for folder in sorted(tmp_path.glob("step*")):
        trainer.restore(folder)
        expected, reader = by_step[trainer.step_count - 1], ss.Reader(folder)
        assert_same(final_values(model, optimizers), expected, 0)
        assert schedulers[0].last_epoch == reader.step_count == trainer.step_count
        for path in ("a.weight", "out.0.weight"):
            assert_same(torch.from_numpy(reader.rows(path, [0, -1])), expected[path][[0, -1]], 0)
        sizes.append(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))
    assert trainer.step_count == 6 and sizes[-1] < sizes[0] / 2
    with pytest.raises(TypeError, match=r"For a PyTorch model's tables, use rows\(\)"):
        reader.apply(print, None)


def test_a_warm_start_renames_skips_and_begins_the_schedule_anew(tmp_path, capsys):
    case = replace(ADAM, before=with_dropout_and_statistics)
    old = run(case, tmp_path, 3)
    (model, (optimizer,), (scheduler,)), fresh = (
        build(case, attached=True),
        build(case, False)[0].state_dict(),
    )
    source = ss.WarmStart(tmp_path, rename={"a.weight": "b.weight"}, skip=["a.weight", "out.2.2.*"])
    ss.torch.Trainer(model, optimizer, scheduler, start_from=source)
    expected = {path: (fresh if path.startswith(("a.", "out.2.2.")) else old)[path] for path in fresh}
    assert_same(dict(model.state_dict()), expected | {"b.weight": old["a.weight"]}, 0)
    assert (optimizer.param_groups[0]["lr"], optimizer.state_dict()["state"]) == (0.01, {})
    assert "a.weight" in capsys.readouterr().out


def test_resuming_under_staleness_and_back(tmp_path):
    run(ADAM, tmp_path, 3)
    run_cluster(lambda job: run(ADAM, tmp_path, 6, strategy=STALE), 1, 2)
    assert_same(run(ADAM, tmp_path, ADAM.steps), cases.run(ADAM, attached=False), ADAM.tolerance)


def with_dropout_and_statistics(model):
    model.out = nn.Sequential(nn.BatchNorm1d(3 * cases.WIDTH), nn.Dropout(), model.out)


def test_a_save_that_is_due_holds_a_whole_step(tmp_path):
    """It comes after the scheduler's step, and has the generator as it was before the next batch."""
    case = replace(ADAM, before=with_dropout_and_statistics)

    def script(resumed):
        model, (optimizer,), (scheduler,) = build(case, attached=True)
        trainer = ss.torch.Trainer(
            model, optimizer, scheduler, checkpoint=ss.Checkpoint(tmp_path / "run", 2, keep=None)
        )
        if resumed:
            trainer.restore(sorted((tmp_path / "run").glob("*2"))[0])
            assert (trainer.step_count, trainer.extra) == (2, {"next": 2})
        for step in range(trainer.step_count, 7):
            trainer.extra["next"] = step + 1
            x = torch.randint(9, (6, 5))
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            scheduler.step()
        trainer.close()
        return final_values(model, [optimizer])

    assert_same(script(resumed=False), script(resumed=True), 0)


def test_a_trainer_that_has_joined_is_not_the_one_saved(tmp_path):
    def script(job):
        model, optimizers, schedulers = build(ADAM, attached=True)
        with ss.torch.Trainer(model, *optimizers, *schedulers) as trainer:
            if job.index:
                found = train(ADAM, model, optimizers, schedulers, lambda whole: whole, range(3))
                trainer.save(tmp_path)
                return found
        return None

    _, expected = run_cluster(script, 2, 1)
    model, optimizers, schedulers = build(ADAM, attached=True)
    ss.torch.Trainer(model, *optimizers, *schedulers).restore(tmp_path)
    assert_same(final_values(model, optimizers), expected, 0)
    assert schedulers[0].last_epoch == 3


def test_a_plain_model_loads_an_export_and_a_trainer_with_no_optimizer_restores(tmp_path):
    def before(model):
        model.b.weight = model.a.weight
        with_dropout_and_statistics(model)

    case = replace(ADAM, before=before)
    expected = run(case, tmp_path / "run", 2)["no_grad"]
    result = CliRunner().invoke(app, ["export", str(tmp_path / "run"), str(tmp_path / "model.safetensors")])
    assert result.exit_code == 0, result.output
    plain, served = (build(case, attached=False)[0].eval() for _ in range(2))
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    ss.torch.Trainer(served).restore(tmp_path / "run")
    assert_same([plain(batch(99)[0]), served(batch(99)[0])], [expected, expected], 0)
    assert_same(torch.from_numpy(ss.load(tmp_path / "run")["a.weight"]), plain.a.weight.data, 0)


@pytest.mark.parametrize("opt_state", [False, True])
def test_a_warm_start_with_more_rows(opt_state, tmp_path):
    def make(rows):
        with cases.SEEDING:
            torch.manual_seed(rows)
            model = nn.Sequential(nn.EmbeddingBag(rows, 2), nn.Linear(2, 1)).double()
        return model, optim.Adam(model.parameters(), 0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(ss.job().shard(torch.tensor([[0, 1], [1, 4]]))).square().mean().backward()
        optimizer.step()

    old, old_optimizer = make(5)
    with ss.torch.Trainer(old, old_optimizer) as trainer:
        step(old, old_optimizer)
        trainer.save(tmp_path)

    def script(job):
        model, optimizer = make(7)
        with ss.torch.Trainer(
            model, optimizer, start_from=ss.WarmStart(tmp_path, opt_state=opt_state)
        ) as trainer:
            assert trainer.step_count == 0
            step(model, optimizer)
        return {name: value.clone() for name, value in model.state_dict().items()}

    plain, optimizer = make(5)
    plain.load_state_dict(old.state_dict())
    if opt_state:
        optimizer.load_state_dict(old_optimizer.state_dict())
    step(plain, optimizer)
    expected = plain.state_dict() | {
        "0.weight": torch.cat([plain[0].weight.data, make(7)[0][0].weight.data[5:]])
    }
    assert_same(run_cluster(script, 2, 1), [expected, expected], 1e-12)


def test_what_does_not_fit_a_checkpoint_is_named(tmp_path):
    run(Case(), tmp_path, 1)
    with pytest.raises(MismatchError, match=r"saved with Adagrad .* this Trainer has AdamW .*start_from"):
        run(ADAM, tmp_path, 2)
    model, (optimizer,), _ = build(Case(), attached=True)
    optimizer.param_groups[0]["schedule"] = print
    with pytest.raises(TypeError, match="schedule is a builtin_function_or_method"):
        ss.torch.Trainer(model, optimizer, checkpoint=ss.Checkpoint(tmp_path / "other"))
