"""A script for tests: PyTorch's counterpart of `jax_model.py`."""

import hashlib

import torch
from paced import checkpoint, options, steps_from
from torch import nn

import splitstep as ss

ROWS, WIDTH = 2048, 16


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randperm(ROWS // 16, generator=generator)[:12] * (-(2**40) - 1 if options.keyed else 13)
    return ss.job().shard((ids, torch.randn(12, 1, generator=generator)))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.95)
keyed = {"0.weight": ss.Keyed(admit=2, expire=15)} if options.keyed else None
with ss.torch.Trainer(
    model, optimizer, scheduler, strategy=ss.Servers(), keyed=keyed, checkpoint=checkpoint
) as trainer:
    for step in steps_from(trainer.step_count):
        ids, targets = batch_of(step)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(ids), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        print(f"step {step + 1} loss {loss.item().hex()}")
    tensors = model.state_dict().values()
    print("final", hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest())
