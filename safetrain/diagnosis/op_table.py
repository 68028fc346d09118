"""What the diagnosis and the audits know of each of torch's ops.

Every table here uses the spelling of `name_of`, which is also that of an incident's `op`.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from .. import torch_private

_FAMILIAR_NAMES = {
    "to_copy": "cast",
    "addmm": "linear",
    "mm": "matmul",
    "bmm": "matmul",
    "safe_softmax": "softmax",
    "special_xlog1py": "xlog1py",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
}


@functools.cache
def name_of(op: Any) -> str:
    """The name by which users know an op. It is the same for its in-place form, and for each library's kernel."""
    name = torch_private.op_name(op).strip("_").removesuffix("_forward")
    name = re.sub("^(native|cudnn|miopen)_", "", name)
    return _FAMILIAR_NAMES.get(name, name)


# Ops that make a tensor, or write over one.

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
UNINITIALISED = ALLOCATIONS | {"resize", "resize_as", "set"}
FILLS = {"masked_fill", "index_fill", "fill", "full", "full_like", "scalar_tensor"}
OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "bernoulli"}
"""They ignore the values of their first argument."""
ACCUMULATES = {"add", "sub", "mul", "index_add", "scatter_add"}
"""In place, they read what they write to."""


@functools.cache
def ignores_values(name: str) -> bool:
    """Whether it uses only its input's shape, dtype and device."""
    return name.endswith("_like") or name.startswith("new_")


# Ops that only move, choose or test values.

CASTS = {"cast": 0, "copy": 1}
"""They can change a dtype. The position is that of the tensor that they copy."""
REARRANGEMENTS = {"index", "index_select", "gather", "masked_select", "cat", "stack", "flip", "roll", "repeat"}
COPIES = REARRANGEMENTS | {"cast", "clone", "unsafe_view"}
SELECTIONS = {"where", "masked_fill", "tril", "triu", "index", "masked_select"}
"""What a mask is applied with."""
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
BOUNDS = _CLAMPS | {"hardtanh"}
_EXTREMES = {"max", "min", "amax", "amin"}
_OTHER_MOVES = {"copy", "embedding", "where", "masked_fill", "index_put", "constant_pad_nd", "neg"}
EXACT = COPIES | _CLAMPS | _EXTREMES | _OTHER_MOVES
"""They pass elements on, and round nothing unless they change the dtype."""
READS = {"local_scalar_dense", "equal", "allclose"}
"""They give a number to Python."""


@functools.cache
def is_elementwise(op: Any) -> bool:
    """torch's own tag leaves out a few."""
    return torch.Tag.pointwise in op.tags or name_of(op) in (*CASTS, "clone", "where", "masked_fill")


# Arithmetic.

SHIFTS = {"add", "sub", "rsub"}
CANCELLING = SHIFTS | {"linear", "baddbmm", "addcmul"}
"""Two large terms can cancel in them."""
DIVISIONS = {"div", "floor_divide", "addcdiv", "reciprocal"}
KEEPS_ZERO = COPIES | {"sqrt", "mul", "pow", "abs", "neg", "sum", "mean"}
EXPONENTIALS = {"exp", "exp2", "expm1"}

# Poles, and the ends of domains.

_PLAIN_LOGS = {"log", "log2", "log10"}
LOGS = _PLAIN_LOGS | {"log1p", "logit", "xlogy", "xlog1py"}
WITH_POLES = LOGS | {"atanh", "erfinv", "lgamma", "digamma"}
"""An infinity from these is the exact answer at a pole. From most other ops it is a number that did not fit."""
WITH_A_POLE_AT_ZERO = DIVISIONS | {"rsqrt", "pow"}
WITHIN_ONE = {"acos", "asin", "atanh"}
"""Their domain runs from -1 to 1."""
ENDS_AT_ONE = WITHIN_ONE | {"logit", "log1p", "xlog1py"}
CRITICAL_ARGUMENT = dict.fromkeys(LOGS | WITH_A_POLE_AT_ZERO | WITHIN_ONE | {"sqrt"}, 0)
"""The position of the argument that can reach a pole, or the end of the domain."""
CRITICAL_ARGUMENT.update(div=1, floor_divide=1, addcdiv=2, xlogy=1, xlog1py=1)

# Reductions and layers.

AVERAGES = {"sum", "mean", "convolution", "avg_pool2d", "div"}
VARIANCES = {"var", "var_mean"}
SPREADS = VARIANCES | {"std", "std_mean"}
NORM_LAYERS = {"batch_norm", "layer_norm", "group_norm"}
"""Each gives its result, the mean and the inverse deviation."""
SOFTMAXES = {"softmax", "log_softmax"}
PROBABILITIES = {"sigmoid", "softmax"}


def is_a_product(name: str) -> bool:
    """Whether it sums products on the inside."""
    return name in ("linear", "matmul", "convolution", "baddbmm") or "attention" in name


def is_fused_with_dropout(name: str) -> bool:
    """Whether it draws random numbers in the course of other work."""
    return "attention" in name or "rnn" in name


@functools.cache
def is_attention(op: Any) -> bool:
    """Whether a backend of `scaled_dot_product_attention` runs it. The math backend has a softmax of its own."""
    return "attention" in name_of(op) or "safe_softmax" in torch_private.op_name(op)


_SATURATING = _EXTREMES | {"sort", "kthvalue", "tanh", "sigmoid", "erf", "atan", "relu"}
_MASKING = re.compile("softmax|attention|logsumexp|index|topk")


def is_right_on_infinity(name: str) -> bool:
    """Whether it masks an infinity or saturates on it, and so gives what the true value would have given."""
    return name in _SATURATING or name in SELECTIONS or ignores_values(name) or bool(_MASKING.search(name))


# Matrices.

INFINITE_IF_SINGULAR = {"linalg_slogdet", "linalg_inv_ex", "linalg_solve_ex"}
FACTORISATIONS = {"linalg_cholesky_ex", "linalg_inv_ex", "linalg_solve_ex", "linalg_lu_factor_ex"}
"""Their last result flags the matrices that they gave up on."""
SPECTRUM = {"linalg_svd": 1, "linalg_eigh": 0}
"""The position of the singular values or eigenvalues among the results."""

# What becomes of a batch's rows.

MIXED_ARGUMENT = {"matmul": -1, "linear": -1, "embedding": 0, "convolution": 1}
"""The position, among the tensors, of the one whose rows are summed over or looked up."""
_ROW_BY_ROW = re.compile(
    "convolution|batch_norm|layer_norm|group_norm|rms_norm|pool|upsample|pad|dropout|attention|embedding|_loss"
    "|cross_entropy|bmm|hardtanh|hardswish|hardsigmoid|softplus|elu|mish|log_sigmoid"
)


def works_row_by_row(name: str) -> bool:
    """Whether it works on each row of its input, and gives those rows in its first result."""
    return bool(_ROW_BY_ROW.search(name)) and not name.endswith(("backward", "bag", "sequence"))


# Autograd's nodes, which have names of their own.

SELECTING_NODES = re.compile(
    r"Mul|Index|Gather|Scatter|Where|Masked|Topk|Select|Slice|Unbind|Split|Stack|Cat|Embedding|ScaledDot|SafeSoftmax"
)
"""Their derivative is 0 where the data say so: a factor of 0, unselected elements, or attention to a single key."""
SUMMING_NODES = re.compile(
    r"(Add|Sum|Mean|Mul|Div|ToCopy|Stack|Cat|Clone|View|UnsafeView|Squeeze|Unsqueeze|Index|MaskedFill|Where)Backward|_"
)
"""Between a term of the loss and the loss there are only these."""
