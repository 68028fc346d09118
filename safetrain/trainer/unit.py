"""What one training step and one validation do. It knows nothing of the loop that calls it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import unknown_choice
from ..guard import StepResult
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..parallel.on_demand import gathering_on_demand
from ..state import nests
from ..state.losses import scalars_in, split_loss
from .callbacks import Callback
from .distributed.lockstep import results_in_lockstep
from .models.guarded_models import GuardedModels, RecordedUpdate
from .models.weight_store import WeightStore

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MicroBatches:
    """The batches of one accumulated step. It is no sequence, so that it cannot be mistaken for one batch."""

    parts: Sequence[Any]


class TrainingUnit:
    """The half of a Trainer that users override. It holds the models, the callbacks and the step and epoch counts."""

    def __init__(
        self, guarded: GuardedModels, weights: WeightStore, output_dir: Path | None, callbacks: Sequence[Callback]
    ) -> None:
        self._guarded = guarded
        self._processes = guarded.processes
        self._weight_store = weights
        self.output_dir = output_dir
        self.callbacks = list(callbacks)
        self.model = guarded.whole
        """The plain model, never wrapped. With several, a ModuleDict of them."""
        self.models = guarded.models
        self.guards = guarded.guards
        self.device = self._processes.device
        self.is_main = self._processes.is_main
        self.step = 0
        """The number of `training_step` calls so far, skipped ones too."""
        self.epoch = 0

    def compute_loss(self, model: Any, batch: Any) -> Any:
        """Return a scalar tensor, a mapping with "loss" (its other scalars are logged), or an object with `.loss`.

        It may be called more than once for a batch.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a compute_loss(model, batch) or a training_step(batch).")

    def training_step(self, batch: Any) -> None:
        """Make this step's updates, by calling `update`. With `accumulate`, `batch.parts` holds the micro-batches."""
        if len(self.guards) > 1:
            raise NotImplementedError("With several optimizers, override training_step and call self.update for each.")
        self.update(next(iter(self.guards)), self.compute_loss, batch)

    def batch_weight(self, batch: Any) -> float | Tensor:
        """A batch's weight in means over micro-batches, ranks and validation. For text, return its token count."""
        return nests.sample_count(batch)

    def validation_step(self, model: Any, batch: Any) -> Mapping[str, Tensor | float]:
        """Return metrics as means over the batch. By default, those of `compute_loss`."""
        loss, others = split_loss(self.compute_loss(model, batch))
        return {"loss": loss, **others}

    def evaluate(self, loader: Any) -> Mapping[str, float]:
        """Return the validation metrics. Override it for those that are no mean over batches.

        It runs on every rank with that rank's share of the loader (None if `fit` got none): in eval mode, without
        gradients, in the run's precision and with EMA weights. It does not disturb training's random numbers.
        """
        step = functools.partial(self.validation_step, self.model)
        return self._guarded.validation.mended_by_batch(
            lambda: self._means(step, loader or ()),
            step,
            lambda: (batch for batch in loader or () if self.batch_weight(batch) != 0),
            self.step,
        )

    def _means(self, step: Callable[[Any], Any], loader: Any) -> dict[str, float]:
        sums: dict[str, Any] = {}
        for batch, values in results_in_lockstep(step, loader, self._processes):
            weight = self.batch_weight(batch)
            for name, value in scalars_in(values).items():
                total, count = sums.get(name, (0.0, 0.0))
                sums[name] = total + _weighted(value, weight), count + weight
        shares = self.gather({name: (float(total), float(count)) for name, (total, count) in sums.items()})
        pairs = {name: [share[name] for share in shares if name in share] for each in shares for name in each}
        return {name: sum(t for t, _ in each) / (sum(c for _, c in each) or math.nan) for name, each in pairs.items()}

    def update(
        self,
        name: str,
        loss_fn: Callable[[Any, Any], Any],
        *micro_batches: Any,
        weights: Sequence[float | Tensor] | Tensor | None = None,
    ) -> StepResult:
        """One all-or-nothing update of the named model, as `Guard.step` makes it. A sole model is named "model"."""
        if name not in self.guards:
            raise unknown_choice("optimizer", name, self.guards)
        parts = [part for each in micro_batches for part in (each.parts if isinstance(each, MicroBatches) else [each])]
        if weights is None and (len(parts) > 1 or self._processes.size > 1):
            weights = [self.batch_weight(part) for part in parts]
        take_update = self._guarded.take_update or self._guarded.plain_update
        return take_update(RecordedUpdate(name, loss_fn, parts, weights, self.step))

    def export_model(self, folder: Path) -> None:
        """Write the finished model: model.safetensors and promotions.json. Override it to call `save_pretrained`.

        A run that finishes calls it with its own folder, on rank 0, while the model holds the best weights or else the
        last, averaged if there is an EMA. For a sharded model it is called on every rank, since gathering the weights
        takes them all. If the disk is full it is called again, once an old checkpoint has made room.
        """
        self._weight_store.write_model(Path(folder))
        self._weight_store.write_promotions(Path(folder))

    def load_best(self) -> None:
        """Put the weights that scored best into the model: the averaged ones, if there is an EMA.

        It reads `output_dir`, so it works in a new process too. The optimizer and the step count stay as they are.
        """
        self._weight_store.load_best(self.output_dir)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, with its tensors on the CPU. All ranks must call it."""
        return self._processes.gather(nests.map_tensors(lambda tensor: tensor.detach().cpu(), value))

    def report(self, incident: Incident | None) -> None:
        """Add an incident from `safetrain.explain` to the run's log and incidents.jsonl. None is passed over.

        Only rank 0 writes, so `gather` an incident that another rank found.
        """
        if incident is not None:
            note = Note(dataclasses.replace(incident), outcome=incident.outcome or "Training is not affected.")
            self._guarded.session.report(note, self.step)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode, no gradients, the run's precision with its promoted layers, and EMA weights.

        For a sharded model every rank must enter it. Inside, each may run the model as often as it likes.
        """
        modes = {module: module.training for module in self.model.modules()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self._guarded.session.averaged())
            stack.enter_context(self._guarded.session.evaluating())
            stack.enter_context(gathering_on_demand(self._guarded.sharded_units, self._processes.on_host))
            self.model.eval()
            try:
                yield
            finally:
                for module, training in modes.items():
                    module.training = training

    @property
    def precision(self) -> str:
        """The precision that runs: never "auto"."""
        return self._guarded.session.status().precision

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of all Guards, oldest first."""
        return self._guarded.session.status().incidents


def _weighted(value: Any, weight: float | Tensor) -> Any:
    """A batch with no targets has the weight 0 and the mean 0/0, and adds nothing."""
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0.0, value * weight)
    return value * weight if weight else 0.0
