"""The options of `protect`, checked when it is called and not when training starts."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import ConfigurationError, require_positive, unknown_choice
from ..precision.autocasting import DTYPES
from ..precision.loss_scale import LossScale
from ..settings import Policy
from ..state.model_snapshot import Stateful
from ..state.nests import as_list

# Guard's options for work that a host keeps doing itself.
_THE_HOSTS_OWN = {
    "scheduler": "steps the scheduler",
    "max_grad_norm": "clips the gradients",
    "ema_decay": "averages the weights",
    "before_update": "has its own hook before the optimizer's step",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked of `protect`, which documents each field."""

    precision: str | None = None
    policy: Policy = field(default_factory=Policy)
    loss_scale: LossScale | None = None
    also_restore: Any = ()
    output_dir: str | os.PathLike[str] | None = None
    save_incidents: int = 0
    max_saved_bytes: int = 2**32

    def __post_init__(self) -> None:
        if self.precision not in (None, "auto", *DTYPES):
            raise unknown_choice("precision", self.precision, [*DTYPES, "auto"])
        if not isinstance(self.loss_scale, LossScale | None):
            raise ConfigurationError(f"loss_scale is {self.loss_scale!r}. Pass LossScale(initial=..., fixed=...).")
        if unfit := [each for each in as_list(self.also_restore) if not isinstance(each, Stateful)]:
            raise ConfigurationError(
                f"also_restore holds a {type(unfit[0]).__name__}. Pass a torch.nn.Module, or an object with "
                "state_dict and load_state_dict."
            )
        if not isinstance(self.output_dir, str | os.PathLike | None):
            raise ConfigurationError(f"output_dir is {self.output_dir!r}. Pass the path of a folder.")
        require_positive(save_incidents=self.save_incidents or None, max_saved_bytes=self.max_saved_bytes)


def refuse_other_options(names: Iterable[str]) -> None:
    """Raise for the first of `names`, none of which `protect` takes."""
    for name in names:
        if name in _THE_HOSTS_OWN:
            raise ConfigurationError(
                f"protect takes no {name}, since the training loop still {_THE_HOSTS_OWN[name]}. Set it up there."
            )
        known = [each.name for each in (*fields(Options), *fields(Policy)) if each.name != "name"]
        raise unknown_choice("option", name, known)
