"""The health of a pass, brought from the device in one read."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import ConfigurationError
from ..parallel.ranks import ALONE, Ranks
from ..state.shards import local
from ..state.tensors import HALF, TOO_LARGE_TO_SQUARE, by_kind

_LAYOUT = operator.attrgetter("layout")
_DWARFS = 10  # Ordinary batches' losses differ by less.
_SAME_NORM = 1e-5  # Averaged gradients are identical, but their norms may be summed in another order.


@dataclass(slots=True)
class LocalStats:
    """What one rank knows of a step by itself. No decision may use it until a `StepStats` has shared it."""

    state_flags: Sequence[Tensor] = ()
    """Scalars that are not 0 if an optimizer's state is damaged."""
    learning_rates: Sequence[Tensor | float] = ()
    nonstationary: bool = False
    """Whether the loss has no steady level, as a GAN's has not."""
    samples: int = 1
    input_extent: Sequence[Tensor] = ()
    """In some steps, on all ranks, one scalar that grows with the batch's shapes and range."""


@dataclass(slots=True)
class StepStats:
    """What one pass came to. Up to `rank_losses`, it is the same on all ranks."""

    scale: float
    loss: float = math.nan
    grad_norm: float = math.nan
    buffers_finite: bool = True
    state_suspect: bool = False
    learning_rate: float = 1.0
    """The largest of all."""
    nonstationary: bool = False
    samples: int = 1
    """Those of the rank that has fewest."""
    input_extent: float | None = None
    """The largest of any rank."""
    measured: Sequence[int] = ()
    """The positions of the weights that got a gradient."""
    scaled_norms: Sequence[float] = ()
    """Their gradients' norms."""
    raised: bool = False
    healthy_ranks: Sequence[int] = ()
    """Those whose own pass was healthy, if each kept its gradients to itself."""
    rank_losses: Sequence[float] = ()
    scaled_norms_on_device: Sequence[Tensor] = ()
    """Those of this rank's parts of the gradients, if they are divided among `shards`."""
    shards: Ranks = ALONE
    metrics: dict[str, float] = field(default_factory=dict)
    outputs: Sequence[Any] = ()
    error: Exception | None = None
    """What the pass raised on this rank."""

    @property
    def forward_healthy(self) -> bool:
        return self.buffers_finite and math.isfinite(self.loss)

    @property
    def healthy(self) -> bool:
        return self.buffers_finite and math.isfinite(self.loss) and self.grad_norm < TOO_LARGE_TO_SQUARE

    @property
    def outlying_rank(self) -> int | None:
        """The rank whose loss dwarfs every other rank's, if there is one."""
        sizes = [abs(loss) for loss in self.rank_losses]
        return sizes.index(max(sizes)) if len(sizes) > 1 and max(sizes) > _DWARFS * sorted(sizes)[-2] else None

    def scaled_norm_on_device(self) -> Tensor:
        """The norm of all gradients by the ops of torch's `clip_grad_norm_`, its collective too, so with its bits."""
        norms = torch.stack(list(self.scaled_norms_on_device)).detach()
        if self.shards.size > 1:
            norms = self.shards.sum_on_device_(norms**2) ** 0.5
        norm: Tensor = torch.linalg.vector_norm(norms)
        return norm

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
    metrics: Mapping[str, Tensor | float],
    local_stats: LocalStats,
    ranks: Ranks,
    device: torch.device,
    shards: Ranks = ALONE,
) -> StepStats:
    """What `ranks` make of a pass together. Each gradient is divided among `shards`, which are some or all of them."""
    present: Sequence[int] = range(len(gradients))
    dense: Any = gradients
    if set(map(type, gradients)) != {Tensor} or set(map(_LAYOUT, dense)) != {torch.strided}:
        present = [at for at, gradient in enumerate(gradients) if gradient is not None]
        dense = [local(g) if g.layout is torch.strided else _values(g) for g in gradients if g is not None]
    order, norms = measure(dense, 2.0, device)
    peaks = measure(buffers, math.inf, device)[1] if buffers else []
    scalars = [*metrics.values(), *local_stats.learning_rates]
    others = [loss, *local_stats.state_flags]
    on_device = []
    for at, value in enumerate(scalars):
        if isinstance(value, Tensor) and value.is_cpu == loss.is_cpu:
            on_device.append(at)
            others.append(value)
    others += local_stats.input_extent
    vector = torch.stack([*norms, *peaks, *(_scalar_on(device, each) for each in others)])
    first_peak = len(norms)
    at_loss = len(norms) + len(peaks)
    first_scalar = at_loss + 1 + len(local_stats.state_flags)
    stats = StepStats(
        scale,
        nonstationary=local_stats.nonstationary,
        samples=local_stats.samples,
        measured=present if isinstance(order, range) else [present[index] for index in order],
        scaled_norms_on_device=norms,
        shards=shards,
    )
    # All that can be done before the read is, since the device idles from here until the update.
    if ranks.size > 1:
        values = _read_together(stats, vector.detach(), (first_peak, at_loss, first_scalar), local_stats, ranks)
    else:
        values = vector.tolist()
        stats.loss = values[at_loss]
        stats.rank_losses = values[at_loss : at_loss + 1]
        stats.grad_norm = math.hypot(*values[:first_peak]) / scale
        stats.buffers_finite = math.isfinite(sum(values[first_peak:at_loss]))
        stats.state_suspect = any(values[at_loss + 1 : first_scalar])
        stats.input_extent = values[-1] if local_stats.input_extent else None
    stats.scaled_norms = values[:first_peak]
    for at, value in zip(on_device, values[first_scalar:], strict=False):
        scalars[at] = value
    numbers = list(map(float, scalars))
    if metrics:
        stats.metrics = dict(zip(metrics, numbers, strict=False))
    if ranks.size == 1:
        stats.learning_rate = max(numbers[len(metrics) :], default=1.0)
    return stats


def _scalar_on(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor if tensor.device == device and not tensor.dim() else tensor.to(device).reshape(())


def _read_together(
    stats: StepStats, vector: Tensor, starts: tuple[int, int, int], local_stats: LocalStats, ranks: Ranks
) -> list[float]:
    """Fill in what the ranks share, through one collective. Return `vector`, with the norms of whole gradients."""
    first_peak, at_loss, first_scalar = starts
    device = vector.device
    summed = vector[first_peak:at_loss], vector[at_loss], vector[at_loss + 1 : first_scalar]
    own = [
        torch.linalg.vector_norm(vector[:first_peak]),
        *(part.sum(dtype=torch.float64) for part in summed),
        torch.stack([_as_tensor(rate, device) for rate in _largest_rates(local_stats.learning_rates)]).max(),
        _as_tensor(local_stats.nonstationary, device),
        _as_tensor(local_stats.samples, device),
        *(_as_tensor(each, device) for each in local_stats.input_extent),
    ]
    values: list[float]
    if stats.shards.size > 1:
        whole_norms, everyone = _with_whole_norms(vector[:first_peak], torch.stack(own[1:]), ranks, stats.shards)
        values = torch.cat([whole_norms, vector[first_peak:], everyone]).tolist()
    else:
        values = torch.cat([vector, ranks.gather_on_device(torch.stack(own))]).tolist()
    shared = (values[len(vector) + at :: len(own)] for at in range(len(own)))
    totals, peak_sums, losses, flags, highest_rates, nonstationary, samples, *extents = shared
    _require_same_gradients(totals)
    stats.loss = sum(losses) / ranks.size
    stats.rank_losses = losses
    stats.grad_norm = (totals[0] if math.isfinite(sum(totals)) else sum(totals)) / stats.scale
    stats.buffers_finite = math.isfinite(sum(peak_sums))
    stats.state_suspect = any(flags)
    stats.learning_rate = max(highest_rates)
    stats.nonstationary = any(nonstationary)
    stats.samples = int(min(samples))
    stats.input_extent = max(extents[0]) if extents else None
    return values


def _with_whole_norms(norms: Tensor, own: Tensor, ranks: Ranks, shards: Ranks) -> tuple[Tensor, Tensor]:
    """The norms of the whole gradients, and a row for each rank: their total, then its `own`. One sum gives both."""
    rows = own.new_zeros(ranks.size, len(own))
    rows[ranks.rank] = own
    # Not a maximum, in which gloo loses a NaN.
    sums = ranks.sum_on_device_(torch.cat([norms.double().square(), rows.flatten()]))
    whole = (sums[: len(norms)] / (ranks.size // shards.size)).sqrt()
    total = torch.linalg.vector_norm(whole).expand(ranks.size, 1)
    return whole, torch.cat([total, sums[len(norms) :].view_as(rows)], 1).flatten()


def _largest_rates(rates: Sequence[Tensor | float]) -> list[Tensor | float]:
    """The rates on a device, and the largest of the others."""
    on_host = [float(rate) for rate in rates if not isinstance(rate, Tensor) or rate.is_cpu]
    on_device = [rate for rate in rates if isinstance(rate, Tensor) and not rate.is_cpu]
    return [max(on_host, default=0.0 if rates else 1.0), *on_device]


def _as_tensor(value: Tensor | float, device: torch.device) -> Tensor:
    # A number is filled in by a kernel, since an upload would wait for the device.
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64).reshape(())
    return torch.full((), value, dtype=torch.float64, device=device)


def combined(own: StepStats, ranks: Ranks) -> StepStats:
    """The joint stats of ranks that each kept their own gradients."""
    if ranks.size == 1:
        return own
    all_stats = ranks.gather((own.loss, own.grad_norm, own.buffers_finite, own.raised, own.norms(), own.healthy))
    losses, grad_norms, buffers_finite, raised, layers, healthy = zip(*all_stats, strict=True)
    measured = sorted({at for norms in layers for at in norms})
    return StepStats(
        scale=own.scale,
        loss=sum(losses) / ranks.size,
        grad_norm=sum(grad_norms) / ranks.size,
        buffers_finite=all(buffers_finite),
        measured=measured,
        scaled_norms=[own.scale * sum(norms.get(at, 0.0) for norms in layers) / ranks.size for at in measured],
        raised=any(raised),
        healthy_ranks=[rank for rank, is_healthy in enumerate(healthy) if is_healthy],
        error=own.error,
    )


def _values(gradient: Tensor) -> Tensor:
    return torch_private.sparse_values(gradient.coalesce() if gradient.is_sparse else gradient)


def _require_same_gradients(norms: list[float]) -> None:
    if math.isfinite(sum(norms)) and not math.isclose(min(norms), max(norms), rel_tol=_SAME_NORM):
        raise ConfigurationError(
            f"The ranks' gradients differ (norms {min(norms):.6g} and {max(norms):.6g}), so DDP did not average them "
            "all, and their weights would drift apart. Call the wrapped model in the loss function, keep every "
            "optimized parameter inside it, and pass find_unused_parameters=True if some get no gradient."
        )
