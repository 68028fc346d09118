"""What `training_step` notes on the Trainer itself, such as TRL's metrics, token count and position in its buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_DEPTH = 2  # TRL keeps its metrics by mode, then by name.
_FEW_KEYS = 256  # A larger dict is a lookup table, and too dear to copy for every batch.
_ABSENT = object()


class _Mark:
    """The Trainer's attributes, the entries of its dicts and the lengths of its lists, at one moment."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self.lengths: dict[int, tuple[list[Any], int]] = {}
        self._note(attributes, _DEPTH)

    def _note(self, table: dict[Any, Any], depth: int) -> None:
        self.tables[id(table)] = table, dict(table)
        for value in [each for each in table.values() if isinstance(each, (list, dict))]:
            if isinstance(value, list):
                self.lengths[id(value)] = value, len(value)
            elif depth and len(value) <= _FEW_KEYS:
                self._note(value, depth - 1)


class Bookkeeping:
    """Records what each micro-batch of a window changed, so that a replay can take it back.

    Only numbers, tensors and lists are taken back: a flag or an object is set up once, and is no tally. So is only
    what changed between `begin` and `end`, which leaves the notes of generation and of callbacks in place.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._spans: list[list[_Mark]] = []
        self._counts: list[tuple[dict[Any, Any], Any, int]] | None = None

    def open_window(self) -> None:
        self._spans = []
        self._counts = None

    def begin(self) -> None:
        self._spans.append([_Mark(vars(self._trainer))])

    def end(self) -> None:
        self._spans[-1].append(_Mark(vars(self._trainer)))

    def count_the_first_pass(self) -> None:
        """After a skip. The batches were used up and count once, but what was measured on them stays out."""
        for table, key, count in self._counts or ():
            table[key] = count

    def state_dict(self) -> Mapping[str, Any]:
        """The core loads this whenever it rewinds a step."""
        return {}

    def load_state_dict(self, _: Any, /) -> None:
        counts = []
        for before, after in reversed(self._spans):
            for at in before.lengths.keys() & after.lengths.keys():
                items, length = before.lengths[at]
                del items[length : after.lengths[at][1]]
            for at in before.tables.keys() & after.tables.keys():
                table, old = before.tables[at]
                _, new = after.tables[at]
                for key, value in new.items():
                    if value is not (earlier := old.get(key, _ABSENT)) and (_is_tally(value) or _is_tally(earlier)):
                        counts += [(table, key, value)] if type(value) is int else []
                        if earlier is _ABSENT:
                            table.pop(key, None)
                        else:
                            table[key] = earlier
        self._spans = []
        self._counts = counts[::-1] if self._counts is None else self._counts
        # A trainable weight that the optimizer lacks still counts in the Trainer's clipping.
        self._trainer.model.zero_grad()


def _is_tally(value: Any) -> bool:
    return isinstance(value, (int, float, Tensor, list)) and not isinstance(value, bool)
