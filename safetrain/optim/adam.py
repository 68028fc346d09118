"""Adam and AdamW that check their gradients and moments before each update."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._shards import on_any_rank
from ._slab import HALF, Slab, check_state, follow, pack
from ._update import AdamUpdate
from .moments import Repair, repair_moments

_log = logging.getLogger(__name__)
_Betas = tuple[float | Tensor, float | Tensor]


class GuardedAdam(torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments and state dict, that survives bad gradients and bad state.

    A non-finite gradient skips the step, one too large to square is clipped, and damaged moments are repaired.
    fp16 and bf16 weights get fp32 moments and master weights. The update is always torch's fused kernel,
    whatever `foreach` and `fused` say. A healthy step reads from the device once, so `capturable` and
    `differentiable` are refused. Of sharded parameters each process looks after its own part, and all skip together.

    Pass `model.named_parameters()` to have the counters and log messages use those names.

    Attributes:
        repairs: For each parameter's name, how many elements of its moments were repaired.
        clipped: For each parameter's name, how many elements of its gradients were clipped.
        skipped_steps: How many steps a non-finite gradient has skipped.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = GuardedAdam([("weight", weight)], lr=0.1)
    >>> weight.grad = torch.ones(2)
    >>> optimizer.step()
    >>> optimizer.state[weight]["exp_avg_sq"][0] = -1.0
    >>> optimizer.step()
    >>> weight.detach(), optimizer.repairs
    (tensor([0.8000, 0.8000]), Counter({'weight': 1}))
    """

    # A GradScaler then hands over its scale, and accepts fp16 gradients.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), got {betas}.")
        beta1, beta2 = (beta if isinstance(beta, Tensor) else float(beta) for beta in betas)
        # Not super(): for GuardedAdamW that is AdamW, which lacks the last argument.
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            (beta1, beta2),
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self.repairs: Counter[str] = Counter()
        self.clipped: Counter[str] = Counter()
        self.skipped_steps = 0
        self._slabs: dict[int, list[Slab]] = {}
        self._logged: set[str] = set()
        self._checked = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as in torch."""
        super().add_param_group(param_group)
        name = type(self).__name__
        for option in ("capturable", "differentiable"):
            if self.param_groups[-1][option]:
                self.param_groups.pop()
                raise ValueError(f"{name} decides on the host, so it cannot be {option}. Use torch's Adam for that.")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Check the gradients and moments, then update. Returns what `closure` returns, if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # The update is one fused kernel already, and the checks branch on the host.
        (torch.compiler.disable(self._step) if torch.compiler.is_compiling() else self._step)()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        self._follow_state()
        started = self._start_new_parameters()
        updates = [AdamUpdate(slab, self.param_groups[i]) for i, slabs in self._slabs.items() for slab in slabs]
        updates = [update for update in updates if update.params]
        scale = getattr(self, "grad_scale", None)
        if scale is not None:
            for update in updates:
                update.unscale(scale)
        if self._checked or not updates or self._check(updates):
            for update in updates:
                update.apply()
        else:
            self.skipped_steps += 1
            for p in started:
                del self.state[p]

    def _follow_state(self) -> None:
        groups = enumerate(self.param_groups)
        self._slabs = {i: follow(self._slabs.get(i, []), group, self.state) for i, group in groups}

    def _start_new_parameters(self) -> list[Tensor]:
        started = []
        for i, group in enumerate(self.param_groups):
            active = [p for p in group["params"] if p.grad is not None]
            if any(p.grad.is_sparse for p in active):
                raise RuntimeError("Adam does not support sparse gradients, please consider SparseAdam instead")
            new = [p for p in dict.fromkeys(active) if not self.state.get(p)]
            moved = [slab for slab in self._slabs[i] if not slab.fits()]
            packed = pack(new + [p for slab in moved for p in slab.params], self.state, group["amsgrad"])
            self._slabs[i] = [slab for slab in self._slabs[i] if slab not in moved] + packed
            started += new
        return started

    def _state_flags(self) -> list[Tensor]:
        return [slab.probe(self.param_groups[i], self.defaults) for i, slabs in self._slabs.items() for slab in slabs]

    def _check(self, updates: list[AdamUpdate]) -> bool:
        """Whether to go ahead, after mending what can be mended. One read from the device if all is well."""
        found_inf = getattr(self, "found_inf", None)
        overflow = [found_inf.any()] if isinstance(found_inf, Tensor) else []
        own = _stack([*overflow, *(update.probe() for update in updates), *self._state_flags()])
        flags = on_any_rank(own, [p for update in updates for p in update.params]).tolist()
        if overflow and flags.pop(0):
            return False  # Routine for a GradScaler, so not worth a warning.
        suspects = [update for update, flag in zip(updates, flags, strict=False) if flag]
        culprits = [p for update in suspects for p in update.non_finite()]
        if culprits:
            self._log_once("Skipped a step: the gradient of {} is not finite. See skipped_steps.", culprits[0])
            return False
        if any(flags[len(updates) :]):
            self._repair()
        for p, count in (clipped for update in suspects for clipped in update.clip()):
            self.clipped[self._name(p)] += count
            self._log_once("Clipped a gradient of {} that was too large to square. See clipped.", p)
        return True

    def _repair(self) -> None:
        for repair in repair_moments(self):
            self._log_once(f"Repaired {repair.problem} of {{}}. See repairs.", repair.parameter)

    def _count_repairs(self, repairs: Iterable[Repair]) -> None:
        for repair in repairs:
            self.repairs[self._name(repair.parameter)] += repair.count

    def _name(self, parameter: Tensor) -> str:
        return next(
            group["param_names"][j] if "param_names" in group else f"param_groups[{i}]['params'][{j}]"
            for i, group in enumerate(self.param_groups)
            for j, p in enumerate(group["params"])
            if p is parameter
        )

    def _log_once(self, template: str, parameter: Tensor) -> None:
        message = template.format(self._name(parameter))
        if message not in self._logged:
            self._logged.add(message)
            _log.warning("%s: %s", type(self).__name__, message)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of this class's state dict or torch's, keep it in fp32 or wider, and repair it."""
        uncast: dict[Tensor, dict[str, Any]] = {}
        # As hooks, so that they see what the user's own pre-hooks made and run before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: uncast.update(self._saved_states(final))),
            self.register_load_state_dict_post_hook(lambda _: self._finish_loading(uncast), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _saved_states(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        saved = [group["params"] for group in state_dict["param_groups"]]
        params = [group["params"] for group in self.param_groups]
        if list(map(len, saved)) != list(map(len, params)):
            return {}  # torch raises its own error next.
        pairs = (pair for lists in zip(params, saved, strict=True) for pair in zip(*lists, strict=True))
        states = {p: state_dict["state"][key] for p, key in pairs if key in state_dict["state"]}
        for p, state in states.items():
            check_state(p, state)
        return states

    @torch.no_grad()
    def _finish_loading(self, uncast: dict[Tensor, dict[str, Any]]) -> None:
        for p, saved in uncast.items():
            if p.dtype in HALF:  # torch has just rounded this state to the weight's dtype.
                tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
                self.state[p].update({key: x.to(p.device, torch.float32, copy=True) for key, x in tensors.items()})
        self._follow_state()
        self._repair()

    def __getstate__(self) -> dict[str, Any]:
        counters = {"repairs": self.repairs, "clipped": self.clipped, "skipped_steps": self.skipped_steps}
        return {**super().__getstate__(), **counters, "_logged": self._logged, "_slabs": {}, "_checked": False}


class GuardedAdamW(GuardedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and state dict, guarded as `GuardedAdam` is.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = GuardedAdamW([weight])
    >>> weight.grad = torch.tensor([1.0, float("nan")])
    >>> optimizer.step()
    >>> weight.detach(), optimizer.skipped_steps
    (tensor([1., 1.]), 1)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )


def _stack(flags: list[Tensor]) -> Tensor:
    return torch.stack([flag.to(flags[0].device) for flag in flags])


@torch.no_grad()
def probe_state(optimizer: GuardedAdam) -> Tensor | None:
    """A 0-dim float on the device, nonzero if `repair_moments` is due. None while there is no state.

    A Guard reads it together with the gradients' norms.
    """
    optimizer._follow_state()
    flags = optimizer._state_flags()
    return _stack(flags).any().float() if flags else None


def step_checked(optimizer: GuardedAdam) -> None:
    """`step()` with no checks and no read from the device, for a Guard, which has made the checks itself.

    The gradients and the sum of their squares must be finite, and `probe_state` must have been acted on.
    """
    optimizer._checked = True
    try:
        optimizer.step()
    finally:
        optimizer._checked = False
