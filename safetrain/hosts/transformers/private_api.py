"""All that safetrain relies on in transformers and accelerate. Their private names appear only here."""

from __future__ import annotations

from inspect import signature
from typing import Any

import transformers
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from ..refusals import require_members, require_versions

TRAINING_LOOP = "_inner_training_loop"
PREPARE_INPUTS = "_prepare_inputs"
SAVE_CHECKPOINT = "_save_checkpoint"
SAVE_SCALER = "_save_scaler"
LOAD_SCALER = "_load_scaler"

_OF_THE_TRAINER = """
    _inner_training_loop(batch_size, args, resume_from_checkpoint, trial)
    training_step(model, inputs, num_items_in_batch) _prepare_inputs(inputs) compute_loss(model, inputs, return_outputs)
    prediction_step(model, inputs) evaluation_loop(dataloader) log(logs) _get_output_dir(trial)
    save_model(output_dir) _save_checkpoint(model, trial) _save_scaler(output_dir) _load_scaler(checkpoint)
"""
_OF_THE_CALLBACKS = "on_train_begin(args) on_pre_optimizer_step(args) on_optimizer_step(args) on_step_end(args)"


def require_known_versions(trainer: Any) -> None:
    require_versions(trainer, trainer.accelerator)
    require_members("transformers", transformers.Trainer, _OF_THE_TRAINER)
    require_members("transformers", type(trainer.callback_handler), _OF_THE_CALLBACKS)
    require_members("accelerate", Accelerator, "backward(loss) clip_grad_norm_(parameters) autocast")
    require_members("accelerate", trainer.accelerator, "native_amp scaler sync_gradients optimizer_step_was_skipped")


def require_known_optimizer(optimizer: AcceleratedOptimizer) -> None:
    require_members("accelerate", optimizer, "optimizer scaler _is_overflow")


def output_folder(trainer: Any, trial: Any) -> str:
    """Each trial of a hyperparameter search has its own."""
    return str(trainer._get_output_dir(trial))


def prepares_inputs_itself(trainer: Any) -> bool:
    """Whether preparing a batch is more than moving it to the device. GRPO generates and scores there."""
    return PREPARE_INPUTS in vars(trainer) or type(trainer)._prepare_inputs is not transformers.Trainer._prepare_inputs


def counts_labels_as_usual(trainer: Any) -> bool:
    """Whether `get_batch_samples` does nothing but count, so that it can be called again."""
    count = type(trainer).get_batch_samples
    return count is transformers.Trainer.get_batch_samples and "device" in signature(count).parameters


def divides_by_the_labels(trainer: Any) -> bool:
    """Older versions count a step's labels even where the loss is the mean over its batches."""
    return bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None)


def shifts_labels(trainer: Any) -> bool:
    """Whether the loss ignores each row's first label. Older versions do not know."""
    return bool(getattr(trainer, "_loss_shifts_labels", False))


def mark_skipped(optimizer: AcceleratedOptimizer, skipped: bool) -> None:
    """The Trainer holds its scheduler back after such a step."""
    optimizer._is_overflow = skipped


def has_accelerates_autocast(model: nn.Module) -> bool:
    return isinstance(getattr(model.forward, "__wrapped__", None), ConvertOutputsToFp32)
