"""The program that wrote `stored` under release a58875c, once. Neither may change.

It ran in an empty folder, compiled under the name "program.py" so that no path is kept, and called `write_all`.
Each checkpoint holds a promotion, a skipped batch, a loss scale, and master weights.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import safetrain

BATCH, STORED_STEPS, LATER_STEPS = 4, 6, 12
BAD_STEP = 2


def pattern(*shape):
    """The same on every machine and in every torch."""
    return ((torch.arange(torch.Size(shape).numel()) * 7 % 11 - 5) / 8).view(shape)


def examples():
    """One epoch, of `STORED_STEPS` batches."""
    rows = pattern(BATCH * STORED_STEPS, 4)
    targets = rows.sum(1, keepdim=True)
    rows[BAD_STEP * BATCH, 0] = torch.nan
    return [{"x": x, "labels": labels} for x, labels in zip(rows, targets, strict=True)]


class Squares(nn.Module):
    """Overflows in fp16."""

    def forward(self, x):
        large = x * 1000
        return large * large / 1e6


class Regressor(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), Squares(), nn.Dropout(dropout), nn.Linear(4, 1))
        for weight in self.parameters():
            weight.data.copy_(pattern(*weight.shape))
        self.half()

    def forward(self, x, labels):
        return {"loss": (self.body(x.half()).float() - labels.float()).square().mean()}


def loss_scale():
    return safetrain.LossScale(growth_interval=3)


def run_transformers(folder, checkpoint=None):
    """Returns the model and its protection. The checkpoint holds the random state, so there is dropout."""
    import transformers

    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        max_steps=LATER_STEPS,
        learning_rate=1e-2,
        fp16=True,
        save_steps=STORED_STEPS,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=True,
    )
    model = Regressor(dropout=0.1)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples())
    protection = safetrain.protect(trainer, loss_scale=loss_scale())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return model, protection


def run_lightning(folder, checkpoint=None, steps=LATER_STEPS):
    """Returns the model and its protection, and leaves `last.ckpt` in the folder."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regressor(dropout=0.0)

        def training_step(self, batch, batch_idx):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        precision="16-true",
        max_epochs=steps // STORED_STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    protection = safetrain.protect(trainer, loss_scale=loss_scale())
    trainer.fit(module, torch.utils.data.DataLoader(examples(), BATCH), ckpt_path=checkpoint)
    trainer.save_checkpoint(Path(folder, "last.ckpt"))
    return module.model, protection


def facts_of(protection, state):
    """What a run has come to. `state` is the Guard's state dict in its last checkpoint."""
    return {
        "promoted": protection.promoted,
        "skipped": protection.skipped,
        "steps": state["counters"]["steps"],
        "loss_scale": state["loss_scale"]["scale"],
        "masters": sorted(state["masters"]),
    }


def transformers_state(checkpoint):
    from safetrain.state.storage import load_tree

    return load_tree(Path(checkpoint, "safetrain.state"))


def lightning_state(checkpoint):
    return torch.load(checkpoint, weights_only=True)["safetrain"]["optimizers"][0]


def write_all():
    stored = Path("stored")
    run_transformers("first")
    checkpoint = shutil.copytree(f"first/checkpoint-{STORED_STEPS}", stored / f"checkpoint-{STORED_STEPS}")
    model, protection = run_transformers("second", checkpoint)
    later = {"transformers": facts_of(protection, transformers_state(f"second/checkpoint-{LATER_STEPS}"))}
    save_file(model.state_dict(), stored / "transformers.later.safetensors")

    run_lightning("third", steps=STORED_STEPS)
    checkpoint = shutil.copy("third/last.ckpt", stored / "lightning.ckpt")
    model, protection = run_lightning("fourth", checkpoint)
    later["lightning"] = facts_of(protection, lightning_state("fourth/last.ckpt"))
    save_file(model.state_dict(), stored / "lightning.later.safetensors")
    (stored / "later.json").write_text(json.dumps(later, indent=2) + "\n")
