"""Checks that the installed torch still has the private APIs that a feature needs."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Callable
from operator import attrgetter

import torch

from ..errors import ConfigurationError

logger = logging.getLogger("safetrain")

_ADVICE = "Install a version of torch that safetrain supports, such as 2.13, or upgrade safetrain."


class Feature:
    """Something that safetrain does through private APIs. They are looked up on first use, never on import.

    Args:
        name: What the user is told is off.
        names: The APIs, as `module:attribute`, separated by spaces.
        loss: What the user loses. Leave it out if the feature is only ever `require`d.
        trial: Raises if the APIs exist but no longer work as they did.
    """

    def __init__(self, name: str, names: str, *, loss: str = "", trial: Callable[[], None] | None = None) -> None:
        self.name = name
        self.names = names.split()
        self._loss = loss
        self._trial = trial

    @functools.cached_property
    def problem(self) -> str | None:
        """Why the feature cannot work, or None."""
        for name in self.names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return f"has no {name.replace(':', '.')}"
        try:
            if self._trial is not None:
                self._trial()
        except Exception as error:
            return f"has changed a private API ({type(error).__name__}: {error})"
        return None

    @functools.cached_property
    def works(self) -> bool:
        """If it does not, the first look warns."""
        if self.problem is not None:
            message = "%s is turned off, since torch %s %s. %s %s"
            logger.warning(message, self.name, torch.__version__, self.problem, self._loss, _ADVICE)
        return self.problem is None

    def require(self, purpose: str) -> None:
        """Refuse a set-up that cannot be made safe without the feature."""
        if self.problem is not None:
            raise _refusal(purpose, f"{self.problem}, which {self.name[0].lower()}{self.name[1:]} needs")


def require_attributes(purpose: str, subject: object, names: str) -> None:
    """As `Feature.require`, for attributes that only an instance has."""
    for name in names.split():
        try:
            attrgetter(name)(subject)
        except AttributeError:
            raise _refusal(purpose, f"has no {type(subject).__name__}.{name}") from None


def _refusal(purpose: str, problem: str) -> ConfigurationError:
    return ConfigurationError(f"safetrain cannot protect {purpose}: torch {torch.__version__} {problem}. {_ADVICE}")
