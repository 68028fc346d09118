"""What the user can set."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import require_positive, unknown_choice

POLICIES = ("mend", "skip", "raise")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the user allows. `Guard` documents each field."""

    name: str = "mend"
    audit_every: int | None = 500
    max_skips: int | None = 50
    skip_spikes: bool = False

    def __post_init__(self) -> None:
        require_positive(audit_every=self.audit_every, max_skips=self.max_skips)
        if self.name not in POLICIES:
            raise unknown_choice("policy", self.name, POLICIES)

    @property
    def may_mend(self) -> bool:
        return self.name == "mend"
