"""Our state in the Trainer's checkpoints. It has a file of its own, which a stock Trainer never opens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.trainer import SCALER_NAME

from ...errors import CheckpointError
from ...session import Session
from ...state import nests
from ...state.shards import mesh_of
from ...state.storage import load_tree, save_tree

# Not *.safetensors: inference servers take every such file in a model's folder for weights.
STATE_FILE = "safetrain.state"


def save(session: Session, trainer: Any, folder: Path) -> None:
    """Also gives our scale to the Trainer's idle GradScaler, whose state a stock Trainer resumes from."""
    if (scaler := trainer.accelerator.scaler) is not None and (state := scaler.state_dict()):
        scaler.load_state_dict(state | {"scale": session.status().loss_scale.value})
    saves = trainer.args.should_save

    def whole(tensor: Any) -> Any:
        gathered = tensor.full_tensor() if mesh_of(tensor) else None
        return gathered.cpu() if gathered is not None and saves else tensor

    state = nests.map_tensors(whole, session.state_dict())
    if saves:
        save_tree(state, folder / STATE_FILE)


def load(session: Session, folder: Path) -> None:
    """From a stock Trainer's checkpoint there is only the loss scale to take."""
    if (path := folder / STATE_FILE).is_file():
        try:
            state = load_tree(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"{path} cannot be read ({error}). Resume from an earlier checkpoint, or delete that file to go on "
                "without its promotions, loss scale and master weights."
            ) from error
        session.load_state_dict(state)
        return
    session.load_state_dict(None)
    if (path := folder / SCALER_NAME).is_file():
        session.status().loss_scale.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
