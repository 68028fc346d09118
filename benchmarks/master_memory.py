"""What master weights cost a pretrained language model, from placing it through its first audits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import safetrain
from safetrain.compare.meters import peak_bytes

from .contestants import adamw
from .pretrained import download, loaded
from .processes import result_of
from .tables import Figure, Row, Setup, Table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEPS = 4
_TOKENS = 64
_ROWS = {
    "fp32, plain loop": (torch.float32, False),
    "bf16, plain loop": (torch.bfloat16, False),
    "bf16 with masters": (torch.bfloat16, True),
    "fp16 with masters": (torch.float16, True),
}


def _loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def _train(stored: Any, device: torch.device, *, guarded: bool) -> None:
    for weight in stored.parameters():  # They are copied here, so that they count.
        weight.data = weight.data.to(device, copy=True)
    model = stored.to(device).train()
    tokens = torch.randint(1000, (1, _TOKENS), device=device)
    optimizer = adamw(model)
    if not guarded:
        for _ in range(_STEPS):
            _loss(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        return
    guard = safetrain.Guard(model, optimizer, precision="fp32")
    for _ in range(_STEPS):
        guard.step(_loss, tokens)
    if not any(incident.action == "master_weights" for incident in guard.incidents):
        raise RuntimeError("The model got no master weights, so there is nothing to measure.")


def _peak(dtype: torch.dtype, device: torch.device, *, guarded: bool) -> int:
    model = loaded("AutoModelForCausalLM", _MODEL).to(dtype)
    return peak_bytes(functools.partial(_train, model, device, guarded=guarded), device)


def _one_round(setup: Setup) -> Iterator[Row]:
    for name, (dtype, guarded) in _ROWS.items():
        peak = result_of(functools.partial(_peak, dtype, setup.device, guarded=guarded), setup)
        yield name, {"Peak, GB": Figure(peak / 1e9)}


TABLE = Table(
    "Memory of master weights",
    "Weights",
    _one_round,
    seconds=200,
    is_timed=False,
    imports=["transformers.models.llama.modeling_llama"],
    obstacle=functools.partial(download, names=[_MODEL]),
)
