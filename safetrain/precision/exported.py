"""Half precision without a Guard: for any code, or for an exported model with the layers that its run promoted."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from ..errors import CheckpointError, ConfigurationError
from ..state.files import write_atomically
from ..state.modules import module_paths
from .autocasting import DTYPES, casting, default_device, kernels, resolve_precision
from .exchanges import Exchange, from_stored, stored, with_exchanges
from .promotion import LOSS_FUNCTION, PrecisionPlan, Promotion

FORMAT = 1
FILE = "promotions.json"
# What peft adds to a module's path: its wrapper in front, and the parts of an adapted layer behind.
_ADDED_BY_PEFT = re.compile(r"\bbase_model\.model(\.|$)|\.(base_layer|lora_\w+|modules_to_save|original_module)\b.*")


def write_promotions(
    folder: Path,
    precision: str,
    promotions: Sequence[Promotion],
    exchanges: frozenset[Exchange],
    model_names: Sequence[str],
) -> None:
    """With `model_names`, each module path starts with one of them."""
    parts = [{"path": promotion.path, "spared": list(promotion.spared)} for promotion in promotions]
    record = {"format": FORMAT, "precision": precision, "models": list(model_names), "promotions": parts}
    if exchanges:
        record["kernel_exchanges"] = stored(exchanges)
    write_atomically(folder / FILE, json.dumps(record, indent=2) + "\n")


@contextlib.contextmanager
def autocast(
    precision: str = "auto",
    device: torch.device | str | None = None,
    *,
    model: nn.Module | Mapping[str, nn.Module] | None = None,
    promotions: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Like `torch.autocast`, but ops get the same dtypes on a CPU as on a GPU, and run fast on any CPU.

    With `model` and `promotions`, a run's folder or its promotions.json, the layers that the run moved to fp32 stay
    there, and the kernels that it found faulty stay off. The precision is then the run's by default, and the device the
    model's. If the run had several models, pass those that you need as a dict by name. For a model that a Guard is
    training use `guard.autocast()`.

    >>> with autocast("fp16", "cpu"):
    ...     product = torch.ones(2, 2) @ torch.ones(2, 2)
    ...     product.dtype, product.exp().dtype
    (torch.float16, torch.float32)
    """
    if model is not None and promotions is not None:
        precision_plan = _precision_plan_of_run(Path(promotions).expanduser(), model, precision, device)
        with precision_plan.installed(), precision_plan.forward():
            yield
        return
    if model is not None or promotions is not None:
        raise ConfigurationError("model= and promotions= go together. Pass the model, and the folder of its run.")
    device = default_device() if device is None else torch.device(device)
    dtype = DTYPES[resolve_precision(precision, device)]
    with kernels(device, half=dtype != torch.float32), casting(dtype, device):
        yield


def _precision_plan_of_run(
    path: Path, model: nn.Module | Mapping[str, nn.Module], precision: str, device: torch.device | str | None
) -> PrecisionPlan:
    run_precision, model_names, promotions, exchanges = _read(path / FILE if path.is_dir() else path)
    whole = nn.ModuleDict(model) if isinstance(model, Mapping) else model
    paths = module_paths([whole])
    if model_names and not any(name in paths for name in model_names):
        raise CheckpointError(f"The run had the models {', '.join(model_names)}. Pass model= as a dict by name.")
    absent = {name for name in model_names if name not in paths}

    def present(*module_paths: str) -> tuple[str, ...]:
        return tuple(each for each in module_paths if each.partition(".")[0] not in absent)

    promotions = [Promotion(each.path, present(*each.spared)) for each in promotions if present(each.path)]
    promotions = [each if {each.path, *each.spared} <= paths.keys() else _after_merging(each) for each in promotions]
    exchanges = frozenset(
        each if each.part in paths else Exchange(each.kernel, _ADDED_BY_PEFT.sub("", each.part))
        for each in exchanges
        if present(each.part)
    )
    promoted = [name for each in promotions for name in (each.path, *each.spared)]
    for name in (*promoted, *(each.part for each in exchanges)):
        if name not in paths and name != LOSS_FUNCTION:
            done = "promoted" if name in promoted else "exchanged a kernel of"
            raise CheckpointError(
                f"The run {done} the module {name!r}, which this model lacks. Build the model as it was trained, in "
                "the same wrapper."
            )
    device = torch.device(device or next((weight.device for weight in whole.parameters()), default_device()))
    precision = resolve_precision(run_precision if precision == "auto" else precision, device)
    return with_exchanges(PrecisionPlan(DTYPES[precision], device, paths, promotions), exchanges)


def _after_merging(promotion: Promotion) -> Promotion:
    """The same layers in a model whose adapters were merged. A layer of which any part was in fp32 is so whole."""
    path, *spared = (_ADDED_BY_PEFT.sub("", each) for each in (promotion.path, *promotion.spared))
    return Promotion(path, tuple(each for each in spared if each != path))


def _read(path: Path) -> tuple[str, list[str], list[Promotion], frozenset[Exchange]]:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] <= FORMAT:
            promotions = [Promotion(str(each["path"]), tuple(each["spared"])) for each in record["promotions"]]
            exchanges = from_stored(record.get("kernel_exchanges", ()))
            return str(record["precision"]), list(map(str, record["models"])), promotions, exchanges
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({type(error).__name__}: {error}). Pass the promotions.json that a run writes "
            "beside its saved model, or the folder that holds it."
        ) from error
    raise CheckpointError(f"{path} has format {record['format']}. Upgrade safetrain to read it.")
