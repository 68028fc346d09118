"""The base of the observers that see each op of a pass, and need its place in the user's program."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import nn

from .. import torch_private
from ..state.observer import Observer, uncompiled
from .sites import SiteFinder

logger = logging.getLogger("safetrain")


class OpObserver(Observer, torch_private.DispatchMode):
    """Runs the pass eagerly, and calls `on_op` for each op. `sites` tells its line and module."""

    follows_backward = False
    """Whether backward ops must be matched with their forward ops, which takes autograd's node numbers."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        torch_private.DispatchMode.__init__(self)
        self.sites = SiteFinder(paths)
        self.failure: Exception | None = None
        """The first error of the observer's own."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.sites.start()
            stack.callback(self.sites.stop)
            stack.enter_context(uncompiled())
            if self.follows_backward:  # The node numbers are unique only on one thread.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            try:
                with self:
                    yield
            except Exception as error:
                with self.keeping_failure():
                    self.on_error(error)
                raise

    def on_error(self, error: Exception) -> None:
        """Called with the error that ends the pass, while `sites` can still place it."""

    def keeping_failure(self) -> contextlib.AbstractContextManager[None]:
        """Spans the observer's own work. The pass must go on whatever happens there, since other ranks may wait."""
        return _KeepingFailure(self)


class _KeepingFailure:
    """It is entered twice for each op, where a generator would cost as much as a small op does."""

    def __init__(self, observer: OpObserver) -> None:
        self._observer = observer

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        logger.debug("Examining the step failed.", exc_info=error)
        self._observer.failure = self._observer.failure or error.with_traceback(None)
        return True
