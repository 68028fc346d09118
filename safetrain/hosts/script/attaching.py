"""The two ways in: for models and optimizers that the user names, and for all that a script makes."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...errors import ConfigurationError
from ...parallel.strategies import refuse_unsupported
from ...session import Session
from ...settings import Settings
from ...state.modules import unwrap
from ...state.nests import as_list
from ..refusals import refuse_foreign_updates
from .loop import ScriptLoop
from .patches import PATCHES

_NEED_THE_WHOLE_STEP = {
    "precision": "Use torch.autocast in the loop",
    "loss_scale": "Use torch.amp.GradScaler in the loop",
    "save_incidents": "Leave it out",
}


def attach(model: Any, optimizer: Any, settings: Settings, session: Session | None = None) -> ScriptLoop:
    """Protect the loop that trains `model` with `optimizer`, in a new session by default. Either may be a list."""
    models = as_list(model)
    optimizers = as_list(optimizer)
    if not optimizers:
        raise ConfigurationError("protect needs the loop's optimizer too. Call protect(model, optimizer).")
    if unfit := [each for each in optimizers if not (hasattr(each, "param_groups") and hasattr(each, "step"))]:
        raise ConfigurationError(f"Expected an optimizer and got a {type(unfit[0]).__name__}. Pass torch.optim's.")
    for name in [name for name in _NEED_THE_WHOLE_STEP if getattr(settings, name)]:
        raise ConfigurationError(
            f"protect takes no {name} for a plain loop, which runs its step itself. "
            f"{_NEED_THE_WHOLE_STEP[name]}, or give the step to a safetrain.Guard."
        )
    for each in models:
        refuse_foreign_updates(each, optimizers)
        refuse_unsupported(unwrap(each))
    held = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    own = [id(weight) for each in models for weight in each.parameters() if weight.requires_grad]
    if own and held.isdisjoint(own):
        raise ConfigurationError("The optimizer holds none of this model's weights. Pass the model that it trains.")
    if PATCHES.loops:
        gc.collect()  # In a sweep, the last model is in a cycle with its engine, and still holds its memory.
    loop = _loop_of(models, settings) or ScriptLoop(session or Session(None, settings), settings, PATCHES.forget)
    loop.add_models([*models, *(each for each in as_list(settings.also_restore) if isinstance(each, nn.Module))])
    PATCHES.add(loop)
    for each in optimizers:
        # A wrapper may step the optimizer inside it from a method of its own, as SAM's `second_step` does.
        for stepped in (each, *(inner for inner in vars(each).values() if isinstance(inner, Optimizer))):
            PATCHES.guard_step(loop, stepped)
    if not loop.models.is_captured:
        loop.models.capture()  # The first step's calls may be hidden in a compiled function.
    weakref.finalize(loop.known.models[0], PATCHES.remove, loop).atexit = False
    return loop


def _loop_of(models: list[nn.Module], settings: Settings) -> ScriptLoop | None:
    """The loop that protects one of `models` already. A second optimizer joins it, or each fault is told twice."""
    roots = set(map(unwrap, models))
    loop = next(
        (loop for loop in PATCHES.loops if not loop.finds_models and roots.intersection(loop.known.models)), None
    )
    if loop is not None and loop.settings != settings:
        raise ConfigurationError("This model is protected already, with other options. Pass the same ones again.")
    return loop


def watch_process(settings: Settings) -> ScriptLoop:
    """A loop that finds the models of the optimizers that it is given."""
    loop = ScriptLoop(Session(None, settings), settings, PATCHES.forget, finds_models=True)
    PATCHES.add(loop)
    return loop
