"""The program that wrote `stored`, once: `python -m tests.format_2.program`. It is never written again."""

import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn, optim

import safetrain

STORED = Path(__file__).parent / "stored"
STORED_STEPS, LATER_STEPS = 4, 8
RUNS = {"frozen_shared": True, "frozen_left_out": False}


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def pattern(*shape):
    """Exact on every machine, since a frozen weight that was left out is checked bit for bit."""
    return ((torch.arange(torch.Size(shape).numel()) * 7 % 11 - 5) / 8).view(shape)


def trainer_for(folder, steps, *, save_frozen, lr=0.02, base_shift=0.0):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    for weight in model.parameters():
        weight.data.copy_(pattern(*weight.shape))
    model[:2].requires_grad_(False)
    model[0].weight.data += base_shift
    optimizer = optim.AdamW(model[3].parameters(), lr=lr)
    return Regressor(
        model,
        optimizer,
        scheduler=optim.lr_scheduler.CosineAnnealingLR(optimizer, LATER_STEPS),
        callbacks=[safetrain.EarlyStopping(patience=5)],
        precision="fp32",
        device="cpu",
        output_dir=folder,
        max_steps=steps,
        validate_every=2,
        keep_checkpoints=1,
        best="min:loss",
        ema_decay=0.9,
        save_frozen=save_frozen,
        seed=0,
        progress=False,
    )


def fit(trainer, **request):
    batches = list(pattern(3, 8, 4))
    return trainer.fit(batches, batches[:1], **request)


if __name__ == "__main__":
    for name, save_frozen in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            fit(trainer_for(folder, STORED_STEPS, save_frozen=save_frozen))
            shutil.copytree(folder, STORED / name, ignore=shutil.ignore_patterns("report.html", ".lock"))
            fit(trainer_for(folder, LATER_STEPS, save_frozen=save_frozen), resume=True)
            shutil.copy(Path(folder, "model.safetensors"), STORED / f"{name}.later.safetensors")
