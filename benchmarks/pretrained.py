"""The first steps of a pretrained model, in which a Guard's audits are densest."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .contestants import hand_written, with_guard
from .racing import race_from_the_first_step, ratio
from .tables import Figure, Row, Setup, Table
from .workloads import Workload

_STEPS = 20
_FIRST_FEW = 5
_LANGUAGE_MODEL = "distilbert/distilgpt2"
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.*", "merges.txt"]


def loaded(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, local_files_only=True)


def _text(name: str, rows: int, length: int, device: torch.device) -> Tensor:
    """Tokens for each step, from the language reference that comes with Python."""
    rows *= 1 if device.type == "cpu" else 16
    count = _STEPS * rows * length
    words = " ".join(topics.values()).split()[:count]
    tokens = loaded("AutoTokenizer", name)(" ".join(words), add_special_tokens=False)["input_ids"]
    return torch.tensor(tokens[:count], device=device).view(_STEPS, rows, length)


def _with_adapters(device: torch.device) -> Any:
    import peft

    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(loaded("AutoModelForCausalLM", _LANGUAGE_MODEL), config).to(device)


def lora(device: torch.device) -> Workload:
    batches = list(_text(_LANGUAGE_MODEL, 2, 32, device))
    return Workload(_with_adapters(device).train(), lambda model, tokens: model(tokens, labels=tokens).loss, batches)


def dpo(device: torch.device) -> Workload:
    """As in TRL, dropout is off, and the reference is the model without its adapters."""
    batches = list(_text(_LANGUAGE_MODEL, 2, 32, device))
    for tokens in batches:
        chosen, rejected = tokens.chunk(2)
        rejected[:, :16] = chosen[:, :16]  # The same prompt, with the ending of another text.
    return Workload(_with_adapters(device).eval(), _preference_loss, batches)


def _preference_loss(model: Any, tokens: Tensor) -> Tensor:
    def log_probabilities() -> Tensor:
        logits = model(tokens, use_cache=False).logits[:, :-1].float()
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))

    with torch.no_grad(), model.disable_adapter():
        reference = log_probabilities()
    chosen, rejected = (log_probabilities() - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def contrastive(device: torch.device) -> Workload:
    """All weights are trained to match each span of text with the one that follows it."""
    model = loaded("AutoModel", _ENCODER)
    model.pooler = None
    return Workload(model.to(device).train(), _contrastive_loss, list(_text(_ENCODER, 16, 16, device)))


def _contrastive_loss(model: Any, tokens: Tensor) -> Tensor:
    embeddings = F.normalize(model(tokens).last_hidden_state.mean(1), dim=-1)
    scores = 20 * embeddings[::2] @ embeddings[1::2].T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def _one_round(setup: Setup) -> Iterator[Row]:
    entries = {"plain": (hand_written, "bf16"), "Guard": (with_guard, "bf16")}
    tasks = {"LoRA, distilgpt2": lora, "DPO, distilgpt2": dpo, "Contrastive, MiniLM": contrastive}
    for name, build in tasks.items():
        times = race_from_the_first_step(entries, build, setup, steps=_STEPS)
        first_few = {who: seconds[:_FIRST_FEW] for who, seconds in times.items()}
        cells = {
            f"{_STEPS} plain steps, s": Figure(sum(times["plain"]), 1, has_interval=False),
            f"First {_FIRST_FEW} steps": ratio(first_few, "Guard", "plain"),
            f"First {_STEPS} steps": ratio(times, "Guard", "plain"),
        }
        yield name, cells


def download(_: Setup, names: Sequence[str] = (_LANGUAGE_MODEL, _ENCODER)) -> str | None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        return "it needs transformers and peft."
    import huggingface_hub

    try:
        for name in names:
            huggingface_hub.snapshot_download(name, allow_patterns=_FILES)
    except OSError as error:
        return f"{name} could not be downloaded ({type(error).__name__})."
    return None


_IMPORTS = ("peft", "transformers.models.gpt2.modeling_gpt2", "transformers.models.bert.modeling_bert")
TABLE = Table("The start of a fine-tune", "Task", _one_round, seconds=140, imports=_IMPORTS, obstacle=download)
