"""Lightning's own Trainer, with accumulation, clipping, a scheduler, validation and its checkpoints."""

import pytest
import pytorch_lightning as lightning
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import splitstep as ss
from tests.torch_trainer.cases import assert_same, batch


class Model(lightning.LightningModule):
    def __init__(self, attached):
        super().__init__()
        torch.manual_seed(0)
        self.attached = attached
        self.user, self.items, self.out = nn.Embedding(4201, 4), nn.EmbeddingBag(4201, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.user(x[:, 0]) * self.items(x[:, 1:]))

    def training_step(self, x):
        return (self(x) - 1).square().mean()

    def validation_step(self, x):
        self.log("mean", self(x).mean())

    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters(), 0.05)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        if self.attached:
            ss.torch.Trainer(self, optimizer, scheduler)
        return [optimizer], [scheduler]


def fit(attached, folder):
    batches, last = DataLoader([batch(seed)[0] for seed in range(5)], batch_size=None), None
    for epochs in (1, 2):
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="64-true",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        )
        trainer.fit(Model(attached), batches, batches, ckpt_path=last)
        last = trainer.checkpoint_callback.best_model_path
    return torch.load(last)["state_dict"]


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_lightning_gives_its_own_numbers(tmp_path):
    assert_same(fit(True, tmp_path / "attached"), fit(False, tmp_path / "plain"), 1e-11)
