"""The one table of what a user can set, for every way in. Importing it does not import torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import ConfigurationError, require_positive, unknown_choice

if TYPE_CHECKING:
    from torch import Tensor

    from .precision.loss_scale import LossScale

PRECISIONS = ("fp32", "bf16", "fp16", "auto")
POLICIES = ("mend", "skip", "raise")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `Guard`, which documents each. `protect`, the Trainer and `safetrain.run` take some of them."""

    precision: str | None = None
    """None leaves it to the host, and without a host means "auto"."""
    scheduler: Any = None
    max_grad_norm: float | None = None
    loss_scale: LossScale | None = None
    ema_decay: float | None = None
    also_restore: Any = ()
    before_update: Callable[[dict[str, Tensor]], None] | None = None
    policy: str = "mend"
    audit_every: int | None = 500
    max_skips: int | None = 50
    skip_spikes: bool = False
    output_dir: str | os.PathLike[str] | None = None
    save_incidents: int = 0
    max_saved_bytes: int = 2**32

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise unknown_choice("precision", self.precision, PRECISIONS)
        if self.policy not in POLICIES:
            raise unknown_choice("policy", self.policy, POLICIES)
        if not isinstance(self.output_dir, str | os.PathLike | None):
            raise ConfigurationError(f"output_dir is {self.output_dir!r}. Pass the path of a folder.")
        require_positive(audit_every=self.audit_every, max_skips=self.max_skips)
        require_positive(save_incidents=self.save_incidents or None, max_saved_bytes=self.max_saved_bytes)
        if self.loss_scale is not None:
            _require_loss_scale(self.loss_scale)
        if self.also_restore != ():
            _require_stateful(self.also_restore)

    @property
    def may_mend(self) -> bool:
        return self.policy == "mend"


def _require_loss_scale(value: Any) -> None:
    from .precision.loss_scale import LossScale

    if not isinstance(value, LossScale):
        raise ConfigurationError(f"loss_scale is {value!r}. Pass LossScale(initial=..., fixed=...).")


def _require_stateful(objects: Any) -> None:
    from .state.nests import as_list
    from .state.snapshots.model_snapshot import Stateful

    for each in as_list(objects):
        if not isinstance(each, Stateful):
            raise ConfigurationError(
                f"also_restore holds a {type(each).__name__}. Pass a torch.nn.Module, or an object with state_dict "
                "and load_state_dict."
            )
