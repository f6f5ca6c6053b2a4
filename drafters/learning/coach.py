"""The trainer's loop: take in examples, train on them, and put forward the candidates that pass the gate."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from foredraft.cluster.config import Learning
from foredraft.cluster.policies import gate
from foredraft.cluster.status import TrainerReport
from foredraft.cluster.versions import FIRST
from foredraft.drafters.learning.examples import Encoded, Example
from foredraft.drafters.learning.learner import CheckpointFiles, Learner, NotANumberError
from foredraft.drafters.learning.messages import Candidate, Ruling, VersionError, VersionName

_MOST_WAITING_BYTES = 1 << 30
_STEPS_AT_A_TIME = 4  # between two looks at what has come
_IDLE_SECONDS = 0.2
_NEW_SHARE_FOR_A_VOCABULARY = 0.1  # of the buffer's tokens, after which the vocabulary is chosen again

logger = logging.getLogger(__name__)


class VersionSource(Protocol):
    """What the coach needs of the registry. Both methods raise `VersionError`."""

    def checkpoint(self, name: VersionName) -> CheckpointFiles: ...
    def promote(self, candidate: Candidate) -> VersionName: ...


@dataclass(frozen=True)
class Judgement:
    """What became of a candidate."""

    version: int | None  # its number, if it was promoted
    reason: str


@dataclass(frozen=True)
class _Offer:
    files: CheckpointFiles
    is_forced: bool
    outcome: Future[Judgement]


class Coach:
    """`run` does the work on its caller's thread. All else is for other threads, and returns at once."""

    def __init__(
        self,
        settings: Learning,
        basis: str,
        source: VersionSource,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.ruling: Ruling | None = None  # the registry's latest
        self.report = TrainerReport(activity="starting")
        self._basis = basis
        self._source = source
        self._clock = clock
        self._lock = threading.Lock()  # for the waiting examples
        self._waiting: deque[Encoded] = deque()
        self._waiting_bytes = 0
        self._offers: queue.SimpleQueue[_Offer] = queue.SimpleQueue()
        self._stopping = threading.Event()

        self._next_number = time.time_ns()  # higher than those of any examples that were stored before
        self._in_use: VersionName | None = None  # that candidates are compared with
        self._in_use_weights: bytes | None = None
        self._credit = 0.0  # the tokens that it may still train on
        self._new_tokens = 0  # since the vocabulary was chosen
        self._has_trained = False  # since the last candidate
        self._has_own_progress = False  # a version has come of the present training
        self._judged_at = clock()
        self._problems: dict[str, str] = {}  # by the work that failed, until that succeeds

    def take(self, examples: Sequence[Encoded]) -> bool:
        """Queue these encoded examples, unless too many are waiting already. Return whether they were."""
        with self._lock:
            if self._waiting_bytes >= _MOST_WAITING_BYTES:
                return False
            self._waiting.extend(examples)
            self._waiting_bytes += sum(map(len, examples))
        return True

    def offer(self, files: CheckpointFiles, is_forced: bool) -> Future[Judgement]:
        """Have an operator's checkpoint judged as any candidate is, or if forced promoted on probation."""
        outcome: Future[Judgement] = Future()
        self._offers.put(_Offer(files, is_forced, outcome))
        return outcome

    def stop(self) -> None:
        self._stopping.set()

    def run(self, learner: Learner) -> None:
        """Work until stopped. Raises if the learner has failed, and may then be called with another."""
        try:
            self.begin(learner)
            while not self._stopping.is_set():
                if not self.take_a_turn():
                    self._stopping.wait(_IDLE_SECONDS)
        finally:
            del self._learner  # so that the next has its memory

    def begin(self, learner: Learner) -> None:
        self._learner = learner
        self._in_use = None
        self._has_trained = False
        self._new_tokens = learner.contents().tokens  # which it has if its buffer is on a disk
        self._credit = self._new_tokens
        self._problems.clear()
        self._update_report(activity="waiting for traffic")

    def take_a_turn(self) -> bool:
        """Do a little of whatever is due. Return whether there was anything."""
        self._take_in_examples()
        why_closed = self._follow_the_registry()
        self._judge_offers(why_closed)
        if self._in_use is None:
            self._update_report(activity="waiting for the registry")
            return False
        is_due = self._clock() - self._judged_at >= self.settings.interval_s
        if why_closed is None and self._has_trained and is_due:
            self._judge_own_candidate()
        has_trained = self._train()
        activity = "training" if has_trained else "waiting for traffic"
        self._update_report(activity=f"{activity}, while {why_closed}" if why_closed else activity)
        return has_trained

    def _take_in_examples(self) -> None:
        with self._lock:
            examples = list(self._waiting)
            self._waiting.clear()
            self._waiting_bytes = 0
        if not examples:
            return
        try:
            self._learner.add(list(enumerate(examples, self._next_number)))
        except OSError as error:
            self._fail("buffering", f"cannot write to {self.settings.buffer_directory}: {error.strerror}")
            return
        finally:
            self._next_number += len(examples)
        self._problems.pop("buffering", None)
        decoded = map(Example.decode, examples)
        tokens = sum(len(example.tokens) for example in decoded if not example.is_held_out)
        self._new_tokens += tokens
        self._credit += self.settings.epochs * tokens

    def _follow_the_registry(self) -> str | None:
        """Go on from the version in use, if it is not of this coach's making. Return why no candidate is due.

        A pinned version is not gone on from, since the best one comes back after it. Nor does a rollback
        undo the coach's own progress: a change of traffic may have caused it, and the gate judges anew.
        """
        ruling = self.ruling
        if ruling is None:
            return "the registry does not answer"
        must_follow = ruling.why_closed is None or self._in_use is None
        if must_follow and ruling.version != self._in_use:
            try:
                files = None if ruling.version.number == FIRST else self._source.checkpoint(ruling.version)
            except VersionError as error:
                return str(error)
            is_a_step_back = self._in_use is not None and ruling.version.number < self._in_use.number
            self._in_use = ruling.version
            self._in_use_weights = None if files is None else files.weights
            if not (is_a_step_back and self._has_own_progress):
                self._start_over()
        return ruling.why_closed

    def _start_over(self) -> None:
        self._learner.start_from(self._in_use_weights)
        self._learner.choose_vocabulary()
        self._has_trained = False
        self._has_own_progress = False

    def _train(self) -> bool:
        contents = self._learner.contents()
        self._credit = min(self._credit, self.settings.epochs * contents.tokens)
        if self._credit <= 0 or not contents.can_train:
            return False
        if self._new_tokens > _NEW_SHARE_FOR_A_VOCABULARY * contents.tokens:
            self._learner.choose_vocabulary()
            self._new_tokens = 0
        try:
            trained = self._learner.train(_STEPS_AT_A_TIME)
        except NotANumberError as error:
            self._fail("training", f"{error}, so training began again from the version in use")
            self._start_over()
            self._credit = 0  # lest the same examples make it fail again and again
            return False
        self._credit -= trained.tokens
        self._has_trained = True
        self._update_report(steps=self.report.steps + trained.steps, loss=round(trained.loss, 4))
        return True

    def _judge_own_candidate(self) -> None:
        self._update_report(activity="judging a candidate")
        try:
            self._judge(self._learner.checkpoint(), "trained")
        except VersionError as error:
            self._fail("promoting", f"a candidate passed the gate, and was not promoted: {error}")
        except ValueError as error:  # the last step's update is what no gradient has vouched for
            self._fail("training", f"a candidate was unusable, since {error}")
            self._start_over()
        else:
            self._problems.pop("promoting", None)
            self._problems.pop("training", None)
            self._has_trained = False
        self._judged_at = self._clock()

    def _judge_offers(self, why_closed: str | None) -> None:
        if self._offers.empty():
            return
        offer = self._offers.get()
        if not offer.outcome.set_running_or_notify_cancel():
            return
        try:
            if why_closed is not None:
                raise VersionError(why_closed)
            files = self._learner.convert(offer.files)
            offer.outcome.set_result(self._judge(files, "forced" if offer.is_forced else "offered"))
        except (ValueError, VersionError) as error:
            offer.outcome.set_result(Judgement(None, str(error)))
        except Exception as error:
            offer.outcome.set_result(Judgement(None, f"the trainer failed: {error}"))
            raise

    def _judge(self, files: CheckpointFiles, origin: Literal["trained", "offered", "forced"]) -> Judgement:
        """Put a checkpoint to the gate, and have it promoted if it passes. Raises `VersionError`."""
        assert self._in_use is not None
        candidate = self._learner.replay(files.weights)
        in_use = self._learner.replay(self._in_use_weights)
        decision = gate.judge_candidate(candidate, in_use, self.settings.min_gain)
        self._update_report(candidates=self.report.candidates + 1)
        if not decision.promotes and origin != "forced":
            self._update_report(last_verdict=f"not promoted: {decision.reason}")
            return Judgement(None, decision.reason)

        acceptances = (gate.acceptance_of(candidate), gate.acceptance_of(in_use))
        promoted = self._source.promote(Candidate(self._basis, origin, files, self._in_use, *acceptances))
        if origin == "trained":  # training goes on from weights that are newer still
            self._has_own_progress = True
            self._in_use = promoted
            self._in_use_weights = files.weights
        verb = "forced" if origin == "forced" else "promoted"
        self._update_report(last_verdict=f"{verb} as version {promoted.number}: {decision.reason}")
        return Judgement(promoted.number, decision.reason)

    def _fail(self, work: str, problem: str) -> None:
        if self._problems.get(work) != problem:
            logger.warning("Learning: %s.", problem)
        self._problems[work] = problem

    def _update_report(self, **fields: object) -> None:
        contents = self._learner.contents()
        current = {
            "problem": "; ".join(self._problems.values()) or None,
            "buffered_requests": contents.requests,
            "buffered_bytes": contents.bytes,
            "held_out_requests": contents.held_out,
        }
        self.report = self.report.model_copy(update=current | fields)
