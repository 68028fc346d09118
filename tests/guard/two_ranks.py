"""Run by torchrun: what two ranks of Guards do in situations that could part them. Each saves its results."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from safetrain import Guard, Trainer
from tests.diagnosis.test_errors import around, double_precision, guard_for, index_add, mean_square
from tests.helpers import classifier, cross_entropy, labelled_batches, mse, plain_step, poisoned


def own_batches(rank, count):
    return labelled_batches(2 * count)[rank::2]


def outcome(guard, model):
    incidents = [(each.kind, each.action, each.rank) for each in guard.incidents]
    return {"weights": [w.detach() for w in model.parameters()], "incidents": incidents, "skipped": guard.skipped}


def constant_loss(rank, folder):
    """In step 5, rank 1 has nothing to learn from. The update is then half of rank 0's gradient."""
    results = {}
    for way in WAYS:
        for calls_model in (False, True):

            def loss_fn(model, batch, calls_model=calls_model):
                if batch[1] is not None:
                    return cross_entropy(model, batch)
                if calls_model:
                    model(batch[0])
                return torch.tensor(0.0, requires_grad=calls_model)

            model, batches = classifier(), own_batches(rank, 8)
            batches[5] = (batches[5][0], None) if rank else batches[5]
            guard = guard_by(way, model)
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


def averaged_step(model, loss_fn, batches):
    """What plain SGD makes of these batches."""
    expected = copy.deepcopy(model)
    (sum(loss_fn(expected, batch) for batch in batches) / len(batches)).backward()
    return [(w if w.grad is None else w - 0.1 * w.grad).detach() for w in expected.parameters()]


def one_bad_micro_batch(rank, folder):
    """Rank 1 meets a NaN, which may raise before, inside or after the model."""

    class Checking(nn.Sequential):
        checks = False

        def forward(self, x):
            assert not self.checks or x.isfinite().all()
            return super().forward(x)

    def checked_first(model, batch):
        assert batch[0].isfinite().all()
        return cross_entropy(model, batch)

    def distribution(model, batch):
        return -torch.distributions.Categorical(logits=model(batch[0])).log_prob(batch[1]).mean()

    cases = [(cross_entropy, False), (checked_first, False), (cross_entropy, True), (distribution, False)]
    results = []
    for (loss_fn, checks), way, (count, bad) in itertools.product(cases, WAYS, [(1, 0), (3, 0), (3, 2)]):
        torch.manual_seed(0)
        model = Checking(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        model.checks = checks
        guard = guard_by(way, model)
        for step in range(3):  # DDP rebuilds its buckets in the second.
            everyones = labelled_batches(6 * count)[2 * count * step : 2 * count * (step + 1)]
            expected = averaged_step(model, loss_fn, [b for at, b in enumerate(everyones) if at != 2 * bad + 1])
            everyones[2 * bad + 1] = poisoned(everyones[2 * bad + 1])
            guard.step(loss_fn, *everyones[rank::2])
            results.append(copy.deepcopy(outcome(guard, model)) | {"expected": expected})
    return results


WAYS = ("trainer", "ddp", "ddp finding unused")


def guard_by(way, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if way == "trainer":
        return Trainer(model, optimizer).guards["model"]
    return Guard(DDP(model, find_unused_parameters=way != "ddp"), optimizer)


def bad_micro_batch_with_a_head_of_its_own(rank, folder):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])

    def loss_fn(model, batch):
        return cross_entropy(model[int(batch[0].isnan().any())], batch)

    everyones = labelled_batches(4)
    expected = averaged_step(model, loss_fn, everyones[:3])
    guard = guard_by("trainer", model)
    guard.step(loss_fn, *[*everyones[:3], poisoned(everyones[3])][rank::2])
    return outcome(guard, model) | {"expected": expected}


def bad_micro_batch_beside_a_collective(rank, folder):
    """A rank cannot leave out its batch alone, since the other would wait for its part of the mean."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Centre(), nn.Linear(8, 3))
    twin = copy.deepcopy(model)
    batches = [(x, x[:, :3].clone()) for x, _ in own_batches(rank, 3)]
    guard_by("ddp", twin).step(mse, batches[0], batches[2])
    batches[1][1][0] = torch.nan if rank else 0
    guard = guard_by("ddp", model)
    guard.step(mse, *batches)
    return outcome(guard, model) | {"expected": [w.detach() for w in twin.parameters()]}


def bug_on_one_rank(rank, folder):
    model = classifier()
    guard = guard_by("ddp", model)
    batches = own_batches(rank, 3)
    guard.step(cross_entropy, batches[0])
    with pytest.raises(Exception, match="batch_size") as caught:
        guard.step(cross_entropy, (batches[1][0], batches[1][1][rank:]))
    guard.step(cross_entropy, batches[2])
    return outcome(guard, model) | {"error": str(caught.value)}


def power_sgd(rank, folder):
    results = {}
    for way in ("plain", "guarded", "clean"):
        model = classifier(noisy=False)
        ddp, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 0.1)
        state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        ddp.register_comm_hook(state, power.powerSGD_hook)
        guard = Guard(ddp, optimizer)
        for step, batch in enumerate(own_batches(rank, 8)):
            if step == 4 and way == "plain":
                cross_entropy(ddp, poisoned(batch)).backward()
            elif step == 4 and way == "guarded":
                guard.step(cross_entropy, poisoned(batch))
            elif step != 4 and way == "plain":
                plain_step(ddp, optimizer, cross_entropy, batch)
            elif step != 4:
                guard.step(cross_entropy, batch)
        results[way] = outcome(guard, model)
    return results


def out_of_memory_on_one_rank(rank, folder):
    model = classifier(noisy=False).bfloat16()
    guard = Guard(DDP(model), torch.optim.AdamW(model.parameters(), 1e-5), precision="bf16")
    fits = [True] * 5 + [rank == 0, True]

    def loss_fn(model, batch):
        loss = cross_entropy(model, batch)
        if not fits[guard.steps] and guard.state_dict()["masters"]:
            raise torch.OutOfMemoryError
        return loss

    for batch in own_batches(rank, len(fits)):
        guard.step(loss_fn, batch)
    return outcome(guard, model)


SCENARIOS = [constant_loss, empty_micro_batch, late_checkpointing, spike_that_one_rank_would_excuse, drift, zero]
SCENARIOS += [fault_through_a_collective, errors_on_every_rank, one_bad_micro_batch, bug_on_one_rank, power_sgd]
SCENARIOS += [bad_micro_batch_with_a_head_of_its_own, bad_micro_batch_beside_a_collective, out_of_memory_on_one_rank]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, rank = Path(sys.argv[1]), dist.get_rank()
    for scenario in SCENARIOS:
        torch.save(scenario(rank, folder), folder / f"{scenario.__name__}-{rank}.pt")
    dist.barrier()
