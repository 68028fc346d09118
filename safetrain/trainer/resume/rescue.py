"""The checkpoint that a run leaves when an exception or a halt ends it."""

from __future__ import annotations

from ...incidents.incident import Incident
from ...parallel.failure_handshake import FailureHandshake
from ...state.tensors import is_finite_or_masked, values_of
from ..context import RunContext
from ..models import model_state
from .checkpointer import Checkpointer


class Rescue:
    """Saves a run that has failed. The ranks first find out, without a hang, whether all failed at the same step."""

    def __init__(self, context: RunContext, checkpointer: Checkpointer) -> None:
        self._context = context
        self._checkpointer = checkpointer
        self._handshake = None if checkpointer.store is None else FailureHandshake(context.processes.size)

    def save(self, halt: Incident | None) -> str | None:
        """Write a checkpoint if the state is whole and healthy. Return what to tell the user. It never raises."""
        if self._handshake is None:
            return None
        try:
            return self._save(self._handshake, halt)
        except Exception as error:  # It must not hide the error that ended the run.
            return f"The state at step {self._context.unit.step} could not be saved: {error!r}"

    def _save(self, handshake: FailureHandshake, halt: Incident | None) -> str | None:
        unit = self._context.unit
        checkpointer = self._checkpointer
        flaw = self._flaw()
        is_current = checkpointer.is_current()
        together = handshake.are_alike((unit.step, unit.epoch, flaw, is_current))
        if unit.step == 0 or not (together or unit.is_main):
            return None
        guarded = self._context.guarded
        if not together and (guarded.sharded_units or model_state.is_divided(guarded)):
            flaw = flaw or "Other ranks hold parts of the state, and did not answer"
        how_to_go_on = checkpointer.retention.how_to_go_on
        if is_current:
            return how_to_go_on(halt)
        if flaw is not None:
            return f"{flaw}, so step {unit.step} is not saved. {how_to_go_on(halt)}"
        if together:
            checkpointer.save()
            return how_to_go_on(halt)
        with self._context.processes.alone():
            aside = checkpointer.save_alone()
        lacks = "without the other ranks' RNG state"
        if aside is None:
            return f"Rank 0 has saved alone, {lacks}. {how_to_go_on(halt)}"
        if guarded.session.status().diverged_at is not None:
            return how_to_go_on(halt)
        return f"{how_to_go_on(halt)} That is exact. Rank 0 has also saved this step, {lacks}: resume={str(aside)!r}."

    def _flaw(self) -> str | None:
        """Found with no collective, since the model's group may have been left in the middle of one."""
        guarded = self._context.guarded
        if guarded.session.status().is_torn:
            return "The state is torn"
        buffers = guarded.whole.named_buffers()
        statistics = [each for name, each in buffers if name.rpartition(".")[2].startswith("running_")]
        stored = map(values_of, [*guarded.whole.parameters(), *statistics])
        if not all(values is None or is_finite_or_masked(values) for values in stored):
            return "The weights are not finite"
        return None
