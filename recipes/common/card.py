"""What a run folder must remember to use its weights without the training data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from safetrain import ConfigurationError

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class ModelCard:
    """The class names, the shape of an image, and the keyword arguments of the model."""

    classes: list[str]
    size: int
    channels: int
    architecture: dict[str, Any]

    def save(self, run_dir: Path) -> None:
        unfinished = run_dir / "model.json.tmp"
        unfinished.write_text(json.dumps(asdict(self), indent=2, ensure_ascii=False), encoding="utf-8")
        unfinished.replace(run_dir / "model.json")


def load_model(
    run_dir: Path, kind: type[Model], device: torch.device | str, *, prefix: str = ""
) -> tuple[Model, ModelCard]:
    """The run's final model in eval mode, and its card. `prefix` picks one of several models."""
    for name in ("model.json", "model.safetensors"):
        if not (run_dir / name).is_file():
            raise ConfigurationError(f"{run_dir} has no {name}. Finish the run first, with resume=true.")
    try:
        card = ModelCard(**json.loads((run_dir / "model.json").read_text(encoding="utf-8")))
        model = kind(**card.architecture)
        weights = load_file(run_dir / "model.safetensors")
        model.load_state_dict({key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)})
    except (SafetensorError, ValueError, TypeError, RuntimeError) as error:
        cause = str(error).splitlines()[0].rstrip(":.")
        raise ConfigurationError(
            f"{run_dir} holds no usable {kind.__name__} ({cause}). Give the folder of a finished run of this recipe."
        ) from None
    return model.to(device).eval(), card
