"""torch's instance norm layers, computed by `instance_norm`."""

from __future__ import annotations

from torch import Tensor, nn

from .normalization import instance_norm


class InstanceNorm1d(nn.InstanceNorm1d):
    """`nn.InstanceNorm1d`, with its arguments and state dict, computed by `instance_norm`.

    >>> InstanceNorm1d(2, affine=True).load_state_dict(nn.InstanceNorm1d(2, affine=True).state_dict())
    <All keys matched successfully>
    """

    def forward(self, input: Tensor) -> Tensor:
        """Normalise a map of shape (N, C, L) or (C, L)."""
        return _forward(self, input, batched_ndim=3)


class InstanceNorm2d(nn.InstanceNorm2d):
    """`nn.InstanceNorm2d`, with its arguments and state dict, computed by `instance_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise a map of shape (N, C, H, W) or (C, H, W)."""
        return _forward(self, input, batched_ndim=4)


class InstanceNorm3d(nn.InstanceNorm3d):
    """`nn.InstanceNorm3d`, with its arguments and state dict, computed by `instance_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise a map of shape (N, C, D, H, W) or (C, D, H, W)."""
        return _forward(self, input, batched_ndim=5)


def _forward(layer: InstanceNorm1d | InstanceNorm2d | InstanceNorm3d, x: Tensor, batched_ndim: int) -> Tensor:
    if x.ndim == batched_ndim - 1:
        return _forward(layer, x.unsqueeze(0), batched_ndim).squeeze(0)
    if x.ndim != batched_ndim:
        raise ValueError(f"expected {batched_ndim - 1}D or {batched_ndim}D input (got {x.ndim}D input)")
    use_input_stats = layer.training or not layer.track_running_stats
    momentum = 0.0 if layer.momentum is None else layer.momentum
    return instance_norm(
        x, layer.running_mean, layer.running_var, layer.weight, layer.bias, use_input_stats, momentum, layer.eps
    )
