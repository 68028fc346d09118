"""A stand-in for cuDNN's RNNs, after torch's native/cudnn/RNN.cpp and cudnn/AutocastRNN.cpp.

Like the real ones, they are one opaque op, run in fp16 under any autocast, and keep dropout state of their own.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from . import kernels
from .machine import simulator

_KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # In the order of cuDNN's modes.
_LSTM = _KINDS.index("lstm")


def install():
    """Send torch's RNN ops to `_cudnn_rnn`, for the life of the process."""
    for mode, kind in enumerate(_KINDS):
        for key in ("AutogradCUDA", "CUDA"):
            kernels.register(f"aten::{kind}.input", functools.partial(_padded, mode), key)
            kernels.register(f"aten::{kind}.data", functools.partial(_packed, mode), key)
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # The stand-in needs no flat weights.
    kernels.register("aten::_cudnn_rnn", _always_in_fp16, "AutocastCUDA")
    kernels.register_stand_in(torch.ops.aten._cudnn_rnn.default, _forward)
    kernels.register_stand_in(torch.ops.aten._cudnn_rnn_backward.default, _backward)


def _padded(mode, x, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    return _call(mode, x, [], hidden, weights, layers, dropout, train, bidirectional, batch_first)


def _packed(mode, x, batch_sizes, hidden, weights, has_biases, layers, dropout, train, bidirectional):
    return _call(mode, x, batch_sizes.tolist(), hidden, weights, layers, dropout, train, bidirectional, False)


def _call(mode, x, batch_sizes, hidden, weights, layers, dropout, train, bidirectional, batch_first):
    hx, cx = hidden if mode == _LSTM else (hidden, None)
    index, size = x.get_device(), (hx if cx is None else cx).shape[-1]
    if train and dropout and index not in simulator.rnn_dropout:
        seed = torch.empty((), dtype=torch.long, device=x.device).random_().item()
        simulator.rnn_dropout[index] = torch.Generator().manual_seed(seed)
    state = simulator.rnn_dropout[index].get_state().to(x.device, non_blocking=True) if train and dropout else None
    per_layer, projection = len(weights) // layers // (1 + bidirectional), hx.shape[-1] % size
    settings = mode, size, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes
    output, hy, cy, _, _ = torch._cudnn_rnn(x, weights, per_layer, None, hx, cx, *settings, state)
    if state is not None:
        torch.rand((), generator=simulator.rnn_dropout[index], device="cpu")
    return (output, hy, cy) if mode == _LSTM else (output, hy)


def _always_in_fp16(x, weights, per_layer, flat, hx, cx, *rest):
    x, hx, cx, *weights = (t if t is None or t.dtype == torch.float64 else t.half() for t in (x, hx, cx, *weights))
    with torch.autocast("cuda", enabled=False):
        return torch._cudnn_rnn(x, weights, per_layer, flat, hx, cx, *rest)


def _forward(x, weights, per_layer, flat, hx, cx, *rest):
    operands = [x, hx, *([] if cx is None else [cx]), *weights]
    if len({tensor.dtype for tensor in operands}) > 1:
        raise RuntimeError("Input, hidden and parameter tensors are not the same dtype")
    results = [tensor.to(x.dtype) for tensor in _in_a_new_thread(_recurrence, _widened(operands), per_layer, *rest)]
    reserve, flat = torch.empty(8, dtype=torch.uint8), torch.cat([weight.flatten() for weight in weights])
    return *results, *([] if cx is not None else [x.new_empty(0)]), reserve, flat


def _backward(x, weights, per_layer, flat, hx, cx, output, grad_output, grad_hy, grad_cy, *rest):
    *settings, _reserve, _wanted = rest

    def gradients():
        operands = [tensor.requires_grad_() for tensor in _widened([x, hx, *([] if cx is None else [cx]), *weights])]
        results = zip(_recurrence(operands, per_layer, *settings), (grad_output, grad_hy, grad_cy), strict=False)
        total = sum((result * gradient.detach()).sum() for result, gradient in results if gradient is not None)
        return [gradient.to(x.dtype) for gradient in torch.autograd.grad(total, operands, materialize_grads=True)]

    grad_x, grad_hx, *others = _in_a_new_thread(gradients)
    return grad_x, grad_hx, None if cx is None else others[0], others[-len(weights) :]


def _widened(tensors):
    return [tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True) for tensor in tensors]


def _recurrence(
    operands, per_layer, mode, size, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes, state
):
    x, hidden, weights = operands[0], operands[1], operands[2:]
    if mode == _LSTM:
        hidden, weights = operands[1:3], operands[3:]
    kernel, shared = getattr(torch, _KINDS[mode]), (weights, per_layer >= 4, layers, dropout, train, bidirectional)
    with torch.random.fork_rng(devices=[]):
        if state is not None:
            torch.set_rng_state(state)
        if batch_sizes:
            return kernel(x, torch.tensor(batch_sizes), hidden, *shared)
        return kernel(x, hidden, *shared, batch_first)


def _in_a_new_thread(function, *args):
    """Inside a kernel autograd is switched off, for this thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()
