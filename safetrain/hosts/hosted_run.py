"""What every host does with the core between the call of `protect` and the end of training."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..guard.engine import Engine
from ..state.nests import as_list
from .options import Options
from .refusals import refuse_foreign_updates


class HostedRun:
    """Owns the options and the engine of one protected loop. There is no engine until training starts."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.engine: Engine | None = None

    def start(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        precision: str,
        output_dir: str | os.PathLike[str] | None,
        also_restore: Sequence[Any] = (),
    ) -> Engine:
        """Build a fresh engine. `precision` and `output_dir` are the host's, and yield to the user's."""
        options = self.options
        refuse_foreign_updates(model, as_list(optimizer))
        self.engine = Engine(
            model,
            optimizer,
            precision=options.precision or precision,
            policy=options.policy,
            loss_scale=options.loss_scale,
            also_restore=[*as_list(options.also_restore), *also_restore],
            output_dir=output_dir if options.output_dir is None else options.output_dir,
            save_incidents=options.save_incidents,
            max_saved_bytes=options.max_saved_bytes,
        )
        return self.engine
