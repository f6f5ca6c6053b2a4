"""The versions of a drafter that learns, and the ledger that says which of them is in use.

Version 0 is the drafter that the config names, or the blank one. The ledger is stored as JSON, and is part of
the status, so a field keeps its name and its meaning, and a new one needs a default.
"""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, field_serializer

FIRST = 0
_MOST_REMEMBERED = 500  # versions, whether or not their weights are kept

Standing = Literal["good", "rolled back", "damaged"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class HeldOutAcceptance(_Record):
    """How a drafter would have fared on some held-out requests, without lookups."""

    requests: int
    rounds: int
    survival: list[float]  # the share of rounds that accept each position

    @property
    def mean_accepted_length(self) -> float:
        return 1 + sum(self.survival)


class FirstDrafts(_Record):
    """A count of a drafter's first drafts in serving, which depend on neither lookups nor lengths."""

    requests: float = 0
    made: float = 0
    right: float = 0

    @property
    def rate(self) -> float | None:
        return self.right / self.made if self.made else None

    def plus(self, other: "FirstDrafts") -> "FirstDrafts":
        requests = self.requests + other.requests
        return FirstDrafts(requests=requests, made=self.made + other.made, right=self.right + other.right)

    def times(self, factor: float) -> "FirstDrafts":
        return FirstDrafts(
            requests=self.requests * factor, made=self.made * factor, right=self.right * factor
        )


class Version(_Record):
    """One set of weights, and what is known of it."""

    number: int
    created: datetime
    origin: Literal["config", "trained", "offered", "forced", "recovered"]
    digest: str = ""  # the SHA-256 of its weights' file; version 0 has none
    replaced: int = FIRST  # the version that was in use before it
    held_out: HeldOutAcceptance | None = None  # when it was promoted
    replaced_held_out: HeldOutAcceptance | None = None  # that of the version before it, on the same requests
    live: FirstDrafts = FirstDrafts()
    baseline: FirstDrafts = FirstDrafts()  # what its live drafts are held to
    on_probation: bool = False  # until enough live drafts have shown that it is no worse
    standing: Standing = "good"
    reason: str = ""  # for its standing
    is_kept: bool = True  # whether the directory still has its weights

    @field_serializer("created")
    def _as_text(self, created: datetime) -> str:
        """The status is handed on as plain values, which must be JSON's."""
        return created.isoformat()


class VersionLedger(_Record):
    """Every version that a directory has had, the oldest first."""

    format: Literal[1] = 1
    basis: str  # the target and the first drafter that these are versions of
    versions: list[Version]
    pinned: int | None = None

    @property
    def best(self) -> Version:
        """The latest version that is in good standing. Each was promoted over the one before it."""
        usable = [version for version in self.versions if version.standing == "good" and version.is_kept]
        return usable[-1]

    @property
    def in_use(self) -> Version:
        pinned = None if self.pinned is None else self.find(self.pinned)
        return pinned or self.best

    def find(self, number: int) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    def changing(self, number: int, **fields: object) -> Self:
        """Return the ledger with these fields of one version replaced."""
        versions = [
            each.model_copy(update=fields) if each.number == number else each for each in self.versions
        ]
        return self.model_copy(update={"versions": versions})

    def pinning(self, number: int | None) -> Self:
        return self.model_copy(update={"pinned": number})

    def demoting(self, number: int, standing: Standing, reason: str) -> Self:
        """Return the ledger with a version taken out of use, even if it was pinned."""
        ledger = self.changing(number, standing=standing, reason=reason, on_probation=False)
        return ledger.pinning(None) if self.pinned == number else ledger

    def adding(self, version: Version, keep: int) -> Self:
        """Return the ledger with a new best version, and with the weights of no more than `keep` kept.

        Those that were taken out of use go first, and then the oldest. The version in use stays.
        """
        stored = [each for each in self.versions if each.is_kept and each.number != FIRST]
        spare = [each for each in stored if each.number != self.in_use.number]
        spare.sort(key=lambda each: (each.standing == "good", each.number))
        ledger = self
        for each in spare[: max(len(stored) + 1 - keep, 0)]:
            ledger = ledger.changing(each.number, is_kept=False)
        oldest = version.number - _MOST_REMEMBERED
        remembered = [each for each in ledger.versions if each.is_kept or each.number > oldest]
        return ledger.model_copy(update={"versions": [*remembered, version]})
