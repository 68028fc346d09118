"""Two ranks train with each Trainer, while one of safetrain's own methods fails on both. Run it under safetrain."""

import itertools
import sys

import lightning
import torch
import torch.distributed as dist
import transformers

from safetrain.session import HostedStep, Session

STEPS = 6


class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).square().mean()}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(4, 1)

    def training_step(self, batch, _):
        return self.net(batch, None)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_transformers():
    model = Net(4, 1)
    arguments = transformers.TrainingArguments(
        sys.argv[1], max_steps=STEPS, report_to=[], disable_tqdm=True, use_cpu=True, bf16=True, learning_rate=0.1
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": row, "labels": 0} for row in rows])
    trainer.train()
    return model, trainer.state.global_step


def with_lightning():
    module = Lit()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, default_root_dir=sys.argv[1], **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=4))
    return module, trainer.global_step


def failing_once(stock):
    calls = itertools.count(1)
    return lambda *args, **kwargs: 1 / 0 if next(calls) == 3 else stock(*args, **kwargs)


torch.manual_seed(0)
rows = torch.randn(64, 4)
for train in (with_transformers, with_lightning):
    for owner, name in [(Session, "begin_step"), (HostedStep, "decide"), (HostedStep, "update")]:
        stock = getattr(owner, name)
        setattr(owner, name, failing_once(stock))
        model, steps = train()
        setattr(owner, name, stock)
        weights = [None, None]
        dist.all_gather_object(weights, [weight.tolist() for weight in model.parameters()])
        assert steps == STEPS and weights[0] == weights[1], (train, name, steps, weights)
dist.destroy_process_group()
