"""Finds parts of a model that are being trained in eval mode, as `from_pretrained` leaves them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from ..diagnosis.causes import listed

logger = logging.getLogger("safetrain")


def warn_of_eval_mode(model: nn.Module, trained: Collection[Tensor]) -> None:
    """Name the outermost submodules in eval mode that hold `trained` weights, where the mode makes a difference."""
    found = [f"{path or '<model>'!r} ({type(each).__name__})" for path, each in _in_eval(model, "", set(trained))]
    if found:
        logger.warning(
            "These modules are trained in eval mode, which turns off dropout, gradient checkpointing and the updates "
            "of norm statistics: %s. from_pretrained leaves a model so, even inside a wrapper. "
            "Call model.train() before fit, and then eval() on any layer that should stay so.",
            listed(found, most=5),
        )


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
