"""Our state in the Trainer's checkpoints. It has a file of its own, which a stock Trainer never opens."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.trainer import SCALER_NAME

from ...errors import CheckpointError
from ...session import Session
from ...state import nests
from ...state.functions import replacing
from ...state.shards import whole
from ...state.storage import load_tree, save_tree

# Not *.safetensors: inference servers take every such file in a model's folder for weights.
STATE_FILE = "safetrain.state"


def rotate(session: Session, trainer: Any, save_checkpoint: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The Trainer saves a checkpoint, and deletes old ones unless the session needs them."""
    keeps = trainer.args.save_total_limit
    with replacing(trainer.args, "save_total_limit", keeps if session.before_checkpoint(keeps) else None):
        save_checkpoint(*args, **kwargs)


def save(session: Session, trainer: Any, save_scaler: Callable[[str], None], output_dir: str) -> None:
    """Also gives our scale to the Trainer's idle GradScaler, whose state a stock Trainer resumes from."""
    if (scaler := trainer.accelerator.scaler) is not None and (state := scaler.state_dict()):
        scaler.load_state_dict(state | {"scale": session.status().loss_scale.value})
    saves = trainer.args.should_save

    def gathered(tensor: Any) -> Any:
        all_of_it = whole(tensor)
        return all_of_it.cpu() if saves and all_of_it is not tensor else tensor

    state = nests.map_tensors(gathered, session.state_dict())
    if saves:
        save_tree(state, Path(output_dir, STATE_FILE))
    save_scaler(output_dir)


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
