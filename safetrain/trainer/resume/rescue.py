"""The checkpoint that a run leaves when an exception or a halt ends it."""

from __future__ import annotations

from torch import nn

from ...checkpoint.checkpoints import Checkpoints
from ...incidents.incident import Incident
from ...parallel.failure_handshake import FailureHandshake
from ...state.tensors import is_finite_or_masked, values_of
from ..models import model_state
from ..run import TrainerRun
from .checkpointer import Checkpointer


class Rescue:
    """Saves a run that has failed. The ranks first find out, without a hang, whether all failed at the same step."""

    def __init__(self, run: TrainerRun, checkpointer: Checkpointer) -> None:
        self._run = run
        self._checkpointer = checkpointer
        self._handshake = FailureHandshake(1 if run.store is None else run.processes.size)

    def save(self, halt: Incident | None) -> None:
        """Write a checkpoint if the state is whole and healthy, and tell the user how to go on."""
        run = self._run
        if run.store is None or (halt is not None and run.retention.make_another_pointless(halt)):
            return
        run.feed.give_back()
        try:
            advice = self._save(run.store, halt)
        except Exception as error:  # It must not hide the error that ended the run.
            advice = f"The state at step {run.unit.step} could not be saved: {error!r}"
        if advice is not None:
            run.processes.warn(f"The run ends after {run.unit.step} steps. {advice}")

    def _save(self, store: Checkpoints, halt: Incident | None) -> str | None:
        run = self._run
        unit = run.unit
        flaw = "The state is torn" if run.status.is_torn else _flaw_in(unit.model)
        is_current = self._checkpointer.is_current()
        together = self._handshake.are_alike((unit.step, unit.epoch, flaw, is_current))
        if unit.step == 0 or not (together or unit.is_main):
            return None
        if not together and (run.guarded.sharded_units or model_state.is_divided(run.guarded)):
            flaw = flaw or "Other ranks hold parts of the state, and did not answer"
        how_to_go_on = run.retention.how_to_go_on
        if is_current:
            return how_to_go_on(halt)
        if flaw is not None:
            return f"{flaw}, so step {unit.step} is not saved. {how_to_go_on(halt)}"
        if together:
            self._checkpointer.save()
            return how_to_go_on(halt)
        with run.processes.alone():
            aside = self._checkpointer.save_alone(store)
        lacks = "without the other ranks' RNG state"
        if aside is None:
            return f"Rank 0 has saved alone, {lacks}. {how_to_go_on(halt)}"
        if run.status.diverged_at is not None:
            return how_to_go_on(halt)
        return f"{how_to_go_on(halt)} That is exact. Rank 0 has also saved this step, {lacks}: resume={str(aside)!r}."


def _flaw_in(model: nn.Module) -> str | None:
    """Found with no collective, since the model's group may have been left in the middle of one."""
    statistics = [each for name, each in model.named_buffers() if name.rpartition(".")[2].startswith("running_")]
    stored = map(values_of, [*model.parameters(), *statistics])
    is_finite = all(values is None or is_finite_or_masked(values) for values in stored)
    return None if is_finite else "The weights are not finite"
