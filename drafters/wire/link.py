"""One ask and one answer a step, within a deadline, whatever state the drafter is in."""

import logging
import time
from typing import Literal

from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.dialer import Dialer
from foredraft.drafters.wire.protocol import Answer, Ask, ProtocolError

Outcome = Literal["answered", "timeout", "unavailable"]
_LONGEST_REST = 10.0  # seconds
_HOPELESS = 6  # times overdue. A slow drafter that is catching up with a long context must get to finish.

logger = logging.getLogger(__name__)


class Link:
    """After a timeout nothing is asked until the answer has come, so a frozen drafter costs one deadline.

    One that answers, but late every time, is left alone for twice as long after each failure.
    """

    def __init__(self, dialer: Dialer, vocab: int, deadline: float) -> None:
        self.dialer = dialer
        self._vocab, self._deadline = vocab, deadline
        self._connection: Connection | None = None
        self._unanswered: Ask | None = None
        self._failures = 0
        self._asked_at = self._rest_until = 0.0

    def is_working(self) -> bool:
        """Whether there is a connection on which no answer is long overdue."""
        self.ready()
        waited = time.monotonic() - self._asked_at if self._unanswered else 0
        overdue = waited / max(_LONGEST_REST, self._deadline)
        if overdue > _HOPELESS:
            self._give_up(ConnectionError("an answer never came whole"))
        return self._connection is not None and overdue <= 1

    def ready(self) -> Connection | None:
        """The connection, if the drafter can be asked now."""
        if self.dialer.connection is not self._connection:
            self._connection, self._unanswered = self.dialer.connection, None
        if self._unanswered:
            self._await_answer(0)
        return None if self._unanswered or time.monotonic() < self._rest_until else self._connection

    def exchange(self, ask: Ask, payload: memoryview, deadlines: float = 1) -> Answer | Outcome:
        """Call once `ready`. Waits for up to `deadlines` times the deadline."""
        assert self._connection is not None
        try:
            self._connection.send(ask, payload)
        except ConnectionError as error:
            self._give_up(error)
            return "unavailable"
        if not ask.updates:
            return "answered"
        self._unanswered, self._asked_at = ask, time.monotonic()
        if answer := self._await_answer(deadlines * self._deadline):
            self._failures = 0
            return answer
        if self._connection is None:
            return "unavailable"
        self._rest()
        return "timeout"

    def _await_answer(self, seconds: float) -> Answer | None:
        ask = self._unanswered
        assert ask is not None
        assert self._connection is not None
        try:
            if (frame := self._connection.receive(seconds)) is None:
                return None
            answer = frame.message
            if not isinstance(answer, Answer) or (answer.serial, len(answer.proposals)) != (
                ask.serial,
                len(ask.updates),
            ):
                raise ProtocolError("its answer does not belong to the ask")
            if answer.confidences and (
                len(answer.confidences) != len(ask.updates) or max(map(len, answer.confidences)) > ask.length
            ):
                raise ProtocolError("its confidences do not match its proposals")
            if max(answer.hits, default=0) >= len(ask.updates):
                raise ProtocolError("its hits do not match its proposals")
            for drafts in answer.proposals:
                if (
                    drafts
                    and isinstance(drafts, list)
                    and (len(drafts) > ask.length or max(drafts) >= self._vocab)
                ):
                    raise ProtocolError("it proposed too many tokens, or one outside the vocabulary")
        except ConnectionError as error:
            self._give_up(error)
            return None
        self._unanswered = None
        return answer

    def _give_up(self, error: ConnectionError) -> None:
        logger.warning("Decoding without drafts until a drafter is back: %s", error)
        self._connection = self._unanswered = None
        self.dialer.hang_up()
        self._rest()

    def _rest(self) -> None:
        pause = min(self._deadline * (2 ** min(self._failures, 16) - 1), _LONGEST_REST)
        self._failures, self._rest_until = self._failures + 1, time.monotonic() + pause
