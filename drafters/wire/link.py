"""One ask and one answer a step, within a deadline, whatever state the drafter is in."""

import logging
import time
from typing import Literal

from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.dialer import Dialer
from foredraft.drafters.wire.protocol import Answer, Ask, Message, ProtocolError

ExchangeOutcome = Literal["answered", "timeout", "unavailable"]

_LONGEST_BACKOFF_SECONDS = 10.0
_MOST_DOUBLINGS = 16

# A drafter counts as not working once an answer has taken this long, or a whole deadline if that is longer.
_OVERDUE_SECONDS = 10.0
# The connection is given up only after this many times that, since a slow drafter that is catching up with
# a long context must get to finish.
_OVERDUE_PERIODS_TO_GIVE_UP = 6

logger = logging.getLogger(__name__)


class Link:
    """A target's exchanges with its drafter, and what it does when they fail.

    After a timeout nothing is asked until the late answer has come, so a frozen drafter costs one deadline.
    A drafter that answers, but late every time, is backed off from for twice as long after each failure.
    """

    def __init__(self, dialer: Dialer, vocab: int, deadline: float) -> None:
        self.dialer = dialer
        self._vocab = vocab
        self._deadline = deadline  # seconds
        self._connection: Connection | None = None
        self._unanswered: Ask | None = None
        self._asked_at = 0.0
        self._failures = 0  # in a row
        self._backoff_until = 0.0

    def is_working(self) -> bool:
        """Whether there is a connection on which no answer is long overdue."""
        self._refresh()
        if self._unanswered is None:
            return self._connection is not None
        waited = time.monotonic() - self._asked_at
        overdue_after = max(_OVERDUE_SECONDS, self._deadline)
        if waited > _OVERDUE_PERIODS_TO_GIVE_UP * overdue_after:
            self._give_up(ConnectionError("an answer never came whole"))
        return waited <= overdue_after

    def ready(self) -> Connection | None:
        """The connection, if the drafter can be asked now."""
        self._refresh()
        if self._unanswered is not None or time.monotonic() < self._backoff_until:
            return None
        return self._connection

    def exchange(self, ask: Ask, payload: memoryview, deadlines: float = 1) -> Answer | ExchangeOutcome:
        """Send an ask, and return its answer, or how the exchange ended without one.

        Call it only when `ready`. It waits for up to `deadlines` times the deadline.
        """
        assert self._connection is not None
        try:
            self._connection.send(ask, payload)
        except ConnectionError as error:
            self._give_up(error)
            return "unavailable"
        if not ask.updates:  # such an ask gets no answer
            return "answered"

        self._unanswered = ask
        self._asked_at = time.monotonic()
        answer = self._await_answer(ask, deadlines * self._deadline)
        if answer is not None:
            self._failures = 0
            return answer
        if self._connection is None:
            return "unavailable"
        self._back_off()
        return "timeout"

    def _refresh(self) -> None:
        """Take up the dialer's connection if it is new, and discard a late answer if it has come."""
        if self.dialer.connection is not self._connection:
            self._connection = self.dialer.connection
            self._unanswered = None
        if self._unanswered is not None:
            self._await_answer(self._unanswered, seconds=0)

    def _await_answer(self, ask: Ask, seconds: float) -> Answer | None:
        """The answer, or None if it is late or the connection has been given up."""
        assert self._connection is not None
        try:
            frame = self._connection.receive(seconds)
            if frame is None:
                return None
            answer = _checked_answer(frame.message, ask, self._vocab)
        except ConnectionError as error:
            self._give_up(error)
            return None
        self._unanswered = None
        return answer

    def _give_up(self, error: ConnectionError) -> None:
        logger.warning("Decoding without drafts until a drafter is back: %s", error)
        self._connection = None
        self._unanswered = None
        self.dialer.hang_up()
        self._back_off()

    def _back_off(self) -> None:
        """Ask nothing for 0, 1, 3, 7... deadlines, as failures follow each other."""
        deadlines = 2 ** min(self._failures, _MOST_DOUBLINGS) - 1
        self._backoff_until = time.monotonic() + min(deadlines * self._deadline, _LONGEST_BACKOFF_SECONDS)
        self._failures += 1


def _checked_answer(message: Message, ask: Ask, vocab: int) -> Answer:
    """The message, if it answers this ask with drafts that the target can safely verify."""
    updates = len(ask.updates)
    if not isinstance(message, Answer) or message.serial != ask.serial or len(message.proposals) != updates:
        raise ProtocolError("its answer does not belong to the ask")
    confidences = message.confidences
    if confidences and (len(confidences) != updates or max(map(len, confidences)) > ask.length):
        raise ProtocolError("its confidences do not match its proposals")
    if max(message.hits, default=0) >= updates:
        raise ProtocolError("its hits do not match its proposals")
    for drafts in message.proposals:
        if not isinstance(drafts, list) or not drafts:
            continue
        if len(drafts) > ask.length or max(drafts) >= vocab:
            raise ProtocolError("it proposed too many tokens, or one outside the vocabulary")
    return message
