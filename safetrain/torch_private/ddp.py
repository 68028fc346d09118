"""The internals of DistributedDataParallel. A step cannot be replayed without them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .probes import require_attributes

_DDP_ATTRIBUTES = """
    _pre_forward _post_forward _has_rebuilt_buckets _comm_hooks _join_config.enable _active_ddp_module
    reducer._reset_state reducer._rebuild_buckets process_group._get_sequence_number_for_group
    modules_buffers will_sync_module_buffers require_forward_param_sync
"""


def require_ddp(ddp: DistributedDataParallel) -> None:
    """Refuse a DDP whose passes could not be run again."""
    require_attributes("a model in DistributedDataParallel", ddp, _DDP_ATTRIBUTES)


class DdpForward:
    """Counts the collectives on a DDP's process group, from just before one forward pass."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._start = ddp.process_group._get_sequence_number_for_group()
        self._had_rebuilt_buckets = ddp._has_rebuilt_buckets
        buffers = ddp.modules_buffers if ddp.will_sync_module_buffers() else ()
        self._broadcasts = len({buffer.dtype for buffer in buffers})

    def _count(self) -> int:
        return int(self._ddp.process_group._get_sequence_number_for_group() - self._start)

    def finish_with(self, loss: Any) -> None:
        """Make what is still owed of DDP's own collectives, however far forward came, and await `loss`'s backward."""
        if self._broadcasts and not self._count():
            self._ddp._pre_forward(None)
        self._ddp._has_rebuilt_buckets |= self._ddp.reducer._rebuild_buckets()
        self._ddp._post_forward(loss)

    def made_other_collectives(self) -> bool:
        """Whether there were more than DDP's own broadcast of the buffers. False if that cannot be told."""
        return self._count() > self._broadcasts and self._ddp._has_rebuilt_buckets == self._had_rebuilt_buckets


def leave_forward_no_collective(ddp: Any) -> None:
    """Rebuild the buckets now if that is due, and let the next forward leave the buffers as they are."""
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    ddp.require_forward_param_sync = False


def communication_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def expect_backward_from(ddp: Any, loss: Tensor, *, forward_ran: bool) -> None:
    """Make DDP take `loss` for its output, and make the collectives of its forward if that was left out."""
    if not forward_ran:
        ddp._pre_forward(None)
    ddp._post_forward(loss)


def forget_unfinished_pass(ddp: Any) -> None:
    """Stop DDP from awaiting the gradients of a pass that raised. It rebuilds its buckets, so all ranks must."""
    ddp.reducer._reset_state()


def is_joining(ddp: Any) -> bool:
    """Whether DDP runs under `Join`, where a rank that is out of data only mimics DDP's own collectives."""
    require_attributes("a model in DistributedDataParallel", ddp, "_join_config.enable")
    return bool(ddp._join_config.enable)


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)  # If it is gone, `require_ddp` refuses.
