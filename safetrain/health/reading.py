"""The health of a pass, brought from the device in one read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import torch_private
from ..diagnosis.causes import TOO_LARGE_TO_SQUARE
from ..errors import ConfigurationError
from ..parallel.ranks import Ranks
from ..precision.cpu_path import HALF
from ..state.tensors import by_kind


@dataclass
class Reading:
    scale: float
    loss: float
    grad_norm: float
    buffers_finite: bool
    state_suspect: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    measured: Sequence[int] = ()
    """The positions of the weights that got a gradient."""
    scaled_norms: Sequence[float] = ()
    """Their gradients' norms."""
    scaled_norms_on_device: Sequence[Tensor] = ()
    rank_losses: Sequence[float] = ()

    @property
    def forward_healthy(self) -> bool:
        return self.buffers_finite and math.isfinite(self.loss)

    @property
    def healthy(self) -> bool:
        return self.forward_healthy and self.grad_norm < TOO_LARGE_TO_SQUARE

    @property
    def outlying_rank(self) -> int | None:
        """The rank whose loss dwarfs every other rank's, if there is one."""
        sizes = [abs(loss) for loss in self.rank_losses]
        return sizes.index(max(sizes)) if len(sizes) > 1 and max(sizes) > 10 * sorted(sizes)[-2] else None

    def norms(self) -> dict[int, float]:
        return {at: norm / self.scale for at, norm in zip(self.measured, self.scaled_norms, strict=True)}


def measure(tensors: list[Tensor], order: float, device: torch.device) -> tuple[Sequence[int], list[Tensor]]:
    """The norm of each tensor, in a few ops however many there are, and the order in which they come."""
    groups = by_kind(tensors)
    norms: list[Tensor] = []
    for group in groups:
        members = tensors if len(groups) == 1 else [tensors[index] for index in group]
        found = torch_private.foreach_norm(members, order, torch.float32 if members[0].dtype in HALF else None)
        norms += found if members[0].device == device else torch.stack(found).to(device).unbind()
    return groups[0] if len(groups) == 1 else [index for group in groups for index in group], norms


def read(
    *,
    scale: float,
    loss: Tensor,
    gradients: Sequence[Tensor | None],
    buffers: list[Tensor],
    state_flags: Sequence[Tensor],
    metrics: Mapping[str, Tensor | float],
    ranks: Ranks,
    device: torch.device,
) -> Reading:
    present = [at for at, gradient in enumerate(gradients) if gradient is not None]
    dense = [g if g.layout is torch.strided else _values(g) for g in gradients if g is not None]
    on_device = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
    with torch.no_grad():
        order, norms = measure(dense, 2.0, device)
        peaks = measure(buffers, math.inf, device)[1] if buffers else []
        others = [each.to(device) for each in (loss, *state_flags, *on_device.values())]
        vector = torch.stack(norms + peaks + others)
        first_peak, at_loss = len(norms), len(norms) + len(peaks)
        first_metric = at_loss + 1 + len(state_flags)
        parts = (
            slice(first_peak),
            slice(first_peak, at_loss),
            slice(at_loss, at_loss + 1),
            slice(at_loss + 1, first_metric),
        )
        if ranks.size > 1:
            own = [
                torch.linalg.vector_norm(vector[parts[0]]),
                *(vector[part].sum(dtype=torch.float64) for part in parts[1:]),
            ]
            values = torch.cat([vector, ranks.gather_on_device(torch.stack(own))]).tolist()
            totals, peak_sums, losses, flags = (values[len(vector) + at :: len(parts)] for at in range(len(parts)))
            _require_same_gradients(totals)
        else:
            values = vector.tolist()
            totals, peak_sums, losses, flags = [math.hypot(*values[parts[0]])], *(values[part] for part in parts[1:])
    return Reading(
        scale=scale,
        loss=sum(losses) / ranks.size,
        grad_norm=(totals[0] if math.isfinite(sum(totals)) else sum(totals)) / scale,
        buffers_finite=math.isfinite(sum(peak_sums)),
        state_suspect=any(flags),
        metrics={**metrics, **dict(zip(on_device, values[first_metric:], strict=False))} if metrics else {},  # type: ignore[dict-item]
        measured=[present[index] for index in order],
        scaled_norms=values[:first_peak],
        scaled_norms_on_device=norms,
        rank_losses=losses,
    )


def combined(readings: Sequence[Reading]) -> Reading:
    """One reading for ranks that each kept their own gradients."""
    if len(readings) == 1:
        return readings[0]
    norms: dict[int, float] = {}
    for reading in readings:
        for at, norm in zip(reading.measured, reading.scaled_norms, strict=True):
            norms[at] = norms.get(at, 0.0) + norm / len(readings)
    return Reading(
        scale=readings[0].scale,
        loss=sum(reading.loss for reading in readings) / len(readings),
        grad_norm=sum(reading.grad_norm for reading in readings) / len(readings),
        buffers_finite=all(reading.buffers_finite for reading in readings),
        measured=list(norms),
        scaled_norms=list(norms.values()),
    )


def _values(gradient: Tensor) -> Tensor:
    return torch_private.sparse_values(gradient.coalesce() if gradient.is_sparse else gradient)


def _require_same_gradients(norms: list[float]) -> None:
    if len(norms) > 1 and math.isfinite(sum(norms)) and not math.isclose(min(norms), max(norms), rel_tol=1e-5):
        raise ConfigurationError(
            f"The ranks' gradients differ (norms {min(norms):.6g} and {max(norms):.6g}), so DDP did not average them "
            "all, and their weights would drift apart. Call the wrapped model in the loss function, keep every "
            "optimized parameter inside it, and pass find_unused_parameters=True if some get no gradient."
        )
