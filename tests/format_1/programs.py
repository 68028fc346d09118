"""The programs that wrote `stored/` under release d0658f0, and that the tests run again on what they wrote.

They use the public API alone. Neither they nor `stored/` may change: a new format gets a folder of its own.
`write_all` wrote the folder from inside it, with this file compiled under its relative name so that no path is kept.
"""

import json
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from safetrain.cli import main
from safetrain.optim import GuardedAdam, GuardedAdamW

STORED_STEPS, LATER_STEPS = 7, 12


def batches(poisoned=(2,)):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(8, 4, generator=generator) for _ in range(LATER_STEPS)]
    labels = [x[:, :3].argmax(1) for x in inputs]
    for index in poisoned:
        inputs[index][0, 0] = torch.nan
    return list(zip(inputs, labels, strict=True))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0].to(next(model.parameters()).dtype)).float(), batch[1])


def plain(outputs=3, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, outputs)).to(dtype)


class Squares(nn.Module):
    """Overflows fp16 in its own code, so that its promotion spares the layer inside."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        large = self.inner(x) * 1000
        return large * large / 1e6


def overflowing():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(4), Squares(), nn.Dropout(0.2), nn.Linear(4, 3))


# A Guard in the user's own loop. Each gives what that user saves, with the Guard last.


def promoted_with_ema(**options):
    model = overflowing()
    optimizer = GuardedAdamW(model.parameters(), lr=1e-2)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    settings = {"precision": "fp16", "ema_decay": 0.9, "loss_scale": safetrain.LossScale(growth_interval=4)}
    return [model, optimizer, scheduler, safetrain.Guard(model, optimizer, scheduler=scheduler, **settings, **options)]


def fp16_masters():
    model = plain(dtype=torch.float16)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    return [model, optimizer, safetrain.Guard(model, optimizer, precision="fp16", ema_decay=0.9)]


def bf16_masters_of_two_optimizers():
    model = plain(dtype=torch.bfloat16)
    optimizers = [optim.AdamW(model[0].parameters(), lr=1e-5), optim.SGD(model[3].parameters(), lr=1e-4, momentum=0.9)]
    return [model, *optimizers, safetrain.Guard(model, optimizers, precision="bf16")]


LOOPS = {loop.__name__: loop for loop in (promoted_with_ema, fp16_masters, bf16_masters_of_two_optimizers)}


def run_loop(guard, steps):
    """Go on to that step, and return each step's result."""
    torch.manual_seed(guard.steps)
    results = [guard.step(cross_entropy, batch) for batch in batches(poisoned=(2, 9))[guard.steps : steps]]
    return [{"applied": each.applied, "scale": each.scale, "loss": each.loss} for each in results]


# Run folders.


class Classifier(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return cross_entropy(model, batch)


class Pair(safetrain.Trainer):
    def training_step(self, batch):
        self.update("first", cross_entropy, batch)
        if self.step % 2 == 0:
            self.update("second", cross_entropy, batch)


class CountsSteps(safetrain.Callback):
    seen = 0

    def on_step_end(self, trainer, row):
        self.seen += 1

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def half_weights_run(**options):
    model = plain(dtype=torch.float16)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    trainer = Classifier(model, optimizer, epoch_scheduler=scheduler, ema_decay=0.9, best="min:loss", **options)
    return trainer, batches()[:5], batches()[-1:]


def two_models_run(**options):
    models = {"first": overflowing(), "second": plain(dtype=torch.float16)}
    optimizers = {
        "first": GuardedAdam(models["first"].parameters(), lr=1e-2),
        "second": optim.SGD(models["second"].parameters(), lr=1e-2, momentum=0.9),
    }
    schedulers = {"first": optim.lr_scheduler.CosineAnnealingLR(optimizers["first"], 20)}
    return Pair(models, optimizers, scheduler=schedulers, ema_decay={"first": 0.9}, **options), batches(), None


RUNS = {run.__name__: run for run in (half_weights_run, two_models_run)}


def fit(name, folder, steps):
    options = {"precision": "fp16", "device": "cpu", "progress": False, "seed": 0, "keep_checkpoints": 1}
    trainer, train, val = RUNS[name](output_dir=folder, max_steps=steps, callbacks=[CountsSteps()], **options)
    trainer.fit(train, val, resume=True)
    return trainer


RECIPE = [
    *("+recipe=resnet_block", "device=cpu", "precision=fp32", "keep_checkpoints=1"),
    *("recipe.widths=[4]", "recipe.block_hidden=2", "recipe.batch_size=16", "recipe.warmup_steps=3"),
]


def write_all():
    """NAME is what the release stored, and NAME.later what it had after going on from there."""
    for name, loop in LOOPS.items():
        owners = loop()
        run_loop(owners[-1], STORED_STEPS)
        torch.save([owner.state_dict() for owner in owners], f"{name}.pt")
        results = run_loop(owners[-1], LATER_STEPS)
        torch.save({"results": results, "states": [owner.state_dict() for owner in owners]}, f"{name}.later.pt")
    for name in RUNS:
        guards = fit(name, name, STORED_STEPS).guards
        torch.save({key: guard.state_dict() for key, guard in guards.items()}, f"{name}.guards.pt")
        fit(name, shutil.copytree(name, f"{name}.later"), LATER_STEPS)
    assert main([*RECIPE, "output_dir=recipe_run", f"max_steps={STORED_STEPS}"]) == 0
    shutil.copytree("recipe_run", "recipe_run.later")
    assert main(["mode=predict", "output_dir=recipe_run.later"]) == 0
    shutil.copy(next(Path("recipe_run.later").rglob("predictions.csv")), "recipe_run.predictions.csv")
    assert main(["resume=true", "output_dir=recipe_run.later", f"max_steps={LATER_STEPS}"]) == 0
    for later in Path().glob("*.later"):
        for path in later.iterdir():
            if path.name not in ("metrics.jsonl", "model.safetensors", "summary.json"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    for unneeded in [*Path().glob("*/report.html"), *Path().glob("*/.lock")]:
        unneeded.unlink()
    run_loop(promoted_with_ema(output_dir="saved_incidents", save_incidents=1)[-1], 3)
    assert all(
        json.loads(line)["saved_to"] for line in Path("saved_incidents/incidents.jsonl").read_text().splitlines()
    )
