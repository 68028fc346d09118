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
    guard = safetrain.Guard(wrap(model), optimizer, precision=fault.precision)
    for batch in fault.batches():
        guard.step(lambda model, batch: model(**batch), batch)
    return model, told(guard)


def guard_in_ddp(fault, folder):
    return guard(fault, folder, DistributedDataParallel)


def trainer(fault, folder):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return model(**batch)

    model, optimizer = fault.build()
    fit = Fit(model, optimizer, precision=fault.precision, progress=False, device="cpu")
    fit.fit(fault.batches())
    return model, told(fit.guards["model"])


def transformers(fault, folder):
    from transformers import Trainer, TrainingArguments

    from tests.hosts.huggingface.programs import forget_accelerates_state

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader(fault.batches(), batch_size=None)

    forget_accelerates_state()
    model, optimizer = fault.build()
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, max_grad_norm=0, **quiet)
    host = InOrder(model, arguments, train_dataset=fault.batches(), optimizers=(optimizer, None))
    protection = safetrain.protect(host, precision=fault.precision)
    host.train()
    return model, told(protection)


def lightning(fault, folder):
    from lightning import LightningModule, Trainer

    model, optimizer = fault.build()

    class Module(LightningModule):
        forward = type(model).forward

        def training_step(self, batch, _):
            return self(**batch)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    for name, child in model.named_children():
        module.add_module(name, child)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    host = Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, enable_model_summary=False, **quiet)
    protection = safetrain.protect(host, precision=fault.precision)
    host.fit(module, DataLoader(fault.batches(), batch_size=None))
    return model, told(protection)


def script(fault, folder):
    model, optimizer = fault.build()
    protection = safetrain.protect(model, optimizer)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=fault.precision == "fp16")
    try:
        for batch in fault.batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", HALF.get(fault.precision), enabled=fault.precision in HALF):
                loss = model(**batch)["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, told(protection)
    finally:
        safetrain.hosts.script.PATCHES.remove(protection._run, quietly=True)
