"""Runs a model's forward and backward pass in each precision."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import ConfigurationError, require_positive
from ..health.loss_function import add_batches
from ..health.reading import Reading
from ..health.step import Step, StepOptions, Subject
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import Arithmetic
from ..recovery.scaling import ScaleSearch
from ..state import nests
from ..state.modules import unwrap
from ..state.nests import as_list
from . import meters
from .comparison import Comparison, LayerMargin, Measurement

_WARM_UPS, _FEWEST_ROUNDS, _LAYERS_SHOWN = 2, 5, 3


def compare_precisions(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Any],
    batch: Any,
    *,
    seconds: float = 3.0,
    also_restore: Sequence[nn.Module] = (),
) -> Comparison:
    """Measure forward and backward in fp32, bf16 and fp16: speed, memory, the gradient's error, and range.

    The precisions take turns for about `seconds`, after a warm-up. Weights, gradients, buffers (those of
    `also_restore` too) and the random state are left as they were. The batch must be on the model's device.

    The result prints as a table, and has `results`, `to_json()` and `save(folder)`, which adds a chart.

    >>> model, batch = nn.Linear(8, 1), torch.ones(4, 8)
    >>> comparison = compare_precisions(model, lambda model, x: model(x).mean(), batch, seconds=0.01)
    >>> comparison.results["fp16"].gradient_distance < 0.01
    True
    """
    require_positive(seconds=seconds)
    model = unwrap(model) if isinstance(model, nn.parallel.DistributedDataParallel) else model
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights or any(weight.dtype != torch.float32 for weight in weights):
        raise ConfigurationError(
            "compare_precisions needs trainable fp32 weights as its reference. Pass model.float()."
        )
    gradients_before = [weight.grad for weight in weights]
    others = [each for each in as_list(also_restore) if each is not model]
    step = Step(Subject([model, *others], lambda: weights), StepOptions(copy_batches=True, thorough=True))
    try:
        add_batches(step, loss_fn, [batch])
        return _compare(step, nests.sample_count(batch), seconds)
    finally:
        step.rewind()
        for weight, gradient in zip(weights, gradients_before, strict=True):
            weight.grad = gradient


def _compare(step: Step, samples: int, seconds: float) -> Comparison:
    inventory, device = step.inventory, step.inventory.device
    arithmetics, notes = {}, []
    for name, dtype in DTYPES.items():
        try:
            arithmetics[resolve_precision(name, device)] = Arithmetic(dtype, device, inventory.paths)
        except ConfigurationError as error:
            notes.append(str(error))
        if device.type == "cpu" and name != "fp32" and not torch_private.cpu_has_hardware_for(dtype):
            notes.append(
                f"This CPU has no {name} hardware: {name} here shows its rounding, not a GPU's speed or memory."
            )
    ranges = meters.LayerRanges(inventory.paths)
    step.trial(arithmetics["fp32"], 1.0, ranges)
    step.run(arithmetics["fp32"], 1.0)
    reference = [weight.grad for weight in inventory.weights]
    readings, distances = {}, {}
    for name, arithmetic in arithmetics.items():
        readings[name] = _settled(step, arithmetic)
        distances[name] = _distance([weight.grad for weight in inventory.weights], reference, readings[name])
    del reference
    runs = {name: functools.partial(step.run, arithmetics[name], readings[name].scale) for name in arithmetics}
    times = _take_turns(runs, step, seconds)
    results = {}
    for name, run in runs.items():
        step.rewind()
        low, median, high = statistics.quantiles([samples / each for each in times[name]], n=4)
        results[name] = Measurement(
            samples_per_second=median,
            quartiles=(low, high),
            peak_bytes=meters.peak_bytes(run, device),
            gradient_distance=distances[name],
            loss_scale=readings[name].scale,
            nearest_overflow=_nearest(ranges.outputs, lambda peak, name=name: torch.finfo(DTYPES[name]).max / peak),
            nearest_underflow=_nearest(
                ranges.gradients, lambda peak, name=name: peak * readings[name].scale / torch.finfo(DTYPES[name]).tiny
            ),
        )
    return Comparison(
        results, meters.describe_hardware(device), meters.describe_tf32(device), str(torch.__version__), notes
    )


def _settled(step: Step, arithmetic: Arithmetic) -> Reading:
    if not arithmetic.uses_fp16:
        return step.run(arithmetic, 1.0)
    scaler = LossScaler()
    return ScaleSearch(functools.partial(step.run, arithmetic), scaler, step.ranks).best(scaler.scale.value)


def _take_turns(runs: dict[str, Any], step: Step, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in list(runs.values()) * _WARM_UPS:
        run()
    deadline = time.perf_counter() + seconds
    while len(times["fp32"]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, run in runs.items():
            step.rewind()
            times[name].append(meters.seconds_for(run, step.inventory.device))
    return times


def _distance(gradients: list[Tensor | None], reference: list[Tensor | None], reading: Reading) -> float | None:
    if not reading.healthy:
        return None
    error = size = 0.0
    for gradient, exact in zip(gradients, reference, strict=True):
        if exact is not None:
            found = 0 if gradient is None else gradient.to_dense() / reading.scale
            error += (exact.to_dense() - found).norm().item() ** 2
            size += exact.to_dense().norm().item() ** 2
    return math.sqrt(error / size) if size else 0.0


def _nearest(peaks: dict[str, float], margin: Callable[..., float]) -> list[LayerMargin]:
    margins = [LayerMargin(layer, peak, margin(peak)) for layer, peak in peaks.items() if peak > 0]
    return sorted(margins, key=lambda each: each.margin)[:_LAYERS_SHOWN]
