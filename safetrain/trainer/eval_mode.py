"""Puts the trainable parts of a model in training mode, where `from_pretrained` has left them in eval mode."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from ..incidents.wording import listed

logger = logging.getLogger("safetrain")


def leave_eval_mode(model: nn.Module, trained: Collection[Tensor], *, is_main: bool) -> None:
    """Switch the submodules that hold `trained` weights, where the mode makes a difference, and name the outermost."""
    weights = set(trained)
    found = list(_in_eval(model, "", weights))
    for _, part in found:
        kept = [(module, module.training) for module in _keeping_their_mode(part, weights)]
        part.train()
        # By the method, since a module may do more there, as one that merges its adapter does. Parents come first.
        for module, training in kept:
            if module.training != training:
                module.train(training)
    if found and is_main:
        logger.warning(
            "These trainable modules were in eval mode, as from_pretrained leaves a model, which turns off dropout and "
            "gradient checkpointing: %s. They are now in training mode. Frozen parts and norm layers keep their mode. "
            "To train a part in eval mode, call its eval() in a callback's on_fit_start.",
            listed([f"{path or '<model>'!r} ({type(part).__name__})" for path, part in found], most=5),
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
