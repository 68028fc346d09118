"""A model that torch's `fully_shard` (FSDP2) has divided among the ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import ConfigurationError
from ..precision.autocasting import NAMES
from ..state import nests
from ..state.model_index import ModelIndex
from ..state.modules import named_state, sharded_units, unwrap
from ..state.observer import Observer
from ..state.shards import local, mesh_of
from ..state.tensors import HALF
from .collective_abort import raising_on_all_ranks
from .own_gradients import GatheredGradients, OwnGradients
from .ranks import ALONE, Ranks, all_ranks, host_ranks
from .strategies import Strategy


class Sharded(Strategy):
    """Each rank holds a part of every weight, gradient and moment. Under HSDP several ranks hold the same part.

    Every micro-batch of every pass reduces its gradients, trials too: a rank has no room for whole ones.
    """

    differentiates_in_part = False
    trials_are_averaged = True
    needs_lockstep = True

    def __init__(self, model: nn.Module, others: Sequence[nn.Module]) -> None:
        super().__init__(model, others)
        self._weightless = contextlib.ExitStack()
        self.refresh()
        casts = [dtype for unit in sharded_units(model) for dtype in torch_private.gathering_casts(unit).values()]
        self.precision = next((NAMES[half] for half in HALF if half in casts), None)
        mesh, placements = _one_mesh(self._own)
        device = local(self._own[0]).device
        groups = {each.is_shard(): Ranks(mesh.get_group(at), device) for at, each in enumerate(placements)}
        self.ranks = all_ranks(device)
        self.shards = groups.get(True, ALONE)
        self.replicas = groups.get(False, ALONE)
        if mesh.size() < self.ranks.size:
            raise ConfigurationError(
                f"The model is sharded over {mesh.size()} of the job's {self.ranks.size} processes, as under pipeline "
                "parallelism, which safetrain does not support. Give fully_shard a mesh of all processes."
            )

    def refresh(self) -> None:
        self._units: list[Any] = list({unit: None for m in (self.model, *self._others) for unit in sharded_units(m)})
        inner = {part for unit in self._units for part in sharded_units(unit)[1:]}
        self._outermost = [unit for unit in self._units if unit not in inner]
        self._all = {shard for unit in self._units for shard in torch_private.sharded_weights(unit)}
        self._own = list({w: None for unit in sharded_units(self.model) for w in torch_private.sharded_weights(unit)})
        self.settle()

    def differentiated(self, weights: list[Tensor]) -> list[Tensor]:
        if strays := [weight for weight in weights if weight not in self._all]:
            names = {weight: name for _, name, weight in named_state(dict(unwrap(self.model).named_modules()))}
            if strays[0] in names:
                raise ConfigurationError(
                    f"{names[strays[0]]!r} is trained but not sharded, so its gradients would not be averaged and the "
                    "ranks would drift apart. Call fully_shard on the whole model last, and ignore no trained weight."
                )
            raise ConfigurationError(
                "The optimizer holds a weight that the sharded model does not. Create the optimizer after "
                "fully_shard, and keep every trained weight inside the model."
            )
        return list(dict.fromkeys([*weights, *(shard for shard in self._own if shard.requires_grad)]))

    def leaves(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        gathered = dict(pair for unit in self._units for pair in torch_private.gathered_weights(unit).items())
        return [gathered.get(weight, weight) for weight in weights]

    def other_weights(self) -> list[Tensor]:
        return [*super().other_weights(), *self._all.difference(self._own)]

    def settle(self) -> None:
        for unit in self._units:
            unit.reshard()

    def discard_pass(self) -> None:
        for unit in self._units:
            torch_private.discard_sharded_pass(unit)

    @contextlib.contextmanager
    def averaging(self, on: bool) -> Iterator[None]:
        for unit in self._units:
            unit.set_requires_gradient_sync(True, recurse=False)
        with super().averaging(on), self._weightless:
            yield

    def regroup(self) -> bool:
        if not super().regroup():
            return False
        # A rank that raised a layer later has begun collectives that the others never will.
        place = list(map(torch_private.place_in_pass, self._units))
        if any(each != place for each in host_ranks().gather(place)):
            return False
        self.discard_pass()
        return True

    def trying(self) -> contextlib.AbstractContextManager[None]:
        return raising_on_all_ranks(self.ranks) if self.ranks.size > 1 else contextlib.nullcontext()

    def own_gradients(self, model_index: ModelIndex, observer: Observer) -> OwnGradients:
        return GatheredGradients(model_index, self._units, observer)

    def loss_of(self, compute: Callable[[nn.Module], Tensor]) -> Tensor:
        with contextlib.ExitStack() as hooks:
            for unit in self._outermost:
                hooks.enter_context(unit.register_forward_hook(_refuse_penalties))
            loss = compute(self.model)
        if not loss.requires_grad and self.ranks.size > 1:
            raise ConfigurationError(
                f"On rank {self.ranks.rank} the loss depends on no weight, and the other ranks of a sharded model "
                "would wait for its backward. Look for detach() or no_grad(). For a batch with nothing to learn, "
                "return 0 * output.sum() and give it the weight 0."
            )
        return loss

    def weightless(self, loss: Tensor) -> Tensor:
        # Backward must run for the sake of its collectives, so its results are replaced where they arrive.
        for whole in self.leaves(self._own):
            if whole.requires_grad:
                self._weightless.enter_context(whole.register_hook(torch.zeros_like))
        return loss

    def whole_state(self, model: nn.Module, *, rank: int) -> dict[str, Any]:
        state = {}
        for name, value in unwrap(model).state_dict().items():
            whole = value.full_tensor() if mesh_of(value) else value
            if self.ranks.rank == rank:
                state[name] = whole.cpu() if isinstance(whole, Tensor) else whole
        return state


def _one_mesh(shards: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The mesh and placements of the weights. Layouts in which their norms would not add up are refused."""
    if not shards:
        raise ConfigurationError("fully_shard was told to ignore every weight. Leave it out, or shard some.")
    mesh = shards[0].device_mesh
    placements = shards[0].placements
    if any(shard.device_mesh != mesh for shard in shards):
        raise ConfigurationError(
            "Parts of the model are sharded over different meshes, as under expert or pipeline parallelism, which "
            "safetrain does not support. Pass the same mesh to every call of fully_shard."
        )
    if elsewhere := {local(shard).device.type for shard in shards} - {mesh.device_type}:
        raise ConfigurationError(
            f"The model computes on {mesh.device_type}, and its shards are on {min(elsewhere)}. CPUOffloadPolicy is "
            "not supported. A model that was built on meta needs to_empty() and its initial weights first."
        )
    return mesh, placements


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_penalties(unit: nn.Module, _: Any, output: Any) -> None:
    name = type(unit).__name__.removeprefix("FSDP")

    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():  # In backward, that means create_graph=True.
            raise ConfigurationError(
                f"The loss has a gradient penalty (create_graph=True) through the sharded model {name}. FSDP frees "
                "the weights that its second backward needs. Use DistributedDataParallel for a model with a penalty."
            )

    for tensor in nests.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(refuse)
