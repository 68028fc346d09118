"""A transformers Trainer, a Lightning Trainer and then a Guard, each with one bad batch."""

import sys

import torch
from torch import nn

ROWS = torch.randn(32, 4)
ROWS[9, 0] = torch.nan


def with_transformers():
    import transformers

    class Net(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    model = Net(4, 1)
    settings = transformers.TrainingArguments("out", use_cpu=True, num_train_epochs=1, report_to=[], save_strategy="no")
    optimizers = torch.optim.AdamW(model.parameters()), None
    transformers.Trainer(model, settings, train_dataset=[{"x": x} for x in ROWS], optimizers=optimizers).train()
    return model


def with_lightning():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, x):
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    devices = 2 if "two ranks" in sys.argv else 1
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=1, enable_progress_bar=False)
    trainer.fit(model := Net(), torch.utils.data.DataLoader(ROWS, 8))
    return model


def with_a_guard():
    import safetrain

    model = nn.Linear(4, 1)
    guard = safetrain.Guard(model, torch.optim.AdamW(model.parameters()))
    for batch in ROWS.split(8):
        guard.step(lambda model, x: model(x).square().mean(), batch)
    assert guard.skipped == 1
    return model


for train in [with_lightning] if "two ranks" in sys.argv else [with_transformers, with_lightning, with_a_guard]:
    assert all(weight.isfinite().all() for weight in train().parameters()), train
