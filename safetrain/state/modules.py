"""Names for the user's modules, without the wrappers that DDP, torch.compile and the Trainer add."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from .tensors import HALF, is_packed


class LossCall(nn.Module):
    """Makes a whole loss function one forward pass, so that DDP can wrap it and the user keeps the plain model."""

    def __init__(self, module: nn.Module, others: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.module = module
        self.others = nn.ParameterList(others)

    def forward(self, compute: Callable[[nn.Module], Any]) -> Any:
        return compute(self.module)


def wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, what it wraps, and so on down to the user's own module."""
    inner: nn.Module | None = module
    while inner is not None:
        yield inner
        is_wrapper = isinstance(inner, (DistributedDataParallel, nn.DataParallel, LossCall))
        inner = inner.get_submodule("module") if is_wrapper else torch_private.compiled_original(inner)


def unwrap(module: nn.Module) -> nn.Module:
    return list(wrappers(module))[-1]


def sharded_units(model: nn.Module) -> list[nn.Module]:
    """The modules on which `fully_shard` was called, outermost first."""
    return [module for module in model.modules() if torch_private.is_sharded_unit(module)]


def weight_dtypes(paths: dict[str, nn.Module]) -> dict[str, set[torch.dtype]]:
    """The dtypes in which each module's forward gets its own weights. Sharding may cast them as it gathers them."""
    units = filter(torch_private.is_sharded_unit, paths.values())
    cast = {weight: dtype for unit in units for weight, dtype in torch_private.gathering_casts(unit).items()}
    return {
        path: {cast.get(w, w.dtype) for w in module.parameters(recurse=False) if not is_packed(w)}
        for path, module in paths.items()
    }


def module_paths(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """Every module by its path. The first model's root is ""; the others' paths start with `<ClassName>`."""
    paths: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for index, model in enumerate(map(unwrap, models)):
        prefix = f"<{type(model).__name__}>" if index else ""
        if index and prefix in paths:
            prefix = f"<{type(model).__name__} {index}>"
        for path, module in model.named_modules(memo=seen, prefix=prefix):
            paths[path.replace("._orig_mod", "")] = module
    return paths


def named_state(paths: dict[str, nn.Module]) -> Iterator[tuple[str, str, Tensor]]:
    """The module path, full name and tensor of every parameter and buffer."""
    for path, module in paths.items():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not nn.parameter.is_lazy(tensor):
                yield path, f"{path}.{name}".lstrip("."), tensor


def half_precision_state(paths: dict[str, nn.Module]) -> list[tuple[str, Tensor]]:
    """The half-precision parameters, buffers and plain attributes of the modules, as they are bound now."""
    state = [(name, tensor) for _, name, tensor in named_state(paths)]
    for path, module in paths.items():
        state += [(f"{path}.{key}".lstrip("."), each) for key, each in vars(module).items() if type(each) is Tensor]
    return [(name, tensor) for name, tensor in state if tensor.dtype in HALF]


def optimized_ids() -> set[int]:
    """The `id` of each weight of any optimizer. One that has not stepped yet leaves no other trace."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}
