"""What master weights cost a pretrained language model: `python -m benchmarks.master_memory [MODEL]`."""

from __future__ import annotations

import argparse
import functools
import gc
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import safetrain
from safetrain.compare.meters import describe_hardware, peak_bytes
from safetrain.precision.autocasting import kernels

from .tables import print_header, print_row

STEPS = 4  # The first is audited and brings the masters.
RATE = 1e-5
ROWS = {
    "fp32, plain loop": (torch.float32, False),
    "bf16, plain loop": (torch.bfloat16, False),
    "bf16, Guard": (torch.bfloat16, True),
    "fp16, Guard": (torch.float16, True),
}


def language_loss(model: Any, tokens: Tensor) -> Any:
    return model(tokens, labels=tokens).loss


def train(stored: Any, tokens: Tensor, *, guarded: bool, fused: bool) -> None:
    """Copies the weights first, so that they count."""
    for weight in stored.parameters():
        weight.data = weight.data.to(tokens.device, copy=True)
    model = stored.to(tokens.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused or None)
    if guarded:
        guard = safetrain.Guard(model, optimizer, precision="fp32")
        for _ in range(STEPS):
            guard.step(language_loss, tokens)
        if not any(incident.action == "master_weights" for incident in guard.incidents):
            raise SystemExit("This model got no master weights, so there is nothing to measure.")
        return
    for _ in range(STEPS):
        with kernels(tokens.device, half=model.dtype != torch.float32):
            language_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.master_memory", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    tokens = torch.randint(1000, (1, options.tokens), generator=torch.Generator().manual_seed(0)).to(options.device)
    print(f"torch {torch.__version__} on {describe_hardware(options.device)}.")
    print_header(f"Peak tensor memory of {options.model}, GB", "Weights", "AdamW", "AdamW, fused")
    for name, (dtype, guarded) in ROWS.items():
        cells = []
        for fused in (False, True):
            model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
            peak = peak_bytes(functools.partial(train, model, tokens, guarded=guarded, fused=fused), options.device)
            cells.append(f"{peak / 1e9:.2f}")
            del model
            gc.collect()
        print_row(name, *cells)


if __name__ == "__main__":
    main()
