"""Finds the samples behind an incident in the data set. A sample is singled out only where that is certain."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from ...incidents.incident import Incident, SampleRecord
from ...state import nests
from ...state.tensors import values_of
from ..distributed.processes import Processes
from .indices import IndexedBatch, batches_in_use

_TRACED_KINDS = ("bad_input", "forward_overflow", "invalid_operation", "singular_gradient", "gradient_overflow")
_ACTIONS_ON_A_SPIKE = ("capped", "skipped", "dropped")


def samples_of_update(
    micro_batches: Sequence[Any], processes: Processes, incident: Incident, action: str
) -> list[SampleRecord]:
    """The samples behind an incident of an update, from all ranks. Every rank must call it."""
    is_spike = incident.kind == "divergence" and action in _ACTIONS_ON_A_SPIKE
    if not is_spike and incident.kind not in _TRACED_KINDS:
        return []
    own = own_samples(incident, micro_batches, "train_loader", processes)
    records = [record for share in processes.gather(own) for record in share]
    # What fp32 cures is no fault of the data, so a whole batch is not worth listing.
    return [record for record in records if record["exact"] or action != "promoted"]


def own_samples(
    incident: Incident, micro_batches: Sequence[Any], loader_name: str, processes: Processes
) -> list[SampleRecord]:
    """This rank's samples behind an incident that `micro_batches` caused."""
    if incident.kind == "bad_input":
        suspects = list(_with_bad_values(incident, micro_batches))
    else:
        suspects = list(_where_it_was_born(incident, micro_batches, processes.rank))
    rank = processes.rank if processes.size > 1 else None
    return [_record(source, rows, loader_name, rank) for source, rows in suspects if source.indices]


_Suspect = tuple[IndexedBatch, list[int] | None]
"""A batch, and its rows at fault if they are known."""


def _with_bad_values(incident: Incident, micro_batches: Sequence[Any]) -> Iterator[_Suspect]:
    if incident.tensor is None:  # The values came from outside the batch.
        return
    for micro_batch in micro_batches:
        for path, tensor in nests.named_tensors(micro_batch, ""):
            values = values_of(tensor)
            if values is None or not incident.tensor.endswith(path) or bool(values.isfinite().all()):
                continue
            for source in _sources_of([tensor]):
                is_certain = values is tensor and source.has_a_row_for_each_index(tensor)
                yield source, _rows_not_finite(tensor) if is_certain else None


def _rows_not_finite(tensor: Tensor) -> list[int]:
    is_finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
    return [row for row, finite in enumerate(is_finite.tolist()) if not finite]


def _where_it_was_born(incident: Incident, micro_batches: Sequence[Any], rank: int) -> Iterator[_Suspect]:
    if incident.rank not in (None, rank):
        return
    if incident.micro_batch is not None:
        micro_batches = micro_batches[incident.micro_batch : incident.micro_batch + 1]
    tensors = nests.tensors_in(list(micro_batches))
    for source in _sources_of(tensors):
        is_certain = len(micro_batches) == 1 and all(map(source.has_a_row_for_each_index, tensors))
        yield source, incident.rows if tensors and is_certain else None


def _sources_of(tensors: Sequence[Tensor]) -> Sequence[IndexedBatch]:
    """The loader's batches that these tensors come from. One that the user's code made may come from any."""
    in_use = batches_in_use.get()
    if tensors and all(any(source.holds(tensor) for source in in_use) for tensor in tensors):
        return [source for source in in_use if any(map(source.holds, tensors))]
    return in_use


def _record(source: IndexedBatch, rows: list[int] | None, loader_name: str, rank: int | None) -> SampleRecord:
    indices = list(source.indices or ())
    if rows is not None:
        indices = [indices[row] for row in rows]
    keys = [_plain(index) for index in indices]
    dataset = getattr(source.loader, "dataset", None)
    name = f"{loader_name}.dataset"
    # A random split is another one in the next run, so only the index in the whole data set can be found again.
    while _is_plain_subset(dataset) and all(isinstance(key, int) for key in keys):
        keys = [_plain(dataset.indices[key]) for key in keys]  # type: ignore[union-attr]
        dataset = dataset.dataset  # type: ignore[union-attr]
        name += ".dataset"
    keys = list(dict.fromkeys(keys))
    is_exact = rows is not None
    return SampleRecord(step=None, rank=rank, dataset=name, indices=keys, files=_files(dataset, keys), exact=is_exact)


def _is_plain_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__


def _plain(key: Any) -> int | str:
    """A key as JSON and a checkpoint can hold it."""
    try:
        return operator.index(key)
    except TypeError:
        return str(key)


def _files(dataset: Any, keys: list[int | str]) -> list[str] | None:
    try:
        files = [dataset.file_of(key) for key in keys]
    except Exception:  # Most data sets have no such method, and a broken one must not end the run.
        return None
    return None if None in files else [str(file) for file in files]
