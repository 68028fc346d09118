"""Tiny LightningModules, and a way to fit them with and without protection."""

import dataclasses

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import safetrain
from tests.helpers import classifier, labelled_batches, poisoned, state_of


def batches(count=8, bad=()):
    data = labelled_batches(count, device="cpu")
    return [poisoned(batch) if at in bad else batch for at, batch in enumerate(data)]


def loader(data):
    # A generator of its own, or the loader would draw from the global one.
    return DataLoader(data, batch_size=None, generator=torch.Generator())


class Steps:
    """The body of a LightningModule of either package."""

    def __init__(self, noisy=True):
        super().__init__()
        self.net = classifier(noisy=noisy)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.labels = torchmetrics.CatMetric()

    def forward(self, x):
        return self.net(x)

    def loss(self, logits, y):
        return F.cross_entropy(logits, y)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = self.loss(logits := self(x), y)
        self.accuracy(logits.argmax(1), y)
        self.labels.update(y)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("rows", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Classifier(Steps, pl.LightningModule):
    pass


class Loud(nn.Module):
    """Its product is too large for fp16, and its result is not."""

    def forward(self, x):
        return (x * 300) * 3000 / 900_000


class Overflowing(Classifier):
    def __init__(self):
        super().__init__(noisy=False)
        self.net.insert(2, Loud())


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def fake(self, real):
        return self.generator(torch.randn(len(real), 4, device=real.device))

    def training_step(self, batch, batch_idx):
        real = batch[0]

        def critic_loss():
            return F.softplus(self.critic(self.fake(real).detach())).mean() + F.softplus(-self.critic(real)).mean()

        def generator_loss():
            return F.softplus(-self.critic(self.fake(real))).mean()

        losses = {"critic": critic_loss, "generator": generator_loss}
        for optimizer, (name, compute) in zip(self.optimizers(), losses.items(), strict=True):

            def closure(optimizer=optimizer, name=name, compute=compute):
                loss = compute()
                self.log(name, loss, on_epoch=True)
                self.log(f"{name}_batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.1)
                return loss

            self.toggle_optimizer(optimizer)
            optimizer.step(closure=closure)
            self.untoggle_optimizer(optimizer)
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in (self.critic, self.generator)]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
        return optimizers, [{"scheduler": each, "interval": "step"} for each in schedulers]


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append({"step": step, **metrics})


@dataclasses.dataclass
class Fitted:
    trainer: pl.Trainer
    module: pl.LightningModule
    protection: object

    @property
    def rows(self):
        return self.trainer.logger.rows

    @property
    def state(self):
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return state_of(self.module, *self.trainer.optimizers, *schedulers)


def trainer_for(folder, package=pl, **settings):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "use_distributed_sampler"], False)
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "log_every_n_steps": 1, "logger": Rows()}
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in settings.get("callbacks", ()))
    return package.Trainer(default_root_dir=folder, enable_checkpointing=saves, **quiet | defaults | settings)


def fit(folder, module, data, *, protect=None, stock=False, val=None, resume=None, **settings):
    trainer = trainer_for(folder, **settings)
    protection = None if stock else safetrain.protect(trainer, **protect or {})
    trainer.fit(module, loader(data), val and loader(val), ckpt_path=resume)
    return Fitted(trainer, module, protection)
