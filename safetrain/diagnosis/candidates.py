"""The parts of a model that are tried in fp32 to cure a fault, smallest first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, Promotion

Candidate = tuple[Promotion, ...]
"""Parts that are tried in fp32 together."""

EARLIER_LAYERS = (1, 2, 4)
"""How many layers before the fault are tried with it. Doubling keeps the trials few."""


def candidates(
    near: Iterable[Iterable[str | None]],
    enclosing: Sequence[str],
    calls: Mapping[str | None, Iterable[str]],
    *,
    beside_enclosing: Iterable[str | None] = (),
) -> list[Candidate]:
    """The own code of each group of modules that is `near` the fault, then each enclosing module, then everything.

    Args:
        near: Ever larger groups of module paths. None stands for the loss function.
        enclosing: The modules around the fault, outermost first.
        calls: The modules that each module calls. They are not its own code.
        beside_enclosing: Modules whose own code is promoted together with each enclosing one.
    """

    def own_code(paths: Iterable[str | None]) -> Candidate:
        return tuple(
            Promotion(LOSS_FUNCTION if path is None else path, tuple(calls.get(path, ())))
            for path in dict.fromkeys(paths)
        )

    beside = own_code(beside_enclosing)
    return [*map(own_code, near), *((*beside, Promotion(path)) for path in reversed(enclosing)), (EVERYTHING,)]
