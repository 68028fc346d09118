"""Run by torchrun: what two ranks of Guards do in situations that could part them. Each saves its results."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from safetrain import Guard, Trainer
from tests.diagnosis.test_errors import around, double_precision, guard_for, index_add, mean_square
from tests.helpers import classifier, cross_entropy, labelled_batches, mse, poisoned


def own_batches(rank, count):
    return labelled_batches(2 * count)[rank::2]


def outcome(guard, model):
    incidents = [(each.kind, each.action, each.rank) for each in guard.incidents]
    return {"weights": [w.detach() for w in model.parameters()], "incidents": incidents, "skipped": guard.skipped}


def constant_loss(rank, folder):
    """In step 5, rank 1 has nothing to learn from. The update is then half of rank 0's gradient."""
    results = {}
    for way in ("trainer", "ddp", "ddp finding unused"):
        for calls_model in (False, True):

            def loss_fn(model, batch, calls_model=calls_model):
                if batch[1] is not None:
                    return cross_entropy(model, batch)
                if calls_model:
                    model(batch[0])
                return torch.tensor(0.0, requires_grad=calls_model)

            model, batches = classifier(), own_batches(rank, 8)
            batches[5] = (batches[5][0], None) if rank else batches[5]
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            if way == "trainer":
                guard = Trainer(model, optimizer).guards["model"]
            else:
                guard = Guard(DDP(model, find_unused_parameters=way != "ddp"), optimizer)
            norms = [guard.step(loss_fn, batch).grad_norm for batch in batches]
            results[way, calls_model] = outcome(guard, model) | {"norms": norms}
    return results


def empty_micro_batch(rank, folder):
    def masked(model, batch):
        return (model(batch[0])[:, 0].square() * batch[1]).sum() / batch[1].sum()

    model, x = classifier(noisy=False), labelled_batches(1)[0][0]
    expected, mask = copy.deepcopy(model), torch.full((16,), 1.0 - rank)
    guard = Guard(DDP(model), torch.optim.SGD(model.parameters(), 0.1))
    guard.step(masked, (x, mask), weights=[mask.sum()])
    masked(expected, (x, torch.ones(16))).backward()
    return outcome(guard, model) | {"expected": [(w - 0.1 * w.grad).detach() for w in expected.parameters()]}


def late_checkpointing(rank, folder):
    class Late(nn.Sequential):
        on = False

        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True) if self.on else super().forward(x)

    torch.manual_seed(0)
    model = Late(nn.Linear(8, 8), nn.Linear(8, 3))
    guard = Guard(DDP(model), torch.optim.SGD(model.parameters(), 0.1))
    for step, batch in enumerate(own_batches(rank, 8)):
        model.on = step > 5 and rank == 1
        guard.step(cross_entropy, batch)
    return outcome(guard, model)


def spike_that_one_rank_would_excuse(rank, folder):
    """Rank 1 has a short batch, or a loss that reaches another network, just when rank 0 meets an outlier."""
    results = {}
    for reason, at in (("short batch", 6), ("other network", 14)):
        model, teacher = classifier(noisy=False), nn.Linear(8, 3)
        guard = Guard(DDP(model), torch.optim.Adam(model.parameters(), 1e-2), skip_spikes=True)

        def loss_fn(model, batch, teacher=teacher if reason == "other network" and rank else None):
            return mse(model, batch) + (0.01 * F.mse_loss(teacher(batch[0]), batch[1]) if teacher else 0)

        for step, (x, _) in enumerate(own_batches(rank, 18)):
            x = x[:3] if (reason, rank, step) == ("short batch", 1, at) else x
            guard.step(loss_fn, (x, x[:, :3] * (25 if (rank, step) == (0, at) else 1)))
        results[reason] = outcome(guard, model)
    return results


def drift(rank, folder):
    results = {}
    for policy in ("mend", "skip"):
        model = classifier(noisy=False)
        guard = Guard(DDP(model), optimizer := torch.optim.Adam(model.parameters()), audit_every=8, policy=policy)
        for step, batch in enumerate(own_batches(rank, 10)):
            optimizer.param_groups[0]["lr"] = 2e-3 if (rank, step) == (1, 5) else 1e-3
            guard.step(cross_entropy, batch)
        results[policy] = outcome(guard, model)
    return results


def zero(rank, folder):
    """With half weights it must end where a plain AdamW does."""
    results = {}
    for dtype in (torch.bfloat16, torch.float16):
        for partitioned in (False, True):
            model, batches = classifier(noisy=False).to(dtype), own_batches(rank, 10)
            batches[4] = poisoned(batches[4]) if rank else batches[4]
            weights = list(model.parameters())
            optimizer = (
                ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=1e-5)
                if partitioned
                else torch.optim.AdamW(weights, lr=1e-5)
            )
            guard = Guard(DDP(model), optimizer, precision="fp16" if dtype == torch.float16 else "bf16")
            for batch in batches * 4:
                guard.step(cross_entropy, batch)
            results[str(dtype), partitioned] = outcome(guard, model) | {"masters": len(guard.state_dict()["masters"])}
    return results


class Centre(nn.Module):
    """Subtracts the mean over all ranks, so that one rank's Inf reaches the others."""

    def forward(self, x):
        total = x.detach().float().mean(0)
        dist.all_reduce(total)
        return F.layer_norm(x.float() - total / 2, x.shape[1:])


def told(guard):
    return [(each.kind, each.action, each.rank, each.module) for each in guard.incidents]


def fault_through_a_collective(rank, folder):
    results = []
    for guilty, factor in ((0, 1e5), (1, 1e5), (1, torch.nan)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), Centre(), nn.Linear(8, 3))
        guard = Guard(DDP(model), torch.optim.Adam(model.parameters()), precision="fp16")
        for step, (x, y) in enumerate(own_batches(rank, 4)):
            guard.step(cross_entropy, (x * factor if (rank, step) == (guilty, 1) else x, y))
        results.append({"told": told(guard), "promoted": guard.promoted, "weights": model.state_dict()})
    return results


def errors_on_every_rank(rank, folder):
    def late(model, batch):  # DDP's forward is over, and it awaits the gradients.
        return index_add(model(batch)).float().square().mean()

    results = []
    for function, loss_fn in ((index_add, mean_square), (torch.relu, late), (Mixing.apply, mean_square)):
        for find_unused in (False, True):
            torch.manual_seed(0)
            model, batches = around(function), [x for x, _ in own_batches(rank, 4)]
            guard = guard_for(DDP(model, find_unused_parameters=find_unused))
            applied = [guard.step(loss_fn, batch, -batch).applied for batch in batches[:2]]
            with pytest.raises(RuntimeError, match="same dtype"):
                guard.step(lambda model, batch: double_precision(model(batch).float(), batch[:, :3]), batches[0])
            applied += [guard.step(loss_fn, batch).applied for batch in batches[2:]]
            results.append({"applied": applied, "told": told(guard), "weights": model.state_dict()})
    return results


class Mixing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x @ torch.eye(8)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ torch.eye(8)


SCENARIOS = [constant_loss, empty_micro_batch, late_checkpointing, spike_that_one_rank_would_excuse, drift, zero]
SCENARIOS += [fault_through_a_collective, errors_on_every_rank]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, rank = Path(sys.argv[1]), dist.get_rank()
    for scenario in SCENARIOS:
        torch.save(scenario(rank, folder), folder / f"{scenario.__name__}-{rank}.pt")
    dist.barrier()
