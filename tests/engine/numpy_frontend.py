"""A front end in NumPy alone: a table and a vector, squared error, and SGD that is clipped by its norm."""

import numpy as np

from splitstep._cluster.context import current_context
from splitstep._engine.engine import Engine
from splitstep._engine.frontend import CheckpointHooks, Options, StepResult
from splitstep._spec.arrays import ArraySpec, Rows, Scratch
from splitstep._spec.messages import Update
from splitstep._spec.model import ModelSpec
from splitstep._tables.ids import IdPartitioner

TABLE, VECTOR = 0, 1
ROWS, WIDTH, RATE = 9000, 4, 0.5  # Enough rows for every server to hold some.


def start_values(dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in [(ROWS, WIDTH), WIDTH]]


def batch_of(seed, size):
    rng = np.random.default_rng(seed)
    return rng.zipf(1.3, size) % ROWS, rng.normal(size=size)


def loss_and_gradients(table, vector, ids, targets):
    errors = table[ids] @ vector - targets
    scale = 2 * errors[:, None] / len(ids)
    by_row = np.zeros_like(table)
    np.add.at(by_row, ids, scale * vector)
    return np.mean(errors**2), [by_row, (scale * table[ids]).sum(0)]


def plain_step(params, batches):
    """One step on the trainers' batches together, in place. Returns the loss."""
    loss, gradients = loss_and_gradients(*params, *map(np.concatenate, zip(*batches, strict=True)))
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
    for param, gradient in zip(params, gradients, strict=True):
        param -= RATE * gradient / max(norm, 1)
    return loss


class ClippedSGD:
    def apply(self, store, gradients, max_norm, reduce):
        values = {p: (g.ids, g.values) if isinstance(g, Rows) else (..., g) for p, g in gradients.items()}
        (squares,) = reduce([np.float64(sum((g**2).sum() for _, g in values.values()))], ["add"])
        for param, (rows, gradient) in values.items():
            store.writable(param)[rows] -= RATE * gradient / max(float(np.sqrt(squares)) / max_norm, 1)


class NumpyTrainer(CheckpointHooks):
    can_start_again = between_steps = True

    def __init__(self, strategy, dtype=np.float64, **options):
        self._start = start_values(dtype)
        specs = [
            ArraySpec(n, a.shape, a.dtype) for n, a in zip(["table", "vector"], self._start, strict=True)
        ]
        model = ModelSpec("numpy", tuple(specs), (), (), frozenset([TABLE]))
        self.engine = Engine(current_context(), model, {}, self, Options(strategy, **options), {})

    def step(self, ids, targets):
        def compute(table, vector, positions):
            return loss_and_gradients(table, vector, positions, targets)

        return self.step_with(ids, compute, max_norm=1)

    def step_with(self, ids, compute, max_norm=np.inf):
        engine, result = self.engine, None
        if len(ids):
            engine.replica.place([VECTOR])
            unique = IdPartitioner(engine.shards.layout, [(TABLE, len(ids))]).partition(ids)
            params = engine.shards.pull(unique, [VECTOR], Scratch())
            loss, gradients = compute(params[TABLE], params[VECTOR], unique.positions)
            update, tables = Update("sgd", max_norm), frozenset([TABLE])
            gradients = dict(enumerate(gradients))
            result = StepResult(len(ids), np.asarray(loss), update, unique, gradients, params, {}, tables)
        loss = engine.step(result, engine.checkpoints.copy_extra())
        engine.checkpoints.after_step()
        return loss

    def params(self):
        self.engine.refresh()
        return self.engine.shards.read([TABLE, VECTOR])

    def start(self, shards):
        shards.write(dict(enumerate(self._start)), shards.mine)

    def make_rule(self, update, layout, shard):
        return ClippedSGD()

    def all_reduce(self, engine, arrays, like, scale):
        return None

    def follow(self, engine, committed):
        pass

    def flush(self, engine):
        pass

    def rejoin(self, engine):
        pass

    def attend(self, engine, op):
        return False
