"""The ctr workload in one process of PyTorch, with `Embedding(sparse=True)`."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.ctr import workload
from benchmarks.ctr.turns import take_turns

ADAGRAD = {"lr": workload.LEARNING_RATE, "initial_accumulator_value": workload.FIRST_ACCUMULATOR}


def make_table():
    torch.manual_seed(0)
    weights = torch.empty(workload.ROWS, workload.WIDTH).normal_(std=workload.TABLE_SCALE)
    return nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)


def make_layers():
    """Weights and biases, alternating. Not `Parameter`s, which RPC would send without their history."""
    return [torch.from_numpy(array).requires_grad_() for layer in workload.first_layers() for array in layer]


def loss_fn(fetch, batch):
    """`fetch(ids)` gives those rows, and the layers.

    Each row is fetched once, which leaves far less for the sparse gradient to carry and to sort.
    """
    unique, positions = map(torch.from_numpy, np.unique(batch["ids"], return_inverse=True))
    rows, layers = fetch(unique)
    return mlp_loss(layers, rows.index_select(0, positions.flatten()), batch)


def mlp_loss(layers, rows, batch):
    features, clicks = torch.from_numpy(batch["features"]), torch.from_numpy(batch["clicks"])
    x = torch.cat([rows.view(len(features), -1), features], dim=1)
    for weights, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        x = torch.addmm(bias, x, weights).relu_()
    return functional.binary_cross_entropy_with_logits(torch.addmm(layers[-1], x, layers[-2])[:, 0], clicks)


def main():
    table, layers, batches = make_table(), make_layers(), workload.batches()
    optimizer = torch.optim.Adagrad([table.weight, *layers], **ADAGRAD)

    def train(steps):
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = loss_fn(lambda ids: (table(ids), layers), batch)
            loss.backward()
            optimizer.step()
        return loss.item()

    take_turns(train)


if __name__ == "__main__":
    main()
