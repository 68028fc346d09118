"""Functions, layers and losses that stay finite where their torch twins do not.

Away from its edge each op agrees with torch. At a singular point it follows a documented finite convention.
A NaN that comes in goes out, and no op reads from the device. This package needs only torch.
"""

from .boxes import box_iou, complete_box_iou_loss, generalized_box_iou_loss
from .edges import acos, divide, log, signed_sqrt, sqrt
from .layers import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    dice_loss,
    focal_loss,
    mse_loss,
)
from .masked import masked_mean, masked_softmax
from .normalization import adaptive_instance_norm, instance_norm, rms_norm
from .penalty import gradient_penalty
from .statistics import mean_std, std, var
from .vectors import cosine_similarity, norm, normalize, pairwise_distance

__all__ = [
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "acos",
    "adaptive_instance_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "box_iou",
    "complete_box_iou_loss",
    "cosine_similarity",
    "cross_entropy",
    "dice_loss",
    "divide",
    "focal_loss",
    "generalized_box_iou_loss",
    "gradient_penalty",
    "instance_norm",
    "log",
    "masked_mean",
    "masked_softmax",
    "mean_std",
    "mse_loss",
    "norm",
    "normalize",
    "pairwise_distance",
    "rms_norm",
    "signed_sqrt",
    "sqrt",
    "std",
    "var",
]
