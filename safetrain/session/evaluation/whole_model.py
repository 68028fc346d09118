"""A run's model as evaluation and export see it: whole, with the promotions that any optimizer's steps have needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ...parallel.ranks import Ranks, all_ranks
from ...precision.autocasting import DTYPES, resolve_precision
from ...precision.exchanges import BACKWARD, Exchange, from_stored, runs_float8
from ...precision.promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from ...settings import Settings
from ...state.modules import module_paths, sharded_units, unwrap, wrappers
from ...state.nests import as_list
from ..cures import promotions_in
from ..engine import Engine


class WholeModel:
    """Joins what a session's `engines` know, each of its own part. Before there is one, it goes by `saved` states."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        engines: Mapping[str, Engine],
        saved: Mapping[str, Mapping[str, Any]],
    ) -> None:
        others = [each for each in as_list(settings.also_restore) if isinstance(each, nn.Module)]
        self.models = list(dict.fromkeys(map(unwrap, [model, *others])))
        self._asked = settings.precision or "auto"
        self._engines = engines
        self._saved = saved
        self._plans: dict[bool, PrecisionPlan] = {}
        self._plans_are_for: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        """A host may pickle its Trainer to start other processes, and a plan is of use only in its own."""
        return vars(self) | {"_plans": {}, "_plans_are_for": []}

    @property
    def _first(self) -> Engine | None:
        return next(iter(self._engines.values()), None)

    @property
    def device(self) -> torch.device:
        if self._first is not None:
            return self._first.model_index.device
        return next((weight.device for weight in self.models[0].parameters()), torch.device("cpu"))

    @property
    def ranks(self) -> Ranks:
        return all_ranks(self.device) if self._first is None else self._first.trained.ranks

    @property
    def is_sharded(self) -> bool:
        return any(map(sharded_units, self.models))

    @property
    def precision(self) -> str:
        if self._first is not None:
            return self._first.precision
        saved = [state["precision"] for state in self._saved.values()]
        return resolve_precision(saved[0] if saved and self._asked == "auto" else self._asked, self.device)

    @property
    def precision_in_full(self) -> str:
        """For the user: float8 layers compute in less than the run's precision."""
        return f"{self.precision}+float8" if runs_float8(self.precision_plan(), self.exchanges()) else self.precision

    def exchanges(self, *, in_the_saved_model: bool = False) -> frozenset[Exchange]:
        """The kernels that training does without in forward."""
        made = [(engine.model_index.paths, engine.trained.exchanges.made) for engine in self._engines.values()]
        saved = from_stored(each for state in self._saved.values() for each in state.get("kernel_exchanges", ()))
        if not (saved or any(exchanges for _, exchanges in made)):
            return frozenset()
        paths = self.precision_plan().paths
        wanted = module_paths(self.models[:1]) if in_the_saved_model else paths
        return frozenset().union(*(_moved(each, own, wanted) for own, each in [*made, (paths, saved)]))

    def precision_plan(self, *, with_loss_function: bool = True) -> PrecisionPlan:
        """That of training. It is kept for as long as it holds, or a compiled model would compile anew."""
        plans = [engine.precision_plan for engine in self._engines.values()]
        if with_loss_function and len(plans) == 1 and not self._saved and plans[0].paths[""] is self.models[0]:
            return plans[0]
        sources = [*plans, *self._saved, self.device]
        if sources != self._plans_are_for:
            self._plans = {}
            self._plans_are_for = sources
        if with_loss_function not in self._plans:
            self._plans[with_loss_function] = self._joined(plans, with_loss_function)
        return self._plans[with_loss_function]

    def _joined(self, plans: list[PrecisionPlan], with_loss_function: bool) -> PrecisionPlan:
        paths = module_paths(self.models)
        promotions = [each for state in self._saved.values() for each in self.saved_promotions(state)]
        promotions += [each for plan in plans for each in _renamed(plan, paths)]
        wanted = [each for each in promotions if with_loss_function or each.path != LOSS_FUNCTION]
        dtype = plans[0].dtype if plans else DTYPES[self.precision]
        return PrecisionPlan(dtype, self.device, paths).promoting(*wanted)

    def saved_promotions(self, state: Mapping[str, Any], key: str = "promotions") -> list[Promotion]:
        """Those of a Guard's state dict, unless the run now has another precision."""
        # A sharded model's MixedPrecisionPolicy is a half precision that a host does not know of.
        if state["precision"] != self.precision and not (self.precision == "fp32" and self.is_sharded):
            return []
        return list(promotions_in(state.get(key, ())))

    def in_the_saved_model(self, plan: PrecisionPlan) -> list[Promotion]:
        """The promotions of `plan` without those of a teacher, or of another module that is not saved."""
        return _renamed(plan, module_paths(self.models[:1]))

    def entry_points(self) -> list[nn.Module]:
        """The modules through which a caller may run the models."""
        given = [model for engine in self._engines.values() for model in engine.model_index.models]
        outer = [each for model in (*given, *self.models) for each in wrappers(model)]
        named = [child for each in outer if isinstance(each, nn.ModuleDict) for child in each.children()]
        return list(dict.fromkeys([*outer, *named]))


def _new_names(own: Mapping[str, nn.Module], paths: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each of the `own` paths whose module is among `paths`, its path there."""
    path_of = {module: path for path, module in paths.items()}
    return {path: path_of[module] for path, module in own.items() if module in path_of} | {LOSS_FUNCTION: LOSS_FUNCTION}


def _moved(
    exchanges: Iterable[Exchange], own: Mapping[str, nn.Module], paths: Mapping[str, nn.Module]
) -> set[Exchange]:
    names = _new_names(own, paths)
    return {
        Exchange(each.kernel, names[each.part]) for each in exchanges if each.kernel != BACKWARD and each.part in names
    }


def _renamed(plan: PrecisionPlan, paths: Mapping[str, nn.Module]) -> list[Promotion]:
    """The promotions of `plan` for the modules that are among `paths`, by their paths there."""
    names = _new_names(plan.paths, paths)
    return [
        Promotion(names[each.path], tuple(names[path] for path in each.spared if path in names))
        for each in plan.promotions
        if each.path in names
    ]
