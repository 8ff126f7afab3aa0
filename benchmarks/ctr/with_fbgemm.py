"""The ctr workload on FBGEMM's table-batched embedding, alone or under TorchRec's `DistributedModelParallel`.

As their manuals advise, the table's optimizer is fused into the backward pass, the MLP's is PyTorch's fused
one, and ids are not checked against the table's bounds. Batches are put in their layout beforehand.
"""

import argparse
import itertools

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

from benchmarks.ctr import with_torch, workload
from benchmarks.ctr.turns import take_turns

COUNT = workload.EXAMPLES * workload.IDS
OFFSETS = torch.arange(COUNT + 1)  # Each bag has one id.


def fbgemm():
    """All the ids are one feature, so they need no transposing."""
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.ROWS, workload.WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=workload.LEARNING_RATE,
        stochastic_rounding=False,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    return table, lambda ids: ids.ravel(), lambda ids: table(ids, OFFSETS).view(workload.EXAMPLES, -1)


def torchrec():
    """One feature for each column of ids, all of which share the table."""
    from torch import distributed
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
    from torchrec.distributed.types import ShardingPlan

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    keys, lengths = [f"id{column}" for column in range(workload.IDS)], torch.ones(COUNT, dtype=torch.int64)
    config = EmbeddingBagConfig(workload.ROWS, workload.WIDTH, "table", feature_names=keys)
    bags = EmbeddingBagCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": workload.LEARNING_RATE})
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"stochastic_rounding": False, "bounds_check_mode": tbe.BoundsCheckMode.NONE}
    )
    plan = construct_module_sharding_plan(
        bags, {"table": table_wise(rank=0)}, sharder, local_size=1, world_size=1, device_type="cpu"
    )
    model = DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )

    def prepare(ids):
        return KeyedJaggedTensor(keys, ids.T.flatten(), lengths=lengths, offsets=OFFSETS)

    return model.module._lookups[0]._emb_modules[0].emb_module, prepare, lambda ids: model(ids).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["fbgemm", "torchrec"])
    table, prepare, look_up = {"fbgemm": fbgemm, "torchrec": torchrec}[parser.parse_args().library]()
    table.split_embedding_weights()[0].normal_(std=workload.TABLE_SCALE)
    table.split_optimizer_states()[0][0].fill_(workload.FIRST_ACCUMULATOR)
    layers = with_torch.make_layers()
    optimizer = torch.optim.Adagrad(layers, **with_torch.ADAGRAD, fused=True)
    batches = itertools.cycle(
        [
            (prepare(torch.from_numpy(batch["ids"]).long()), batch)
            for batch in itertools.islice(workload.batches(), workload.BATCHES)
        ]
    )

    def train(steps):
        for ids, batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = with_torch.mlp_loss(layers, look_up(ids), batch)
            loss.backward()
            optimizer.step()
        return loss.item()

    take_turns(train)


if __name__ == "__main__":
    main()
