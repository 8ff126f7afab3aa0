"""Training loops as users write them. Each runs plainly on the whole batch, and in a job on its parts."""

import contextlib
import copy
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import splitstep as ss

ROWS, WIDTH = 4201, 4  # Large enough to be cut over two servers.
SEEDING = threading.Lock()  # Trainers that are threads share PyTorch's generator.


class Net(nn.Module):
    def __init__(self, a=None, bag=None, sparse=False, a_options=(), bag_options=()):
        super().__init__()
        self.a = nn.Embedding(ROWS, WIDTH, sparse=sparse, **dict(a_options))
        self.b = nn.Embedding(ROWS, WIDTH, sparse=sparse)
        self.bag = nn.EmbeddingBag(ROWS, WIDTH, sparse=sparse, **dict(bag_options))
        nn.init.xavier_uniform_(self.b.weight)
        self.out = nn.Sequential(nn.Linear(3 * WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))
        self.register_buffer("offset", torch.tensor(3))
        self.use_a = a or (lambda m, x: m.a(x[:, 0]))
        self.use_bag = bag or (lambda m, x: m.bag(x[:, 2:]))

    def forward(self, x):
        parts = [self.use_a(self, x), self.b((x[:, 1] + self.offset) % ROWS), self.use_bag(self, x)]
        return self.out(torch.cat(parts, 1))[:, 0]


def batch(seed, size=11):
    """Small ids come up again and again, and large ones seldom."""
    generator = torch.Generator().manual_seed(seed)
    ids = (torch.rand(size, 5, generator=generator) ** 9 * ROWS).long()
    return ids, torch.randn(size, generator=generator)


def adagrad(model):
    return optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)


@dataclass(frozen=True)
class Case:
    net: dict = field(default_factory=dict)
    before: Callable = lambda model: None  # Runs on the new model.
    optimizers: Callable = adagrad
    scheduler: Callable | None = None
    options: dict = field(default_factory=dict)  # For the Trainer.
    wrap: Callable = lambda model: model
    zero: Callable | None = None
    backward: Callable = lambda model, loss: loss.backward()
    between: Callable = lambda model: None  # Runs between `backward` and `step`. Its result is compared.
    after: Callable = lambda model, optimizer, step, notes: None
    micro_batches: int = 1
    size: int = 11
    steps: int = 5
    closure: bool = False
    deferred: bool = True
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-11
    one_trainer: bool = False  # With more, it is refused or is not meant to equal the plain script.


def build(case, attached):
    with SEEDING, ss.torch.deferred() if attached and case.deferred else contextlib.nullcontext():
        torch.manual_seed(0)
        model = Net(**case.net)
        with torch.no_grad():
            case.before(model)
        model.to(case.dtype)
    if attached:
        ss.job().all_gather(None)  # Nor may a Trainer use it while another thread constructs its model.
    optimizers = case.optimizers(model)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    return model, optimizers, [case.scheduler(optimizers[0])] if case.scheduler else []


def run(case, attached, **options):
    """Returns all that the script can see at its end, by name."""
    model, optimizers, schedulers = build(case, attached)
    if not attached:
        return train(case, model, optimizers, schedulers, lambda whole: whole)
    with ss.torch.Trainer(model, *optimizers, *schedulers, **case.options, **options) as trainer:
        seen = train(case, model, optimizers, schedulers, ss.job().shard)
        assert trainer.step_count == case.steps
    return seen


def train(case, model, optimizers, schedulers, shard, steps=None):
    call, seen, notes = case.wrap(model), {}, {}
    reduction = case.options.get("combine", "mean")

    for step in steps or range(case.steps):

        def compute(step=step):
            for optimizer in optimizers:
                case.zero(model) if case.zero else optimizer.zero_grad()
            for micro in range(case.micro_batches):
                x, y = shard(batch(step * case.micro_batches + micro, case.size + micro))
                loss = functional.mse_loss(call(x).to(case.dtype), y.to(case.dtype), reduction=reduction)
                case.backward(model, loss / case.micro_batches)
            if (value := case.between(model)) is not None:
                seen[f"between {step}"] = torch.as_tensor(value).clone()
            return loss

        if case.closure:
            optimizers[0].step(compute)
        else:
            compute()
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        case.after(model, optimizers[0], step, notes)
    return seen | final_values(model, optimizers)


def final_values(model, optimizers):
    model.eval()
    with torch.no_grad():
        values = {"no_grad": model(batch(99)[0])}
    with torch.inference_mode():
        values["inference_mode"] = model(batch(98)[0])
    model.train()
    file = io.BytesIO()
    torch.save((model.state_dict(), [optimizer.state_dict()["state"] for optimizer in optimizers]), file)
    file.seek(0)
    weights, states = torch.load(file, weights_only=True)
    for number, state in enumerate(states):
        for param, slots in state.items():
            for slot, value in slots.items():
                values[f"optimizer {number}, param {param}, {slot}"] = torch.as_tensor(value).to_dense()
    return values | weights


def assert_same(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class OwnLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, ids):
        ctx.ids = ids
        return weight[ids]

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_zeros(ROWS, WIDTH).index_add_(0, ctx.ids, gradient), None


class RowWiseAdagrad(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.requires_grad and p.grad is not None):
                square = p.grad.square().mean(-1, keepdim=True)
                total = self.state[p].setdefault("sum", torch.ones_like(square)).add_(square)
                p -= group["lr"] / self.steps * p.grad / total.sqrt()


class LateDecay(optim.SGD):
    """It looks like SGD for its first steps."""

    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                count = self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.data.mul_(0.9 if count > 4 else 1)
        return super().step(closure)


def using(kind, *args, **settings):
    return Case(optimizers=lambda model: kind(model.parameters(), *args, **settings))


def in_float32(case):
    return replace(case, dtype=torch.float32, tolerance=2e-5, steps=12)


def looking_up(a, **more):
    return Case(net={"a": a}, **more)


def tables(model):
    return [model.a.weight, model.b.weight, model.bag.weight]


def bags(x):
    """Bags of 3, 0 and 3 ids and so on would depend on the split, so each example has one of 3."""
    return x[:, 2:].flatten(), torch.arange(len(x)) * 3


def clip(model):
    return clip_grad_norm_(model.parameters(), 0.1)


def halve(model):
    for p in model.parameters():
        p.grad /= 2
        p.grad.data.mul_(torch.tensor(0.9))


def reload(model, optimizer, step, notes):
    if step == 1:
        notes["saved"] = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    if step == 3:
        model.load_state_dict(notes["saved"][0])
        optimizer.load_state_dict(notes["saved"][1])


def reload_the_start(model, optimizer, step, notes):
    if step == 2:
        optimizer.load_state_dict({"state": {}, "param_groups": optimizer.state_dict()["param_groups"]})


def freeze(model):
    model.a.requires_grad_(False)
    model.out[0].requires_grad_(False)


def thaw(model, optimizer, step, notes):
    if step == 1:
        model.requires_grad_(True)
        model.b.requires_grad_(False)


def add_group(model, optimizer, step, notes):
    if step == 1:
        optimizer.add_param_group({"params": model.out[0].parameters(), "lr": 0.3})


def add_head(model):
    model.head = nn.Linear(WIDTH, ROWS, bias=False)
    model.head.weight = model.a.weight


def add_bias(model):
    model.bias = nn.Parameter(torch.linspace(0, 1, ROWS))


def copy_and_run(model, optimizer, step, notes):
    twin = copy.deepcopy(model)
    assert type(twin.a.weight) is nn.Parameter
    x = batch(0)[0]
    twin(x).sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(twin(x), model(x))


def evaluate_with_gradients_on(model, optimizer, step, notes):
    model.eval()
    model(batch(step, 4 + ss.job().index)[0])
    model.train()


def clip_weights(model, optimizer, step, notes):
    model.out[0].weight.data.clamp_(-0.2, 0.2)


def twice(model, loss):
    loss.backward(retain_graph=True)
    (loss * 0.5).backward()


def freeze_for_backward(model, loss):
    model.a.requires_grad_(False)
    loss.backward()
    model.a.requires_grad_(True)


def look_at_gradients(model, loss):
    torch.autograd.grad(loss, list(model.out.parameters()), retain_graph=True)
    loss.backward()


def add_in_place(model, x):
    rows = model.a(x[:, 0])
    rows += 1
    return rows.relu_()


def with_gradient_penalty(model, x):
    rows = model.a(x[:, 0])
    if not torch.is_grad_enabled():
        return rows
    (slope,) = torch.autograd.grad(rows.sin().sum(), rows, create_graph=True)
    return rows + slope


def reentrant(model):
    inner = model.out.forward
    model.out.forward = lambda x: checkpoint(inner, x, use_reentrant=True) if x.requires_grad else inner(x)


def average(model, optimizer, step, notes):
    """An average of the weights in a copy of the model, which is loaded into the model in the end."""
    if not step:
        notes["mean"] = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    notes["mean"].update_parameters(model)
    if step == 3:
        model.load_state_dict(notes["mean"].module.state_dict())


def adversarial(model, loss):
    """Adds the gradient of a second pass, whose rows are moved along the first's gradient."""
    rows = model.a(batch(7)[0][:, 0])
    (slope,) = torch.autograd.grad(rows.square().sum(), rows, retain_graph=True)
    (loss + (rows + 0.1 * slope.sign()).sin().mean()).backward()


def to_the_rows_alone(model, loss):
    rows = model.a(batch(7)[0][:, 0])
    rows.square().sum().backward(inputs=[rows], retain_graph=True)
    (loss + (rows * rows.grad.sign()).sin().mean()).backward()


def skip_some_steps(model):
    """As a loop does that finds a gradient too large."""
    if nn.utils.get_total_norm([p.grad for p in model.parameters()]) > 1.2:
        model.zero_grad()


def autocast(model):
    return torch.autocast("cpu", torch.bfloat16)(model)


def sparse_adam_and_adamw(model):
    return [optim.SparseAdam(tables(model), 0.01), optim.AdamW(model.out.parameters())]


def two_groups(model):
    return optim.SGD(
        [{"params": tables(model)}, {"params": model.out.parameters(), "weight_decay": 0.1}], 0.1
    )


SPARSE = {"sparse": True}
OPTIMIZERS = {
    "Adagrad": Case(),
    "Adagrad with lr_decay": using(optim.Adagrad, 0.1, lr_decay=0.1, maximize=True),
    "Adagrad with L2": using(optim.Adagrad, 0.1, weight_decay=0.1),
    "Adagrad on sparse gradients": Case(net=SPARSE),
    "SGD": using(optim.SGD, 0.1),
    "SGD with Nesterov and decay": using(optim.SGD, 0.1, 0.9, nesterov=True, weight_decay=0.01),
    "SGD with dampening": using(optim.SGD, 0.1, 0.9, dampening=0.3),
    "SGD with sparse momentum": replace(using(optim.SGD, 0.1, 0.9), net=SPARSE),
    "SGD with a tensor for lr": using(optim.SGD, torch.tensor(0.125)),
    "Adam": using(optim.Adam, 0.01),
    "Adam in float32": in_float32(using(optim.Adam, 0.01)),
    "Adam with L2": in_float32(using(optim.Adam, 0.01, weight_decay=0.1)),
    "Adam, fused": using(optim.Adam, 0.01, fused=True),
    "AdamW with amsgrad": using(optim.AdamW, 0.01, amsgrad=True, foreach=True),
    "AdamW, warming up from 0": replace(
        in_float32(using(optim.AdamW, 0.01)), scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda i: i / 5)
    ),
    "Adam with OneCycle": replace(
        in_float32(using(optim.Adam)), scheduler=lambda o: lr_scheduler.OneCycleLR(o, 0.02, 13)
    ),
    "SparseAdam beside AdamW": Case(
        net={**SPARSE, "a_options": {"padding_idx": 0}, "bag_options": {"padding_idx": 1}},
        optimizers=sparse_adam_and_adamw,
        between=lambda model: model.a.weight.grad.norm() * 0,
    ),
    "SparseAdam with an unused look-up": Case(
        net={**SPARSE, "a": lambda m, x: (m.a(x[:, 3]), m.a(x[:, 0]))[1]}, optimizers=sparse_adam_and_adamw
    ),
    "two optimizers on one table": in_float32(
        Case(optimizers=lambda m: [optim.Adam(m.parameters(), 0.01), optim.SGD(tables(m), 0.1, 0.5)])
    ),
    "param groups": Case(
        optimizers=two_groups, scheduler=lambda o: lr_scheduler.OneCycleLR(o, [0.5, 0.05], 7)
    ),
    "RMSprop": using(optim.RMSprop, 0.01, momentum=0.5, centered=True),
    "NAdam": using(optim.NAdam),
    "Rprop": using(optim.Rprop),
    "ASGD": using(optim.ASGD, t0=2),
    "a class with state by rows": using(RowWiseAdagrad),
    "a subclass of SGD": replace(using(LateDecay, 0.1), steps=7),
}
LOOKUPS = {
    "not deferred": Case(deferred=False),
    "padding_idx": Case(net={"a_options": {"padding_idx": 0}, "bag_options": {"padding_idx": 1}}),
    "bags by max": Case(net={"bag_options": {"mode": "max"}}),
    "bags with offsets and weights": Case(
        net={
            "bag_options": {"mode": "sum"},
            "bag": lambda m, x: m.bag(*bags(x), per_sample_weights=m.b(bags(x)[0])[:, 0]),
        }
    ),
    "bags with the last offset": Case(
        net={
            "bag_options": {"include_last_offset": True},
            "bag": lambda m, x: m.bag(bags(x)[0].int(), torch.arange(len(x) + 1).int() * 3),
        }
    ),
    "max_norm": Case(net={"a_options": {"max_norm": 1.0}, "bag_options": {"max_norm": 2}}, one_trainer=True),
    "max_norm under Adam": replace(
        in_float32(using(optim.Adam, 0.05)), net={"a_options": {"max_norm": 1.0}}, one_trainer=True
    ),
    "scale_grad_by_freq": Case(
        net={"a_options": {"scale_grad_by_freq": True}, "bag_options": {"scale_grad_by_freq": True}},
        one_trainer=True,
    ),
    "weight[ids]": looking_up(lambda m, x: m.a.weight[x[:, 0] - 5]),
    "weight[ids, :]": looking_up(lambda m, x: m.a.weight[x[:, :2], :2].flatten(1) + m.a.weight[3]),
    "weight[:n]": looking_up(lambda m, x: m.a.weight[:5].sum(0) * m.a.weight.data[x[:, 0]]),
    "F.embedding": looking_up(lambda m, x: functional.embedding(x[:, 0], m.a.weight, padding_idx=-ROWS)),
    "index_select": looking_up(lambda m, x: torch.index_select(m.a.weight, 0, x[:, 0].int())),
    "one table, many look-ups": looking_up(lambda m, x: m.a(x).sum(1) + m.a(x[:, 1]) + m.b(x[:, 0])),
    "ids from a table": looking_up(lambda m, x: m.a(m.b(x[:, 0]).argmax(1))),
    "ids changed in place": looking_up(lambda m, x: m.a(x[:, 0].clone().clamp_(max=7))),
    "ids that depend on the size": replace(
        looking_up(lambda m, x: m.a(x.view(len(x), 5)[:, 0])), micro_batches=2
    ),
    "rows changed in place": looking_up(add_in_place),
    "a Function of rows": looking_up(lambda m, x: Reverse.apply(m.a(x[:, 0]))),
    "a Function of the weight": looking_up(lambda m, x: OwnLookup.apply(m.a.weight, x[:, 0])),
    "a second derivative": looking_up(with_gradient_penalty),
    "a whole table": looking_up(lambda m, x: (m.a(x[:, 0]) @ m.b.weight.T)[:, :WIDTH]),
    "tied tables": Case(before=lambda m: setattr(m.b, "weight", m.a.weight)),
    "a tied head": looking_up(lambda m, x: m.head(m.a(x[:, 0]))[:, :WIDTH], before=add_head),
    "a table by name": looking_up(
        lambda m, x: m.a(x[:, 0]) * m.bias[x[:, 1]][:, None], before=add_bias, options={"tables": ["bias"]}
    ),
    "an unused table": replace(using(optim.AdamW), net={"a": lambda m, x: m.b(x[:, 0])}),
    "bfloat16 tables": Case(dtype=torch.bfloat16, tolerance=0.06),
}
LOOPS = {
    "clip_grad_norm_": Case(between=clip),
    "clip_grad_norm_ by max": Case(between=lambda m: clip_grad_norm_(m.parameters(), 0.01, "inf")),
    "clip_grad_norm_, foreach": Case(between=lambda m: clip_grad_norm_(m.parameters(), 0.1, 1, foreach=True)),
    "clip_grad_value_": Case(between=lambda m: clip_grad_value_(m.parameters(), 0.003)),
    "clip_grad_value_, foreach": Case(
        between=lambda m: clip_grad_value_(m.parameters(), 0.003, True) or clip(m)
    ),
    "a norm by hand": Case(between=lambda m: sum(p.grad.data.norm(2) ** 2 for p in m.parameters())),
    "scaling by hand": Case(between=halve),
    "reading a table's gradient": Case(between=lambda m: (clip(m), m.a.weight.grad.abs().sum(1))[1]),
    "accumulation": Case(micro_batches=3, between=clip),
    "clipping while accumulating": Case(
        micro_batches=2, backward=lambda m, loss: (loss.backward(), clip_grad_value_(m.parameters(), 0.01))
    ),
    "summed losses": Case(micro_batches=2, options={"combine": "sum"}, between=clip),
    "a closure": Case(closure=True, between=clip),
    "zeroing to zeros": replace(using(optim.Adam, foreach=True), zero=lambda m: m.zero_grad(False)),
    "never zeroing": Case(zero=lambda m: None),
    "two backward passes": Case(backward=twice),
    "backward with inputs": Case(backward=lambda m, loss: loss.backward(inputs=[m.a.weight, m.out[2].bias])),
    "autograd.grad on the side": Case(backward=look_at_gradients, micro_batches=2),
    "a penalty on a whole table": Case(
        backward=lambda m, loss: (loss + m.a.weight.square().mean()).backward()
    ),
    "a batch of one": Case(size=1),
    "freezing and thawing": replace(using(optim.Adam, 0.01), before=freeze, after=thaw),
    "freezing and thawing in float32": replace(
        in_float32(using(optim.AdamW, 0.01)), before=freeze, after=thaw
    ),
    "a group added later": Case(
        optimizers=lambda m: optim.SGD([*tables(m), *m.out[2].parameters()], 0.1), after=add_group
    ),
    "clipping dense weights": Case(after=clip_weights),
    "reloading": replace(using(optim.Adam, 0.01), after=reload),
    "reloading in float32": replace(in_float32(using(optim.Adam, 0.01)), after=reload),
    "reloading another class": replace(using(optim.Adamax), after=reload),
    "forgetting the optimizer's state": replace(using(optim.SGD, 0.1, 0.9, 0.5), after=reload_the_start),
    "an average of the weights": Case(after=average),
    "an adversarial pass": Case(backward=adversarial),
    "dropping large gradients": replace(using(optim.Adam, 0.01), between=skip_some_steps),
    "checking for NaN": Case(between=lambda m: all(p.grad.isfinite().all() for p in m.parameters())),
    "weight norm and spectral norm": Case(
        before=lambda m: (parametrizations.weight_norm(m.out[0]), parametrizations.spectral_norm(m.out[2]))
    ),
    "a parametrized table": Case(before=lambda m: parametrizations.weight_norm(m.a), deferred=False),
    "model.to": Case(after=lambda model, *_: model.to("cpu").double()),
    "deepcopy": Case(after=copy_and_run),
    "evaluating in between": Case(after=evaluate_with_gradients_on),
    "activation checkpointing": looking_up(
        lambda m, x: checkpoint(lambda ids: m.a(ids).tanh(), x[:, 0], use_reentrant=False)
    ),
    "reentrant checkpointing": Case(before=reentrant),
    "freezing after the forward pass": Case(backward=freeze_for_backward),
    "backward to the rows alone": Case(backward=to_the_rows_alone),
    "autocast": Case(wrap=autocast, dtype=torch.float32, tolerance=0.01),
}
CASES = OPTIMIZERS | LOOKUPS | LOOPS
