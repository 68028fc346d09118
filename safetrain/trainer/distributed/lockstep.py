"""Validation on several ranks when the user's code has collectives in it, and the ranks' batches differ."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...state import nests
from ...state.collectives import LoneCollective, before_collectives
from .placement import to_device
from .processes import Processes

_NEED_EQUAL_SHAPES = ("allgather", "allreduce", "reducescatter")  # As they appear in op names, less the underscores.
_is_kept_in_step = contextvars.ContextVar("is_kept_in_step", default=False)


def collectives_refused() -> contextlib.AbstractContextManager[None]:
    """For work that the other ranks do not share: a collective raises `LoneCollective`, and does not hang."""

    def refuse(op: Any, _: Any) -> None:
        if not _is_kept_in_step.get():
            raise LoneCollective(
                f"evaluate calls {op.name()} for a validation batch that not every rank has, so it would wait for "
                "ever. Override validation_step instead, or make the number of batches a multiple of the number of "
                "ranks."
            )

    return before_collectives(refuse)


def results_in_lockstep(
    step: Callable[[Any], Any], batches: Iterable[Any], processes: Processes
) -> Iterator[tuple[Any, Any]]:
    """Each of this rank's batches with `step(batch)`. Every rank must go through it to the end."""
    if processes.size == 1:
        yield from ((batch, step(batch)) for batch in batches)
        return
    token = _is_kept_in_step.set(True)
    try:
        remaining = iter(batches)
        latest = None
        left_out = 0
        while True:
            batch = next(remaining, None)
            latest = latest if batch is None else batch
            sizes = processes.gather(None if batch is None else nests.sample_count(batch))
            if all(size is None for size in sizes):
                break
            try:
                result = step(batch) if len(set(sizes)) == 1 else _RaggedRound(processes).run(step, batch, latest)
            except LoneCollective:
                left_out += sum(size or 0 for size in sizes)
                continue
            if batch is not None:
                yield batch, result
    finally:
        _is_kept_in_step.reset(token)
    if left_out:
        processes.warn(
            f"Validation left out {left_out} samples: a collective in it needs batches of one size on all ranks, and "
            "theirs differed. Give the validation loader drop_last=True."
        )


class _RaggedRound:
    """One batch a rank, where some rank has none or one of another size. The ranks check on each other.

    A rank with no batch stays idle, unless the others reach a collective. Then it joins them with a spare batch.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._has_asked = False
        self._is_shared = False

    def run(self, step: Callable[[Any], Any], batch: Any, latest: Any) -> Any:
        lends_batch = any(self._processes.gather(latest is None))

        def before(op: Any, args: tuple[Any, ...]) -> None:
            if not self._has_asked:
                self._ask([to_device(latest, torch.device("cpu"))] if lends_batch else [])
            if any(kind in op.name().replace("_", "") for kind in _NEED_EQUAL_SHAPES):
                self._agree((op.name(), [tuple(tensor.shape) for tensor in nests.tensors_in(args[:1])]))

        if batch is None:
            offers = self._ask(None)
            if not offers:
                return None
            latest = to_device(offers[0][0], self._processes.device) if latest is None else latest
        with before_collectives(before):
            result = step(latest)
        if not self._has_asked:
            self._ask(None)
        if self._is_shared:
            self._agree(None)
        return result

    def _ask(self, offer: list[Any] | None) -> list[list[Any]]:
        """The offers of the ranks that have reached a collective."""
        offers = [each for each in self._processes.gather(offer) if each is not None]
        self._has_asked = True
        self._is_shared = bool(offers)
        return offers

    def _agree(self, collective: Any) -> None:
        if any(each != collective for each in self._processes.gather(collective)):
            raise LoneCollective("The ranks' collectives differ.")
