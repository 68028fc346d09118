"""What becomes of a Trainer that cannot be protected: `protect` raises, and `safetrain.run` lets it train on."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigurationError, TrainingHalted
from ..parallel.ranks import all_ranks

logger = logging.getLogger("safetrain")

Hook = Callable[..., Any]
"""Takes the host's own method, and then that one's arguments."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_IS_OURS = "safetrain_raised_it"
_SECONDS_FOR_ALL_TO_FAIL = 60.0


def why_unprotected(error: Exception) -> str:
    if isinstance(error, ConfigurationError):
        return str(error)
    return f"safetrain itself failed with {error!r}. Please report that."


@dataclass
class Fallback:
    """Stands between a host's hooks and the script. Unless it `raises`, no error of ours gets through."""

    raises: bool = True
    message: str | None = None
    """What the user was told, once the Trainer runs unprotected."""
    unhook: Callable[[], None] | None = None
    """Set by the host: leaves the Trainer as it would be without us."""

    @contextlib.contextmanager
    def checks(self) -> Iterator[None]:
        """Spans our own code. If `message` is set after it, the host must leave the training alone."""
        try:
            yield
        except Exception as error:
            if self.raises or isinstance(error, TrainingHalted):
                raise
            self._give_up(f"safetrain: this training is NOT protected. {why_unprotected(error)}")
            self._tell(error)

    def outer(self, hook: Hook) -> Hook:
        """If this hook fails, or an `inner` one, the host's own method does its work."""
        return hook if self.raises else functools.partial(self._run_outer, hook)

    def inner(self, hook: Hook) -> Hook:
        """For a hook that runs in the middle of an `outer` one's work, where the host cannot take over."""
        return hook if self.raises else functools.partial(_noting_whose_error, hook)

    def _run_outer(self, hook: Hook, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.message is not None:
            return stock(*args, **kwargs)
        results = []

        def kept(*args: Any, **kwargs: Any) -> Any:
            results.append(stock(*args, **kwargs))
            return results[-1]

        try:
            return _noting_whose_error(hook, kept, *args, **kwargs)
        except Exception as error:
            ranks = all_ranks(torch.device("cpu"))
            # One rank cannot go on alone: the others would wait for it in our collectives.
            if not (_is_ours(error) and ranks.all_arrive_within(_SECONDS_FOR_ALL_TO_FAIL, "safetrain failed")):
                raise
            failure = error
        traceback.clear_frames(failure.__traceback__)  # They may hold a graph.
        lost = "from here on this training is NOT protected, and the step under way may be incomplete."
        self._give_up(f"safetrain: {lost} {why_unprotected(failure)}")
        try:
            result = results[-1] if results else stock(*args, **kwargs)
        except Exception:  # It fails without us too.
            self.message = None
            raise
        self._tell(failure)
        return result

    def _give_up(self, message: str) -> None:
        self.message = message
        if self.unhook is not None:
            try:
                self.unhook()
            except Exception:
                logger.debug("Ending the protection failed too.", exc_info=True)

    def _tell(self, error: Exception) -> None:
        logger.warning("%s", self.message, exc_info=None if isinstance(error, ConfigurationError) else error)


def _noting_whose_error(hook: Hook, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The innermost hook that an error passes decides: it is the script's if it came out of the host's method."""

    def theirs(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault(_IS_OURS, False)
            raise

    try:
        return hook(theirs, *args, **kwargs)
    except Exception as error:
        vars(error).setdefault(_IS_OURS, True)
        raise


def _is_ours(error: Exception) -> bool:
    if isinstance(error, (TrainingHalted, torch.OutOfMemoryError)):  # A script may try a smaller batch.
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return bool(vars(error)[_IS_OURS]) or innermost.f_code.co_filename.startswith(_PACKAGE)
