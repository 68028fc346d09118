"""CUDA's autocast policy on a CPU, with matrix products in fp32 where the CPU has no half-precision hardware.

The kernels sit above autograd, where autocast itself does. A product is: round the operands to 16 bits, multiply
in fp32, round the result. Autograd then derives the same recipe for backward and double backward.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..state.functions import is_foreign
from ..state.tensors import HALF, is_dense
from ..state.user_code import is_users_file

# These parse their arguments faster than Tensor.to.
_CONVERT: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float32: Tensor.float,
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
}
_PLAIN = frozenset({int, float, bool, type(None)})

# Even with fp16 hardware, oneDNN may compute their weights' gradients in a plain loop that is far slower than fp32.
CONVOLUTIONS = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv1d.padding conv2d.padding
    conv3d.padding conv_transpose1d conv_transpose2d.input conv_transpose3d.input
"""
LOWER = """
    conv_tbc prelu addmm addmv addr addbmm baddbmm bmm mm mv matmul einsum linear linalg_vecdot chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
# cuDNN runs these in half precision. oneDNN cannot train all of them in it, even with the hardware.
RECURRENT = "lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim cosine_similarity
    dist pdist cdist renorm poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div
    l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits linalg_matrix_sqrth
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
FP32_UNLESS_DTYPE_GIVEN = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
# The CPU's autocast widens these, and CUDA's leaves them in their input's dtype.
KEPT = """
    avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d max_pool3d fractional_max_pool2d fractional_max_pool3d
    max_unpool2d max_unpool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    replication_pad3d trace
"""
# The CPU's autocast widens these too. CUDA's does not, and CUDA's kernels for them want fp32.
WIDENED_ONLY_HERE = """
    fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft
    fft_rfft2 fft_rfftn stft stft.center polar view_as_complex quantile quantile.scalar nanquantile nanquantile.scalar
    ctc_loss.IntList ctc_loss.Tensor _lu_with_info cholesky cholesky_inverse cholesky_solve geqrf inverse lu_solve
    orgqr ormqr pinverse qr svd triangular_solve linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str
    linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex
    linalg_lstsq linalg_matrix_rank linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor
    linalg_matrix_rank.tol_tensor linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve
"""


def enabled() -> contextlib.AbstractContextManager[None]:
    """Switch the kernels on for this thread. They cast only where the CPU's autocast is on."""
    if not torch_private.CPU_AUTOCAST.works:
        return contextlib.nullcontext()
    _register()
    return torch_private.kernels_enabled()


@functools.cache
def _register() -> None:
    policies: list[tuple[str, Callable[..., Any]]] = [
        (LOWER, _lower),
        (CONVOLUTIONS, functools.partial(_lower, always_widened=(torch.float16,))),
        (RECURRENT, functools.partial(_lower, always_widened=HALF)),
        (" ".join(filter(torch_private.has_cuda_autocast_policy, FP32.split())), _fp32),  # It grows with torch.
        (FP32_UNLESS_DTYPE_GIVEN, _fp32_unless_dtype_given),
        (WIDEST, _widest),
        (KEPT, _kept),
        (WIDENED_ONLY_HERE, _fp32_with_a_warning),
        ("cross_entropy_loss", _by_its_parts),
        ("binary_cross_entropy", _refused),
    ]
    torch_private.register_kernels({name: kernel for names, kernel in policies for name in names.split()})


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)([item if type(item) in _PLAIN else _cast(item, dtype) for item in value])
    if isinstance(value, Tensor) and (found := value.dtype) is not dtype and found in _CONVERT and value.is_cpu:
        return _CONVERT[dtype](value)
    return value


def _dtypes(args: Any) -> set[torch.dtype]:
    found = set()
    for value in args:
        if isinstance(value, Tensor):
            if value.is_floating_point() and value.is_cpu:
                found.add(value.dtype)
        elif type(value) in (list, tuple):
            found |= _dtypes(value)
    return found


def _lower(op: Any, *args: Any, always_widened: tuple[torch.dtype, ...] = (), **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu"):
        args = _cast(args, torch.get_autocast_dtype("cpu"))
    elif getattr(args[0], "dtype", None) is torch.float32:  # Every product of backward comes this way.
        return torch_private.call_uncast(op, args, kwargs)
    dtypes = _dtypes(args)
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    is_slow = dtype in always_widened or (dtype in HALF and not torch_private.cpu_has_hardware_for(dtype))
    if is_slow and not any(map(_is_quantised, args)):
        return _cast(torch_private.call_uncast(op, _cast(args, torch.float32), kwargs), dtype)
    return torch_private.call_uncast(op, args, kwargs)


def _is_quantised(value: Any) -> bool:
    """Such a tensor of another library only claims to be in half precision, and brings its own products."""
    return isinstance(value, Tensor) and is_foreign(type(value)) and not is_dense(value)


def _fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu"):
        args = _cast(args, torch.float32)
    return torch_private.call_uncast(op, args, kwargs)


def _fp32_unless_dtype_given(op: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return torch_private.call_uncast(op, args, kwargs)
    return _fp32(op, *args, **kwargs)


def _widest(op: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.float32 in _dtypes(args):
        return _fp32(op, *args, **kwargs)
    return torch_private.call_uncast(op, args, kwargs)


def _kept(op: Any, *args: Any, **kwargs: Any) -> Any:
    # Computed in fp32, since several have no half-precision kernel on a CPU.
    if args[0].dtype not in HALF:
        return torch_private.call_uncast(op, args, kwargs)
    return _cast(torch_private.call_uncast(op, _cast(args, torch.float32), kwargs), args[0].dtype)


def _fp32_with_a_warning(op: Any, *args: Any, **kwargs: Any) -> Any:
    dtypes = _dtypes(args)
    widened_by_its_window = torch_private.op_name(op) == "stft" and torch.float32 in dtypes
    # Not an error, as it would be on a GPU, because programs that only ever run on a CPU are sound.
    if torch.is_autocast_enabled("cpu") and not dtypes.isdisjoint(HALF) and not widened_by_its_window:
        warnings.warn(
            f"{torch_private.op_name(op)} got half-precision input, and runs in fp32 only because this is a CPU. "
            "On a GPU it raises, or at best stays in 16 bits. Call .float() on its input.",
            stacklevel=_depth_of_the_users_frame(),
        )
    return _fp32(op, *args, **kwargs)


def _depth_of_the_users_frame() -> int:
    frame = inspect.currentframe()
    depth = 0
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
        depth += 1
    return depth


def _by_its_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    return torch_private.call_by_its_parts(op, args, kwargs)


def _refused(op: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu"):
        raise RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast, and raise on a GPU too. Use "
            "binary_cross_entropy_with_logits, or safetrain.ops.binary_cross_entropy for probabilities."
        )
    return torch_private.call_uncast(op, args, kwargs)


PRODUCT_CODE = _lower.__code__
"""The code of the stack frame whose `op` is the product being computed, for naming the casts around it."""
