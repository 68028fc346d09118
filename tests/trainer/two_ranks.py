"""Scenarios for two processes. test_many_processes.py launches them all at once and checks what they return."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import safetrain
from safetrain import ConfigurationError, Guard, TrainingHalted
from safetrain.trainer.distributed.processes import Processes
from tests.guard.test_mending import tower
from tests.helpers import classifier, cross_entropy, labelled_batches, poisoned
from tests.trainer.test_rollback import Spoil
from tests.trainer.test_trainer import Classifier, gan, trainer_for


def samples(count):
    return list(zip(*labelled_batches(1, size=count)[0], strict=True))


def summary_of(guard, model, optimizer):
    incidents = [(i.kind, i.action, i.rank, i.module) for i in guard.incidents]
    state = {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}
    return {"state": state, "incidents": incidents, "promoted": guard.promoted, "skipped": guard.skipped}


def joined_batch(rank, folder):
    trainer = trainer_for(classifier(noisy=False), max_epochs=2, accumulate=2, max_grad_norm=0.5)
    summary = trainer.fit(DataLoader(samples(64), 8), DataLoader(samples(21), 4))
    return trainer.model.state_dict(), summary["metrics"]


def coverage(rank, folder):
    seen = {"train": [], "val": []}

    class Recording(Classifier):
        def training_step(self, batch):
            seen["train"] += batch.tolist()

        def evaluate(self, loader):
            seen["val"] = [index for batch in loader for index in batch.tolist()]
            return {}

    padded = DataLoader(range(7), 2, sampler=DistributedSampler(range(7)))
    trainer_for(kind=Recording, max_epochs=2, seed=0).fit(DataLoader(range(16), 4, shuffle=True), padded)
    return seen


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(())


class Shuffling(IterableDataset):
    def __iter__(self):
        left = list(range(16))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


def randomness(rank, folder):
    class Recording(Classifier):
        def training_step(self, batch):
            seen[-1] += batch.tolist()
            torch.rand(rank + 1)

    seen = []
    for loader in (DataLoader(Noise(), 2), DataLoader(Noise(), 2, num_workers=1), DataLoader(Shuffling(), 2)):
        seen.append([])
        trainer_for(kind=Recording, seed=0).fit(loader)
    return seen


def unfreezing(rank, folder):
    class Unfreeze(safetrain.Callback):
        def on_step_end(self, trainer, row):
            trainer.model.requires_grad_(True)

    model, validation = classifier(noisy=False), labelled_batches(2)
    model[0].requires_grad_(False)
    trainer = trainer_for(model, callbacks=[Unfreeze()])
    trainer.fit(labelled_batches(8), [validation[0], poisoned(validation[1])])
    return summary_of(trainer.guards["model"], model, trainer._guarded.all_optimizers()[0])


def faults_on_one_rank(rank, folder):
    model = classifier()
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    guard = Guard(DDP(model), optimizer, precision="fp16", max_skips=3)

    def loss_fn(model, batch):
        x, y, factor, offset = batch
        return factor * cross_entropy(model, (x, y)) + (0 * model.module[4].bias + offset).sqrt().sum()

    def step(x=None, factor=1.0, offset=1.0, everywhere=False):
        good = (*labelled_batches(2)[rank], 1.0, 1.0)
        odd = (good[0] if x is None else x, good[1], factor, offset)
        batches = (odd, odd) if everywhere else (odd if rank == 1 else good, good)
        return guard.step(loss_fn, *batches).applied

    x, y = labelled_batches(1)[0]
    applied = [step() for _ in range(4)]
    applied += [step(factor=1e3), step(x=poisoned((x, y))[0]), step(offset=0.0), step(x=x * 1e5), step(offset=0.0)]
    if rank == 1:
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg_sq"].fill_(-1)
    optimizer.load_state_dict(state if rank == 1 else optimizer.state_dict())
    applied.append(step())
    try:
        for _ in range(10):
            step(offset=-1.0, everywhere=True)
    except TrainingHalted:
        return summary_of(guard, model, optimizer) | {"applied": applied, "redone": guard.redone}


def audits_in_lockstep(rank, folder):
    model = tower()
    model[1].forward = lambda x: x.detach()
    trainer = trainer_for(model, precision="fp16")
    trainer.fit(labelled_batches(28))
    return summary_of(trainer.guards["model"], model, trainer._guarded.all_optimizers()[0])


def resumed_gan(rank, folder):
    states = []
    for name, stops in (("unbroken", [9]), ("broken", [5, 9])):
        for steps in stops:
            trainer, _ = gan(precision="fp16", output_dir=folder / name, max_steps=steps, seed=0)
            trainer.fit(DataLoader(samples(64), 8, shuffle=True), resume=True)
        states.append(dict(trainer.model.named_parameters()))
    return states


def rollback_from_one_rank(rank, folder):
    trainer = trainer_for(rollback=True, callbacks=[Spoil(6)] if rank == 1 else [])
    trainer.fit(labelled_batches(20))
    return summary_of(trainer.guards["model"], trainer.model, trainer._guarded.all_optimizers()[0])


def spike_on_one_rank(rank, folder):
    model = classifier()
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    guard = Guard(DDP(model), optimizer, skip_spikes=True)
    for step, batch in enumerate(labelled_batches(14)):
        factor = 1e4 if (step, rank) == (12, 1) else 1.0
        guard.step(lambda model, batch: batch[1] * cross_entropy(model, batch[0]), (batch, factor))
    return summary_of(guard, model, optimizer)


def penalty_only(model, batch):
    return safetrain.ops.gradient_penalty(model, batch[0], -batch[0])


def refusals(rank, folder):
    def message(model, loss_fn=cross_entropy):
        try:
            Guard(model, optim.SGD(model.parameters(), 0.1)).step(loss_fn, labelled_batches(2)[rank])
        except ConfigurationError as error:
            return str(error)

    critic = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    trainer = trainer_for(copy.deepcopy(critic))
    trainer.compute_loss = penalty_only
    trainer.fit(labelled_batches(6))
    return {
        "static": message(DDP(classifier(), static_graph=True)),
        "penalty": message(DDP(critic), penalty_only),
        "trained on the penalty": dict(trainer.model.named_parameters()),
    }


def uneven_loaders(rank, folder):
    trainer = trainer_for(max_epochs=2, accumulate=2)
    summary = trainer.fit(labelled_batches(3 + 2 * rank), shard=False)
    by_steps = trainer_for(max_steps=3)
    by_steps.fit(labelled_batches(3 + rank), shard=False)
    return summary["steps"], by_steps.epoch, dict(trainer.model.named_parameters())


class Contrastive(safetrain.Trainer):
    def compute_loss(self, model, batch):
        outputs = model(batch[0])
        others = [torch.empty_like(outputs) for _ in range(2)]
        dist.all_gather(others, outputs.detach())
        return {"loss": (outputs @ torch.cat(others).T).square().mean(), "mean": batch[0].mean()}


class OwnEvaluation(Contrastive):
    def evaluate(self, loader):
        try:
            for index, batch in enumerate(loader):
                if index:  # Only rank 0 has a second batch.
                    self.compute_loss(self.model, batch)
        except ConfigurationError as error:
            self.complaint = str(error)
        return {}


def collective_in_validation(rank, folder):
    def mean_of(*sizes, first=0.0):
        validation = [(torch.full((size, 8), first + index),) for index, size in enumerate(sizes)]
        return trainer_for(kind=Contrastive).fit(labelled_batches(2), validation)["metrics"]["mean"]

    own = trainer_for(kind=OwnEvaluation)
    own.fit(labelled_batches(2), DataLoader(samples(12), 4))
    means = [mean_of(4, 4, 4), mean_of(4, first=5.0), mean_of(4, 4, 3), mean_of(4, 4, 4, 3)]
    return means, mean_of(4, 4, 4, first=float("nan")), getattr(own, "complaint", None)


def half_trainer(make_optimizer, folder, steps, **options):
    model = classifier(noisy=False).bfloat16()
    optimizer = make_optimizer(model.parameters(), lr=1e-3)
    options |= {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "device": "cpu", "progress": False}
    return Classifier(model, optimizer, precision="bf16", output_dir=folder, max_steps=steps, **options)


def zero(weights, **options):
    return ZeroRedundancyOptimizer(weights, optim.AdamW, **options)


def zero_resumed(rank, folder):
    def fit(make_optimizer, name, steps):
        trainer = half_trainer(make_optimizer, folder / name, steps, rollback=True)
        trainer.fit([(x.bfloat16(), y) for x, y in labelled_batches(16)], resume=True)
        return trainer.model.state_dict()

    fit(zero, "zero", 4)
    return fit(zero, "zero", 8), fit(zero, "zero_unbroken", 8), fit(optim.AdamW, "no_zero", 8)


def exception_on_one_rank(rank, folder):
    trainer_for().fit([*labelled_batches(5), ()])


SCENARIOS = [
    joined_batch,
    coverage,
    randomness,
    unfreezing,
    faults_on_one_rank,
    audits_in_lockstep,
    resumed_gan,
    rollback_from_one_rank,
    spike_on_one_rank,
    refusals,
    uneven_loaders,
    collective_in_validation,
    zero_resumed,
]

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), Processes("cpu").rank
    for scenario in SCENARIOS:
        torch.save(scenario(rank, folder), folder / f"{scenario.__name__}-{rank}.pt")
    dist.barrier()
    exception_on_one_rank(rank, folder)
