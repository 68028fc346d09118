"""Measures a training step in each precision."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import torch_private
from ..diagnosis.ranges import LayerPeaks
from ..errors import ConfigurationError, require_positive
from ..precision import tf32
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.promotion import EVERYTHING, PrecisionPlan
from ..replay.loss_function import LossFunction, add_batches
from ..replay.stats import StepStats
from ..replay.step import Step, StepOptions
from ..replay.trained_models import TrainedModels
from ..state import nests
from ..state.modules import unwrap
from ..state.nests import as_list
from . import meters
from .comparison import Comparison, LayerMargin, Measurement
from .rehearsal import ComparedStep, CopiedOptimizers, Rehearsal

_WARM_UPS = 2
_FEWEST_ROUNDS = 5
_LAYERS_SHOWN = 3


def compare_precisions(
    model: nn.Module | Sequence[nn.Module],
    loss_fn: LossFunction | Sequence[LossFunction],
    batch: Any,
    *,
    seconds: float = 3.0,
    also_restore: Sequence[nn.Module] = (),
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Comparison:
    """Measure a training step in fp32, bf16 and fp16: speed, memory, the gradient's error, and range.

    Each precision is first mended as a Guard would mend it. They then take turns for about `seconds`. Weights,
    gradients, buffers (those of `also_restore` too), the optimizer and the random state are left as they were. The
    batch must be on the model's device.

    With `optimizer`, its update is timed too, on a copy of it and of its weights. For a GAN, pass a list of models,
    one of loss functions and one of optimizers: a step is then one update of each.

    The result prints as a table, and has `results`, `advice`, `to_json()` and `save(folder)`, which adds a chart.

    >>> model, batch = nn.Linear(8, 1), torch.ones(4, 8)
    >>> comparison = compare_precisions(model, lambda model, x: model(x).mean(), batch, seconds=0.01)
    >>> comparison.results["fp16"].gradient_distance < 0.01
    True
    """
    models = [
        unwrap(each) if isinstance(each, nn.parallel.DistributedDataParallel) else each for each in as_list(model)
    ]
    losses = as_list(loss_fn)
    optimizers = [optimizer] * len(models) if optimizer is None or len(models) == 1 else as_list(optimizer)
    if not len(models) == len(losses) == len(optimizers) > 0:
        raise ConfigurationError(
            f"There are {len(models)} models, {len(losses)} loss functions and {len(optimizers)} optimizers. Give one "
            "of each for every update of a step."
        )
    everyone = [*models, *as_list(also_restore)]
    updates = [
        ComparedStep([own, *(other for other in everyone if other is not own)], loss, batch, as_list(its_optimizers))
        for own, loss, its_optimizers in zip(models, losses, optimizers, strict=True)
    ]
    return compare_updates(updates, seconds=seconds)


def compare_updates(updates: Sequence[ComparedStep], *, seconds: float = 3.0) -> Comparison:
    """The same, for a step that is made of these updates."""
    require_positive(seconds=seconds)
    with contextlib.ExitStack() as stack:
        trials = [_MeasuredUpdate(stack.enter_context(_as_a_step(update)), update) for update in updates]
        device = trials[0].step.model_index.device
        names, notes = _precisions_of(device)
        for trial in trials:
            trial.prepare(names)
        times = _take_turns(trials, names, seconds)
        samples = nests.sample_count(updates[0].batch)
        results = {name: _measurement(trials, name, [samples / each for each in times[name]]) for name in names}
    timed = "Forward, backward and the optimizer" if updates[0].optimizers else "Forward and backward"
    timed += f" of {len(updates)} updates" if len(updates) > 1 else ""
    hardware = meters.describe_hardware(device)
    return Comparison(results, hardware, meters.describe_tf32(device), str(torch.__version__), notes, timed)


@contextlib.contextmanager
def _as_a_step(update: ComparedStep) -> Iterator[Step]:
    if not all(isinstance(each, Optimizer) for each in update.optimizers):
        raise ConfigurationError("Pass a torch.optim optimizer as optimizer, or a list of them.")
    weights = update.weights()
    if not weights or any(weight.dtype != torch.float32 for weight in weights):
        raise ConfigurationError(
            "compare_precisions needs trainable fp32 weights as its reference. Pass model.float(). Frozen parts may "
            "stay in half precision."
        )
    gradients_before = [weight.grad for weight in weights]
    step = Step(TrainedModels(update.models, lambda: weights), StepOptions(copy_batches=True, thorough=True))
    try:
        with step.rewinding():
            add_batches(step, update.loss_fn, [update.batch])
            yield step
    finally:
        for weight, gradient in zip(weights, gradients_before, strict=True):
            weight.grad = gradient


def _precisions_of(device: torch.device) -> tuple[list[str], list[str]]:
    """The precisions that `device` can run, and what to know about them."""
    names = []
    notes = []
    for name, dtype in DTYPES.items():
        try:
            names.append(resolve_precision(name, device))
        except ConfigurationError as error:
            notes.append(str(error))
        if device.type == "cpu" and name != "fp32" and not torch_private.cpu_has_hardware_for(dtype):
            notes.append(
                f"This CPU has no {name} hardware: {name} here shows its rounding, not a GPU's speed or memory."
            )
    return names, notes


class _MeasuredUpdate:
    """Rehearses one update in each precision, and measures its distance from fp32 before and after mending."""

    def __init__(self, step: Step, update: ComparedStep) -> None:
        self.step = step
        layers = {path or "<model>": each for path, each in step.model_index.paths.items() if _is_a_layer(each)}
        self.peaks = LayerPeaks(layers, gradients=True)
        self._optimizers = CopiedOptimizers(update) if update.optimizers else None
        self.rehearsals: dict[str, Rehearsal] = {}
        self.plain_distances: dict[str, float | None] = {}
        self.mended_distances: dict[str, float | None] = {}

    def prepare(self, names: Sequence[str]) -> None:
        reference = self._reference()
        for name in names:
            rehearsal = Rehearsal(self.step, DTYPES[name], self._optimizers)
            self.rehearsals[name] = rehearsal
            self.plain_distances[name] = self._distance(rehearsal.at_its_best_scale(), reference)
            rehearsal.mend()
            self.mended_distances[name] = self._distance(
                self.step.run(rehearsal.precision_plan, rehearsal.scale), reference
            )
        self.step.rewind()

    def _reference(self) -> list[Tensor | None]:
        exact = PrecisionPlan(torch.float32, self.step.model_index.device, self.step.model_index.paths)
        if exact.half_dtypes:  # Frozen half-precision parts compute in fp32 too.
            exact = exact.promoting(EVERYTHING)
        with tf32.turned_off():
            self.step.trial(exact, 1.0, self.peaks)
            self.step.run(exact, 1.0)
        return [weight.grad for weight in self.step.model_index.weights]

    def _distance(self, stats: StepStats, reference: list[Tensor | None]) -> float | None:
        if not stats.healthy:
            return None
        error = 0.0
        size = 0.0
        for weight, exact in zip(self.step.model_index.weights, reference, strict=True):
            if exact is not None:
                found = 0 if weight.grad is None else weight.grad.to_dense() / stats.scale
                error += (exact.to_dense() - found).norm().item() ** 2
                size += exact.to_dense().norm().item() ** 2
        return math.sqrt(error / size) if size else 0.0

    def measured(self, name: str, meter: Callable[[Callable[[], Any], torch.device], float]) -> float:
        with self.step.rewinding():
            return meter(self.rehearsals[name].run, self.step.model_index.device)


def _is_a_layer(module: nn.Module) -> bool:
    """Whether it has weights of its own, or no children."""
    return not list(module.children()) or bool(list(module.parameters(recurse=False)))


def _take_turns(trials: Sequence[_MeasuredUpdate], names: Sequence[str], seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in names}

    def one_round() -> None:
        for name in names:
            times[name].append(sum(trial.measured(name, meters.seconds_for) for trial in trials))

    for _ in range(_WARM_UPS):
        one_round()
    deadline = time.perf_counter() + seconds
    while len(times["fp32"]) < _WARM_UPS + _FEWEST_ROUNDS or time.perf_counter() < deadline:
        one_round()
    return {name: each[_WARM_UPS:] for name, each in times.items()}


def _measurement(trials: Sequence[_MeasuredUpdate], name: str, rates: list[float]) -> Measurement:
    """With several updates, it gives the worst of each figure."""
    limits = torch.finfo(DTYPES[name])
    rehearsals = [trial.rehearsals[name] for trial in trials]
    overflow = [
        (layer, peak, limits.max / peak) for trial in trials for layer, peak in trial.peaks.of_outputs().items() if peak
    ]
    underflow = [
        (layer, peak, peak * trial.rehearsals[name].scale / limits.tiny)
        for trial in trials
        for layer, peak in trial.peaks.of_gradients().items()
        if peak
    ]
    low, median, high = statistics.quantiles(rates, n=4)
    return Measurement(
        samples_per_second=median,
        quartiles=(low, high),
        peak_bytes=int(max(trial.measured(name, meters.peak_bytes) for trial in trials)),
        gradient_distance=_worst([trial.plain_distances[name] for trial in trials]),
        loss_scale=min(each.scale for each in rehearsals),
        nearest_overflow=_nearest(overflow),
        nearest_underflow=_nearest(underflow),
        mended_distance=_worst([trial.mended_distances[name] for trial in trials]),
        promoted=[promotion.name for each in rehearsals for promotion in each.precision_plan.promotions],
        incidents=[incident for each in rehearsals for incident in each.incidents],
    )


def _worst(distances: list[float | None]) -> float | None:
    finite = [each for each in distances if each is not None and math.isfinite(each)]
    return max(finite) if len(finite) == len(distances) else None


def _nearest(margins: list[tuple[str, float, float]]) -> list[LayerMargin]:
    return sorted((LayerMargin(*each) for each in margins), key=lambda each: each.margin)[:_LAYERS_SHOWN]
