"""What the replicas of an application that learns send each other."""

from dataclasses import dataclass, field
from typing import Literal

from foredraft.cluster.config import Config
from foredraft.cluster.status import TrainerReport
from foredraft.cluster.versions import FIRST, FirstDrafts, HeldOutAcceptance
from foredraft.drafters.learning.learner import CheckpointFiles

_KEY_DIGITS = 14


class VersionError(Exception):
    """A version cannot be used, or a change of versions cannot be made. The message says why."""


class HalfLoadedError(VersionError):
    """A change of versions has failed halfway, so that the replica must be replaced."""


def basis_of(config: Config) -> str:
    """Return what versions must share to take each other's place: the target and the first drafter."""
    speculation = config.speculation
    if config.starts_from_nothing:
        assert config.learning is not None
        size = config.learning.draft_vocab_size
        start = "nothing" if size is None else f"nothing with {size} draft tokens"
    else:
        start = _at_revision(
            speculation.model or f"{speculation.subfolder}/", speculation.options.get("revision")
        )
    return f"{_at_revision(config.model, config.target.engine_args.get('revision'))}, starting from {start}"


def _at_revision(name: str, revision: object) -> str:
    return f"{name}@{revision}" if revision else name


@dataclass(frozen=True)
class VersionName:
    """A version, as replicas know it. Numbers begin again in a new directory, but digests do not."""

    number: int = FIRST
    digest: str = ""


@dataclass(frozen=True)
class LocalVersion:
    """A version whose weights are in a file on this node. Version 0 needs none."""

    name: VersionName = VersionName()
    file: str | None = None

    @property
    def number(self) -> int:
        return self.name.number

    @property
    def key(self) -> int:
        """Its name in the protocol between targets and drafters."""
        return int(self.name.digest[:_KEY_DIGITS] or "0", 16)


@dataclass(frozen=True)
class CheckIn:
    """What a replica tells the registry every second. The answer is a `Ruling`."""

    replica: str
    basis: str
    version: VersionName  # that it has
    first_drafts: FirstDrafts = field(default_factory=FirstDrafts)  # with it, since the last check-in
    problem: str | None = None  # why it does not have the version in use
    spoilt_by: VersionName | None = None  # a version that has left it unable to go on
    is_dear: bool = False  # it is a target that loads the drafter itself
    trainer: TrainerReport | None = None


@dataclass(frozen=True)
class Ruling:
    """The registry's answer to a check-in."""

    version: VersionName  # the one in use
    why_closed: str | None = None  # to candidates, if it is
    wants_a_copy: bool = False  # of the replica's version, which the directory has lost


@dataclass(frozen=True)
class Candidate:
    """A checkpoint that has passed the gate, or that an operator has forced."""

    basis: str
    origin: Literal["trained", "offered", "forced"]
    files: CheckpointFiles
    against: VersionName  # the version that it was compared with
    held_out: HeldOutAcceptance
    against_held_out: HeldOutAcceptance
