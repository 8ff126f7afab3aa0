"""The ctr workload as an ordinary `nn.Module`, in plain PyTorch or with `ss.torch.Trainer`."""

import argparse
import contextlib
import itertools
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import splitstep as ss
from benchmarks.ctr import workload
from benchmarks.ctr.turns import take_turns
from benchmarks.ctr.with_torch import ADAGRAD

OPTIMIZERS = {
    "adagrad": partial(torch.optim.Adagrad, **ADAGRAD),
    "adam": partial(torch.optim.Adam, lr=1e-3),
    "sgd": partial(torch.optim.SGD, lr=0.1),
}


class ClickModel(nn.Module):
    def __init__(self, rows, tables, sparse):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, workload.WIDTH, sparse=sparse) for _ in range(tables))
        for table in self.tables:
            nn.init.normal_(table.weight, std=workload.TABLE_SCALE)
        first, second, last = (nn.Linear(*shape) for shape in workload.LAYERS)
        for layer, (weights, bias) in zip((first, second, last), workload.first_layers(), strict=True):
            layer.load_state_dict({"weight": torch.from_numpy(weights.T), "bias": torch.from_numpy(bias)})
        self.layers = nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), last)

    def forward(self, ids, features):
        if len(self.tables) == 1:
            rows = [self.tables[0](ids).flatten(1)]
        else:
            rows = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        return self.layers(torch.cat([*rows, features], dim=1))[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=workload.ROWS, help="in all the tables together")
    parser.add_argument("--tables", type=int, default=1, choices=[1, workload.IDS])
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--plain", action="store_true", help="without splitstep")
    options = parser.parse_args()

    torch.manual_seed(0)
    rows = options.rows // options.tables
    with contextlib.nullcontext() if options.plain else ss.torch.deferred():
        model = ClickModel(rows, options.tables, sparse=options.optimizer != "adam")
    make = OPTIMIZERS[options.optimizer]
    if options.plain and options.optimizer != "adam":  # PyTorch's fused kernels take no sparse gradient.
        optimizers = [make(model.tables.parameters()), make(model.layers.parameters(), fused=True)]
    else:
        optimizers = [make(model.parameters(), fused=True)]
    batches = workload.batches(ss.job().index, rows)

    def train(steps):
        for batch in itertools.islice(batches, steps):
            ids, features, clicks = (torch.from_numpy(batch[name]) for name in ("ids", "features", "clicks"))
            loss = functional.binary_cross_entropy_with_logits(model(ids, features), clicks)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    with contextlib.nullcontext() if options.plain else ss.torch.Trainer(model, *optimizers):
        take_turns(train)


if __name__ == "__main__":
    main()
