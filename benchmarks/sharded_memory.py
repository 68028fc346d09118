"""A rank's peak memory under FSDP2, with a Guard and in a plain loop: `python -m benchmarks.sharded_memory`.

It starts two and then four processes on this machine: on GPUs if there are enough, else on the CPU, under Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import logging
import multiprocessing
import os
import resource
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import safetrain
from safetrain.compare.meters import describe_hardware
from safetrain.precision.autocasting import kernels

from .tables import print_header, print_row

POLICIES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYERS, ROWS, STEPS = 8, 128, 3  # The first steps are audited, and search for the loss scale.
_WARM_UP_WIDTH = 8
_PATIENCE = datetime.timedelta(minutes=10)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Any:
        return x + self.layers(x)


def sharded_model(width: int, precision: str, device: torch.device) -> nn.Module:
    """Built on the meta device, so that it is never whole."""
    with torch.device("meta"):
        model = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(POLICIES[precision], torch.float32))
    for weight in model.to_empty(device=device).parameters():
        weight.detach().to_local().normal_(std=0.02)  # type: ignore[attr-defined]
    return model


def loss_of(model: nn.Module, batch: Tensor) -> Any:
    return model(batch).float().square().mean()


def singular_on_rank_1(model: nn.Module, batch: Tensor) -> Any:
    return (loss_of(model, batch) * (dist.get_rank() != 1)).sqrt()


def plain_loop(model: nn.Module, batch: Tensor, precision: str, peak: Callable[[], int]) -> list[int]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(STEPS):
        with kernels(batch.device, half=precision != "fp32"):  # The Guard's, for a CPU without half precision.
            loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [peak()]


def guarded_loop(model: nn.Module, batch: Tensor, precision: str, peak: Callable[[], int]) -> list[int]:
    """The peak after the healthy steps, and after one more that fails, which is replayed and traced."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    guard = safetrain.Guard(model, optimizer, precision="fp32" if precision == "fp32" else "auto", max_grad_norm=1.0)
    applied = [guard.step(loss_of, batch).applied for _ in range(STEPS)]
    healthy = peak()
    if not all(applied) or guard.step(singular_on_rank_1, batch).applied:
        raise RuntimeError(f"The steps did not go as planned: {guard.incidents}")
    return [healthy, peak()]


def _meter(device: torch.device) -> Callable[[], int]:
    """Gives the most memory that this process has held since now, above what it holds now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return lambda: int(torch.cuda.max_memory_allocated(device))
    before = psutil.Process().memory_info().rss
    return lambda: int(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)


def _one_rank(rank: int, size: int, folder: str, on_gpus: bool, loop: Any, width: int, precision: str) -> list[int]:
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    else:
        mmap_threshold = -3  # With it set, glibc returns each freed tensor to the system at once.
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**16)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", _PATIENCE, world_size=size, rank=rank)
    for each in (_WARM_UP_WIDTH, width):  # The first run loads code, which is not what is measured.
        peak = _meter(device)
        model = sharded_model(each, precision, device)
        peaks: list[int] = loop(model, torch.randn(ROWS, each, device=device), precision, peak)
    dist.destroy_process_group()
    return peaks


def measure(size: int, on_gpus: bool, loop: Any, width: int, precision: str) -> list[int]:
    """The largest of the ranks' peaks, in fresh processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "safetrain.guard"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(size) as pool:
        jobs = [(rank, size, folder, on_gpus, loop, width, precision) for rank in range(size)]
        by_rank = pool.starmap_async(_one_rank, jobs, chunksize=1).get(_PATIENCE.total_seconds())
    return list(map(max, zip(*by_rank, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded_memory", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--precisions", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--width", type=int, help="of the model's layers: 4096 on GPUs, else 512")
    options = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= max(options.ranks)
    width = options.width or (4096 if on_gpus else 512)
    print(f"torch {torch.__version__} on {describe_hardware(torch.device('cuda' if on_gpus else 'cpu'))}.")
    title = f"Peak memory of a rank, {8 * LAYERS * width**2 / 1e6:.0f} million weights with AdamW"
    print_header(title, "Policy", "Ranks", "Plain loop, MB", "Guard, MB", "Guard / plain", "With a failed step")
    for precision in options.precisions:
        for size in options.ranks:
            (plain,) = measure(size, on_gpus, plain_loop, width, precision)
            healthy, failed = measure(size, on_gpus, guarded_loop, width, precision)
            sizes, ratios = (
                (f"{n / 1e6:.0f}" for n in (plain, healthy)),
                (f"{n / plain:.3f}" for n in (healthy, failed)),
            )
            print_row(precision, size, *sizes, *ratios)


if __name__ == "__main__":
    main()
