"""Ordinary DDP loops, in which rank 1 alone meets a fault. Each ends with finite weights that both ranks share."""

import contextlib
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
RANK = dist.get_rank()


def start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    torch.manual_seed(RANK)
    return model, torch.optim.AdamW(model.parameters())


def loss_of(model, at, fault):
    x, is_due = torch.randn(16, 8), RANK == 1 and at in (2, 5)
    if is_due and fault == "input":
        x[0, 0] = torch.nan
    loss = F.cross_entropy(model(x).float(), torch.arange(16) % 3)
    return loss + (torch.inf if is_due and fault == "loss only" else 0.0)


def with_ddp(fault, scaled):
    model, optimizer = start()
    model, scaler = DistributedDataParallel(model), torch.amp.GradScaler("cpu", 2.0**18, enabled=scaled)
    for at in range(12):
        with contextlib.nullcontext() if at % 2 else model.no_sync():
            with torch.autocast("cpu", torch.float16, enabled=scaled):
                loss = loss_of(model, at, fault)
            scaler.scale(loss).backward()
        if at % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def with_accelerate(fault):
    model, optimizer = accelerator.prepare(*start())
    for at in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, at, fault))
            optimizer.step()
            optimizer.zero_grad()
    return model


def by_hand(fault):
    model, optimizer = start()
    for at in range(8):
        optimizer.zero_grad()
        loss_of(model, at, fault).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad.data)
        optimizer.step()
    return model


LOOPS = [lambda fault: with_ddp(fault, False), lambda fault: with_ddp(fault, True), with_accelerate, by_hand]
for loop, fault in itertools.product(LOOPS, [None, "input", "loss only"]):
    trained = loop(fault)
    assert all(each.isfinite().all() for each in trained.state_dict().values()), (loop, fault)
    weights = nn.utils.parameters_to_vector(trained.parameters()).detach()
    dist.all_gather(both := [torch.empty_like(weights) for _ in range(2)], weights)
    assert torch.equal(*both), (loop, fault)
dist.destroy_process_group()
