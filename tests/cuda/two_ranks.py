"""Two ranks over NCCL, each on its own device. test_two_ranks.py launches this and checks what it saves."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import safetrain
from tests.helpers import classifier, cross_entropy, labelled_batches, poisoned


class Classifier(safetrain.Trainer):
    compute_loss = staticmethod(cross_entropy)


def fit(batch_size, *, noisy, resume=False, **options):
    model, samples = classifier(noisy=noisy), list(zip(*labelled_batches(1, size=64)[0], strict=True))
    trainer = Classifier(model, optim.Adam(model.parameters(), 1e-2), seed=0, max_grad_norm=0.5, **options)
    trainer.fit(DataLoader(samples, batch_size), DataLoader(samples[:21], batch_size), resume=resume)
    return dict(model.named_parameters())


def own_loop_without_set_device(rank, folder):
    device = torch.device("cuda", rank)
    model = classifier().to(device)
    wrapped = DistributedDataParallel(model, device_ids=[rank])
    guard = safetrain.Guard(wrapped, optim.Adam(model.parameters(), 1e-3), precision="fp16")
    x, y = labelled_batches(2, device=device)[rank]
    faults = [(x, y), poisoned((x, y)), (x * 1e5, y), (x, y)]
    applied = [guard.step(cross_entropy, fault if rank == 1 else (x, y)).applied for fault in faults]
    incidents = [(incident.kind, incident.action, incident.rank) for incident in guard.incidents]
    return {"applied": applied, "incidents": incidents, "weights": dict(model.named_parameters())}


def joined_batch(rank, folder):
    weights = fit(8, noisy=False, precision="fp32")
    return {"weights": weights, "device": str(weights["0.weight"].device)}


def resumed(rank, folder):
    options = {"noisy": True, "precision": "fp16", "resume": True}
    fit(4, output_dir=folder / "resumed", max_steps=3, **options)
    return [fit(4, output_dir=folder / name, max_steps=6, **options) for name in ("resumed", "unbroken")]


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("nccl")
    # The own loop comes first, while the current device is still cuda:0 on both ranks.
    for scenario in (own_loop_without_set_device, joined_batch, resumed):
        torch.save(scenario(rank, folder), folder / f"{scenario.__name__}-{rank}.pt")
    dist.destroy_process_group()
