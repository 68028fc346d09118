"""Puts the trainable parts of a model in training mode, where `from_pretrained` has left them in eval mode."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from ..incidents.wording import listed
from ..state.modules import unwrap
from .models.guarded_models import GuardedModels


def enter_training_mode(guarded: GuardedModels) -> None:
    """Switch each model, and the submodules with trained weights where the mode makes a difference. Name the outermost.

    Any other module that the user put in eval mode inside a training model, such as a frozen BatchNorm, stays so.
    """
    for models in guarded.step_models.values():
        model = unwrap(models[0])
        if not model.training:
            model.train()
            guarded.processes.announce(f"The {type(model).__name__} was in eval mode, and is now in training mode.")
    weights = set(guarded.trained_weights())
    found = list(_in_eval(guarded.whole, "", weights))
    for _, part in found:
        kept = [(module, module.training) for module in _keeping_their_mode(part, weights)]
        part.train()
        # By the method, since a module may do more there, as one that merges its adapter does. Parents come first.
        for module, training in kept:
            if module.training != training:
                module.train(training)
    if found:
        names = listed([f"{path or '<model>'!r} ({type(part).__name__})" for path, part in found], most=5)
        guarded.processes.warn(
            "These trainable modules were in eval mode, as from_pretrained leaves a model, which turns off dropout and "
            f"gradient checkpointing: {names}. They are now in training mode. Frozen parts and norm layers keep their "
            "mode. To train a part in eval mode, call its eval() in a callback's on_fit_start."
        )


def _keeping_their_mode(module: nn.Module, trained: set[Tensor]) -> Iterator[nn.Module]:
    weights = list(module.parameters())
    if _is_norm(module) or (weights and trained.isdisjoint(weights)):
        yield from module.modules()
        return
    for child in module.children():
        yield from _keeping_their_mode(child, trained)


def _in_eval(module: nn.Module, path: str, trained: set[Tensor]) -> Iterator[tuple[str, nn.Module]]:
    if module.training:
        for name, child in module.named_children():
            yield from _in_eval(child, f"{path}.{name}".lstrip("."), trained)
        return
    sleeping = [each for each in module.modules() if not each.training]
    owners = [each for each in module.modules() if any(w in trained for w in each.parameters(recurse=False))]
    if not owners or (_is_norm(module) and all(map(_is_norm, owners))):
        return
    loses_dropout = any(_drops_out(each) or getattr(each, "gradient_checkpointing", False) is True for each in sleeping)
    # Classes from outside torch may read `self.training` for anything. Norm layers alone are held on purpose.
    may_differ = any(_is_norm(each) or not type(each).__module__.startswith("torch.") for each in sleeping)
    if loses_dropout or (may_differ and not all(map(_is_norm, owners))):
        yield path, module


def _is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


def _drops_out(module: nn.Module) -> bool:
    rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
    return isinstance(rate, (int, float)) and rate > 0
