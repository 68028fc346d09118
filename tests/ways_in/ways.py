"""Trains a `Fault`'s program by each way in. Each returns the model, and what the user was told."""

import types

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import safetrain

HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}


def told(run):
    return types.SimpleNamespace(incidents=run.incidents, promoted=run.promoted, skipped=run.skipped)


def guard(fault, folder, wrap=lambda model: model):
    model, optimizer = fault.build()
    guard = safetrain.Guard(wrap(model), optimizer, precision=fault.precision, policy=fault.policy)
    for window in fault.windows():
        guard.step(fault.outputs, *window)
    return model, told(guard)


def guard_in_ddp(fault, folder):
    return guard(fault, folder, DistributedDataParallel)


def trainer(fault, folder):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return fault.outputs(model, batch)

    model, optimizer = fault.build()
    options = {"accumulate": fault.accumulate, "guard_options": {"policy": fault.policy}}
    fit = Fit(model, optimizer, precision=fault.precision, progress=False, device="cpu", **options)
    fit.fit(fault.batches())
    return model, told(fit.guards["model"])


def transformers(fault, folder):
    from transformers import Trainer, TrainingArguments

    from tests.hosts.huggingface.programs import forget_accelerates_state

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader(fault.batches(), batch_size=None)

        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss if fault.loss_code is None else fault.loss_code(loss)

    forget_accelerates_state()
    model, optimizer = fault.build()
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    steps = {"gradient_accumulation_steps": fault.accumulate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, **steps, **quiet)
    host = InOrder(model, arguments, train_dataset=fault.batches(), optimizers=(optimizer, None))
    protection = safetrain.protect(host, precision=fault.precision, policy=fault.policy)
    host.train()
    return model, told(protection)


def lightning(fault, folder):
    from lightning import LightningModule, Trainer

    model, optimizer = fault.build()

    class Module(LightningModule):
        forward = type(model).forward

        def training_step(self, batch, _):
            return fault.outputs(self, batch)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    for name, child in model.named_children():
        module.add_module(name, child)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    host = Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=fault.accumulate, default_root_dir=folder, **quiet
    )
    protection = safetrain.protect(host, precision=fault.precision, policy=fault.policy)
    host.fit(module, DataLoader(fault.batches(), batch_size=None))
    return model, told(protection)


def script(fault, folder):
    model, optimizer = fault.build()
    protection = safetrain.protect(model, optimizer, policy=fault.policy)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=fault.precision == "fp16")
    try:
        for window in fault.windows():
            optimizer.zero_grad()
            for batch in window:
                with torch.autocast("cpu", HALF.get(fault.precision), enabled=fault.precision in HALF):
                    loss = fault.outputs(model, batch)["loss"]
                scaler.scale(loss / len(window)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, told(protection)
    finally:
        safetrain.hosts.script.PATCHES.remove(protection._run, quietly=True)
