"""Which version of the drafter is in use: promotions, probation, and an operator's orders.

A decision holds from the moment that it is made in memory. So a version is rolled back even on a full disk,
and the ledger follows when it can.
"""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from foredraft.cluster.policies import gate
from foredraft.cluster.policies.gate import Probation
from foredraft.cluster.status import LearningStatus
from foredraft.cluster.versions import FIRST, FirstDrafts, Standing, Version, VersionLedger
from foredraft.drafters.learning.first_tries import FirstTries
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import Candidate, CheckIn, Ruling, VersionError, VersionName
from foredraft.drafters.learning.store import VersionStore, digest_of

_SILENCE_SECONDS = 15  # after which a replica's last check-in no longer counts
_COUNTS_SECONDS = 60  # for which live counts alone may go unwritten

logger = logging.getLogger(__name__)


class Keeper:
    """The versions of one application. `check_in` and `status` never touch the disk; the others may."""

    def __init__(
        self, directory: Path, basis: str, keep: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.keep = keep
        self.promotions = 0
        self.rollbacks = 0
        self._directory = directory
        self._basis = basis
        self._clock = clock
        self._began_at = clock()
        self._store: VersionStore | None = None
        self._ledger: VersionLedger | None = None  # None until the directory has been opened
        self._changing = threading.Lock()  # held to replace the ledger
        self._writing = threading.RLock()  # held to write to the directory
        self._written: VersionLedger | None = None
        self._written_at = self._began_at
        self._has_decided = False  # since the ledger was written
        self._disk_problem: str | None = None
        self._latest_drafts = FirstDrafts()  # of the version in use
        self._counting_since: float | None = None  # when the first of those came
        self._first_tries = FirstTries()
        self._check_ins: dict[str, tuple[float, CheckIn]] = {}  # each replica's last, and when it came

    def close(self) -> None:
        with self._writing:
            if self._store is not None:
                self._has_decided = True
                self.maintain()
                self._store.close()

    def maintain(self) -> None:
        """Open the directory if it is not open yet, and bring its ledger up to date. Call this regularly."""
        with self._writing:
            try:
                if self._ledger is None:
                    self._open()
                self._write_ledger()
            except (OSError, VersionError) as error:
                self._note_disk_problem(error)
            else:
                self._disk_problem = None

    # For replicas

    def check_in(self, news: CheckIn) -> Ruling | None:
        """Take a replica's news. Return None if it is to keep the version that it has."""
        if news.basis != self._basis:  # it is of the config before or after this one
            return None
        with self._changing:
            now = self._clock()
            self._check_ins[news.replica] = (now, news)
            for replica, (heard_at, _) in list(self._check_ins.items()):
                if now - heard_at > _SILENCE_SECONDS:
                    del self._check_ins[replica]
            if self._ledger is None:
                return None
            if _has_lost(self._ledger, news.version):
                return Ruling(news.version, wants_a_copy=True)
            if news.spoilt_by == _name_of(self._ledger.in_use) and news.spoilt_by.number != FIRST:
                self._demote(news.spoilt_by.number, "damaged", f"it could not be loaded on {news.replica}")
            if news.first_drafts.made and news.version == _name_of(self._ledger.in_use):
                self._count(self._ledger, news.first_drafts)
            in_use = _name_of(self._ledger.in_use)
            if news.is_dear and not self._first_tries.may_take(news.replica, news.version, in_use, now):
                return None
            return Ruling(in_use, _why_closed(self._ledger))

    def recover(self, name: VersionName, files: CheckpointFiles) -> None:
        """Take a replica's copy of its version into a directory that has none. Raises `OSError`."""
        with self._writing:
            store, ledger = self._opened()
            if not _has_lost(ledger, name) or digest_of(files.weights) != name.digest:
                return
            number = name.number if not store.folder(name.number).exists() else store.next_number(ledger)
            version = Version(
                number=number, created=datetime.now(UTC), origin="recovered", digest=name.digest
            )
            store.write(number, files)
            with self._changing:
                self._decide(self._opened()[1].adding(version, self.keep))
            logger.warning("%s had no versions, so one was recovered from a replica.", self._directory)
            self.maintain()

    def checkpoint(self, name: VersionName) -> CheckpointFiles:
        """Return a version. One that is damaged raises `VersionError`, and is used no more."""
        store, ledger = self._opened()
        version = ledger.find(name.number)
        if version is None or version.digest != name.digest or not version.is_kept:
            raise VersionError(f"the directory no longer has version {name.number}")
        try:
            return store.read(version)
        except VersionError as error:
            with self._changing:
                self._demote(version.number, "damaged", str(error))
            raise VersionError(f"version {version.number} is damaged: {error}") from None

    def promote(self, candidate: Candidate) -> VersionName:
        """Store a candidate, and put it in use. Raises `VersionError` with the reason why not."""
        with self._writing:
            store, ledger = self._opened()
            self._require_open_to(candidate, ledger)
            version = Version(
                number=store.next_number(ledger),
                created=datetime.now(UTC),
                origin=candidate.origin,
                digest=digest_of(candidate.files.weights),
                replaced=candidate.against.number,
                held_out=candidate.held_out,
                replaced_held_out=candidate.against_held_out,
                baseline=gate.baseline(self._latest_drafts, candidate.against_held_out),
                on_probation=True,
            )
            try:
                store.write(version.number, candidate.files)
                with self._changing:
                    _, ledger = self._opened()
                    self._require_open_to(candidate, ledger)  # still
                    self._decide(ledger.adding(version, self.keep))
            except OSError as error:
                raise VersionError(f"cannot write to {self._directory}: {error.strerror}") from None
            except VersionError:
                store.delete(version.number)
                raise
            self.promotions += 1
            logger.info("Promoted version %d of the drafter.", version.number)
            self.maintain()
        return _name_of(version)

    # For operators. Each raises `VersionError` to refuse, and returns the number of the version now in use.

    def pin(self, number: int | None) -> int:
        """Keep this version in use, whatever is learnt. None goes back to the best."""
        _, ledger = self._opened()
        if number is not None:
            version = ledger.find(number)
            if version is None or not version.is_kept:
                kept = ", ".join(str(each.number) for each in ledger.versions if each.is_kept)
                raise VersionError(f"the directory has no version {number}, but only {kept}")
            if number != FIRST:
                self.checkpoint(_name_of(version))
        with self._changing:
            self._decide(self._opened()[1].pinning(number))
        self.maintain()
        return self._opened()[1].in_use.number

    def roll_back(self) -> int:
        """Take the version in use out of use, for the best one before it."""
        with self._changing:
            _, ledger = self._opened()
            if ledger.pinned is not None:
                raise VersionError(f"version {ledger.pinned} is pinned; pin another, or unpin it first")
            if ledger.in_use.number == FIRST:
                raise VersionError("version 0 is in use, and none came before it")
            self._demote(ledger.in_use.number, "rolled back", "by an operator")
        self.maintain()
        return self._opened()[1].in_use.number

    def status(self, replica: str) -> LearningStatus:
        with self._changing:
            now = self._clock()
            latest = [
                news for heard_at, news in self._check_ins.values() if now - heard_at <= _SILENCE_SECONDS
            ]
            ledger = self._ledger or self._new_ledger()
        trainer = next((news.trainer for news in latest if news.trainer is not None), None)

        problems = [self._disk_problem] if self._disk_problem else []
        if trainer is None and now - self._began_at > _SILENCE_SECONDS:
            problems.append("the trainer does not report, so nothing is being learnt")
        if trainer is not None and trainer.problem:
            problems.append(trainer.problem)
        problems += [f"{news.replica}: {news.problem}" for news in latest if news.problem]
        for version in ledger.versions:
            if version.standing == "damaged" and version.number > ledger.best.number:
                problems.append(f"version {version.number} is damaged: {version.reason}")
        return LearningStatus(
            id=replica,
            directory=str(self._directory),
            in_use=ledger.in_use.number,
            pinned=ledger.pinned,
            versions=ledger.versions,
            trainer=trainer,
            problems=problems,
        )

    def _open(self) -> None:
        self._store = self._store or VersionStore(self._directory)
        stored = self._store.read_ledger()
        if stored is not None and stored.basis != self._basis:
            raise VersionError(
                f"its versions are for {stored.basis}, and this config is for {self._basis}; choose another "
                "`learning.directory`"
            )
        ledger = stored or self._new_ledger()
        while ledger.in_use.number != FIRST:  # so that replicas are never told of a damaged one
            try:
                self._store.read(ledger.in_use)
                break
            except VersionError as error:
                logger.warning("Version %d of the drafter is damaged: %s", ledger.in_use.number, error)
                ledger = ledger.demoting(ledger.in_use.number, "damaged", str(error))
        self._written = stored
        self._has_decided = True
        self._ledger = ledger

    def _new_ledger(self) -> VersionLedger:
        first = Version(number=FIRST, created=datetime.now(UTC), origin="config")
        return VersionLedger(basis=self._basis, versions=[first])

    def _opened(self) -> tuple[VersionStore, VersionLedger]:
        if self._store is None or self._ledger is None:
            raise VersionError(self._disk_problem or f"{self._directory} has not been opened yet")
        return self._store, self._ledger

    def _write_ledger(self) -> None:
        with self._changing:
            store, ledger = self._opened()
            has_failed = self._disk_problem is not None
            is_due = self._has_decided or has_failed or self._clock() - self._written_at >= _COUNTS_SECONDS
            self._has_decided = False
        if is_due and ledger != self._written:
            store.write_ledger(ledger)
            self._written = ledger
            self._written_at = self._clock()

    def _note_disk_problem(self, error: OSError | VersionError) -> None:
        cause = error.strerror if isinstance(error, OSError) else str(error)
        problem = f"cannot use {self._directory}: {cause}"
        if problem != self._disk_problem:
            logger.warning("Learning %s", problem)
        self._disk_problem = problem

    def _require_open_to(self, candidate: Candidate, ledger: VersionLedger) -> None:
        why_closed = _why_closed(ledger)
        if why_closed is not None:
            raise VersionError(why_closed)
        if candidate.basis != self._basis or candidate.against != _name_of(ledger.in_use):
            raise VersionError("the version in use changed while the candidate was being judged")

    # These are called with `_changing` held.

    def _decide(self, ledger: VersionLedger) -> None:
        if self._ledger is not None and ledger.in_use.number != self._ledger.in_use.number:
            self._latest_drafts = FirstDrafts()
            self._counting_since = None
        self._ledger = ledger
        self._has_decided = True

    def _demote(self, number: int, standing: Standing, reason: str) -> None:
        logger.warning("Version %d of the drafter is %s: %s", number, standing, reason)
        self._decide(self._opened()[1].demoting(number, standing, reason))
        if standing == "rolled back":
            self.rollbacks += 1

    def _count(self, ledger: VersionLedger, drafts: FirstDrafts) -> None:
        """Add live drafts to the version in use, and judge it if it is on probation."""
        version = ledger.in_use
        live = version.live.plus(drafts)
        self._latest_drafts = gate.with_latest(self._latest_drafts, drafts)
        self._ledger = ledger.changing(version.number, live=live)
        if self._counting_since is None:
            self._counting_since = self._clock()
        if not version.on_probation or ledger.pinned is not None:
            return
        decision = gate.judge_live(live, version.baseline, self._clock() - self._counting_since)
        if decision.probation is Probation.FAILED:
            self._demote(version.number, "rolled back", decision.reason)
        elif decision.probation is Probation.PASSED:
            self._decide(self._ledger.changing(version.number, on_probation=False))


def _name_of(version: Version) -> VersionName:
    return VersionName(version.number, version.digest)


def _has_lost(ledger: VersionLedger, replicas: VersionName) -> bool:
    """Return whether the directory is a new one, as on a new head node, while a replica has a version."""
    return len(ledger.versions) == 1 and ledger.pinned is None and replicas.number != FIRST


def _why_closed(ledger: VersionLedger) -> str | None:
    """Return why no candidate can be promoted now. Beating a forced version would prove nothing."""
    if ledger.pinned is not None:
        return f"version {ledger.pinned} is pinned"
    if ledger.best.origin == "forced" and ledger.best.on_probation:
        return f"version {ledger.best.number} was forced, and is still on probation"
    return None
