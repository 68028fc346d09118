"""Keeps TF32 out of what is meant to run in fp32, and with it the bf16 that oneDNN may use for fp32 on a CPU.

TF32 has no more digits than fp16. torch's switches for it are global, so they are turned off for just as long as a
part's forward runs, or one of its autograd nodes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import torch_private
from ..state import nests

_REDUCED = ("tf32", "bf16")
_FIRST_CAPABILITY_WITH_TF32 = (8, 0)
_MARK = "safetrain.true_fp32"


def _switches() -> list[Any]:
    backends: Any = torch.backends
    on_cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [*on_cuda, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY_WITH_TF32


def how_to_turn_off(device: torch.device) -> str:
    """Sentences for advice that moves code to fp32, if the user's settings would cost it its digits on `device`."""
    backends: Any = torch.backends
    with users_setting():
        if has_tf32(device):
            matmul = backends.cuda.matmul.fp32_precision
            others = {backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision}
        elif device.type == "cpu":
            matmul = backends.mkldnn.matmul.fp32_precision
            others = {backends.mkldnn.conv.fp32_precision, backends.mkldnn.rnn.fp32_precision}
        else:
            return ""
    steps = ["call torch.set_float32_matmul_precision('highest')"] if matmul in _REDUCED else []
    if not others.isdisjoint(_REDUCED):
        library = "cudnn" if device.type == "cuda" else "mkldnn"
        inherited = backends.fp32_precision in _REDUCED or backends.cudnn.fp32_precision in _REDUCED
        new_way = f"set torch.backends.{library}.conv.fp32_precision and .rnn.fp32_precision to 'ieee'"
        steps.append(new_way if inherited or library == "mkldnn" else "set torch.backends.cudnn.allow_tf32 = False")
    if not steps:
        return ""
    return f" torch's settings let fp32 ops round to TF32 or bf16, so also {', and '.join(steps)}."


class _TurnedOff:
    """Turns the switches off, and remembers how they were.

    torch raises when an older flag is read that disagrees with the newer ones, so those that agree are kept agreeing.
    """

    def __init__(self) -> None:
        self._before = [(switch, switch.fp32_precision) for switch in _switches()]
        self._matmul_precision = "highest"
        self._cudnn_allows = False
        with contextlib.suppress(RuntimeError):
            self._matmul_precision = torch.get_float32_matmul_precision()
        with contextlib.suppress(RuntimeError):
            self._cudnn_allows = torch.backends.cudnn.allow_tf32
        if self._matmul_precision != "highest":
            torch.set_float32_matmul_precision("highest")
        if self._cudnn_allows:
            torch.backends.cudnn.allow_tf32 = False
        for switch, _ in self._before:
            if switch.fp32_precision in _REDUCED:
                switch.fp32_precision = "ieee"

    def restore(self) -> None:
        if self._matmul_precision != "highest":
            torch.set_float32_matmul_precision(self._matmul_precision)
        if self._cudnn_allows:
            torch.backends.cudnn.allow_tf32 = True
        for switch, value in self._before:
            if switch.fp32_precision != value:
                switch.fp32_precision = "none"  # It may have followed its backend's switch, and should go on to.
            if switch.fp32_precision != value:
                switch.fp32_precision = value


@dataclass(eq=False)
class _Fp32Request:
    true_fp32: bool
    by_node: bool = False


class _Fp32Requests:
    """The newest request that is open decides. They are not by thread, since the switches are not."""

    def __init__(self) -> None:
        self.open: list[_Fp32Request] = []
        self.passes: list[bool] = []
        """For each pass that is running, whether it is in true fp32 throughout."""
        self._off: _TurnedOff | None = None

    def add(self, request: _Fp32Request) -> None:
        self.open.append(request)
        self._apply()

    def remove(self, *requests: _Fp32Request) -> None:
        self.open = [each for each in self.open if each not in requests]
        self._apply()

    @property
    def want_true_fp32(self) -> bool:
        return bool(self.open) and self.open[-1].true_fp32

    def _apply(self) -> None:
        wanted = self.want_true_fp32
        if wanted and self._off is None:
            self._off = _TurnedOff()
        elif not wanted and self._off is not None:
            self._off.restore()
            self._off = None


_requests = _Fp32Requests()


@contextlib.contextmanager
def _requesting(*, true_fp32: bool) -> Iterator[None]:
    request = _Fp32Request(true_fp32=true_fp32)
    try:
        _requests.add(request)
        yield
    finally:
        _requests.remove(request)


def turned_off() -> contextlib.AbstractContextManager[None]:
    """fp32 ops inside are true fp32."""
    return _requesting(true_fp32=True)


def users_setting() -> contextlib.AbstractContextManager[None]:
    """Undoes `turned_off` for the ops inside."""
    return _requesting(true_fp32=False)


@contextlib.contextmanager
def around_pass(*, off_throughout: bool) -> Iterator[None]:
    """Spans the forward and the backward of parts in fp32. Their nodes touch the switches only inside."""
    earlier = list(_requests.open)
    _requests.passes.append(off_throughout)
    try:
        with turned_off() if off_throughout else contextlib.nullcontext():
            yield
    finally:
        _requests.passes.remove(off_throughout)
        # A node that raised has not run its second hook.
        _requests.remove(*(each for each in _requests.open if each.by_node and each not in earlier))


class NewNodes:
    """The autograd nodes that this thread makes from now on."""

    def __init__(self) -> None:
        self._last_before = torch_private.newest_node_number()

    def follow_forward(self, results: Any) -> None:
        """Those that lead to `results` will run with TF32 off if it is off now. The first call settles a node."""
        if any(_requests.passes):
            return
        for node in self._unmarked(results):
            node.metadata[_MARK] = _requests.want_true_fp32
            if _requests.want_true_fp32:
                hooks = _NodeHooks()
                node.register_prehook(hooks.before)
                node.register_hook(hooks.after)

    def _unmarked(self, results: Any) -> Iterator[Any]:
        newest = torch_private.newest_node_number()
        if newest <= self._last_before:
            return
        pending: list[Any] = [tensor.grad_fn for tensor in nests.tensors_in(results)]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or not self._last_before < torch_private.node_number(node) <= newest:
                continue
            seen.add(node)
            mark = node.metadata.get(_MARK)
            if mark is None:
                yield node
            if not mark:
                pending.extend(earlier for earlier, _ in node.next_functions)


class _NodeHooks:
    def __init__(self) -> None:
        self._running: tuple[_Fp32Request, NewNodes] | None = None

    def before(self, _: Any) -> None:
        if _requests.passes:
            self._running = _Fp32Request(true_fp32=True, by_node=True), NewNodes()
            _requests.add(self._running[0])

    def after(self, gradients: Any, _: Any) -> None:
        if self._running is not None:
            request, new_nodes = self._running
            self._running = None
            new_nodes.follow_forward(gradients)  # There are some if a gradient penalty is being built.
            _requests.remove(request)
