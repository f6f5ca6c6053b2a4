"""One request's place on a target, and the reply that it waits for there."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from ray.serve.exceptions import DeploymentUnavailableError

from foredraft.deployments.gateway.known_target import KnownTarget
from foredraft.deployments.messages import Part, Prefilled
from foredraft.telemetry.tracing.gateway_trace import Routing


class NotTakenError(Exception):
    """Serve could not hand a call to the target that it named, so no target has seen it."""


class UnreachableError(Exception):
    """The gateway has stopped waiting for a target that answers nothing."""


class PendingReply(Protocol):
    """What is needed of Serve's `DeploymentResponseGenerator`."""

    async def __anext__(self) -> Part: ...
    def cancel(self) -> None: ...


@dataclass(eq=False)
class Assignment:
    """One request's place on the target that was chosen for it."""

    replica: str
    target: KnownTarget
    prompt_tokens: float = 0  # what the request adds to the backlog, until it is prefilled
    routing: Routing = field(default_factory=Routing)
    is_answered: bool = False  # some part of the reply has come
    is_prefilled: bool = False
    _wait: asyncio.Timeout | None = None  # for the next part
    _withdrawn_with: Exception | None = None

    async def receive(self, reply: PendingReply) -> AsyncGenerator[Part]:
        """Yield the parts of the target's reply, and cancel the call unless that comes to its end."""
        try:
            while True:
                part = await self._next_part(reply)
                if part is None:
                    return
                self.is_answered = True
                self.target.silent_seconds = 0
                if isinstance(part, Prefilled):
                    self.mark_prefilled()
                yield part
        except BaseException:
            with contextlib.suppress(Exception):  # it can only raise again whatever ended the call
                reply.cancel()
            raise

    def withdraw(self, error: Exception) -> None:
        """Make `receive` raise this error, if it is waiting for the target.

        Cancelling the call would not do, since Ray waits for the target to confirm that.
        """
        if self._wait is not None and not self._wait.expired():
            self._withdrawn_with = error
            self._wait.reschedule(0)

    def mark_prefilled(self) -> None:
        """Take the request's prompt out of the backlog, since it no longer delays others."""
        self.target.backlog.prompt_tokens -= self.prompt_tokens
        self.prompt_tokens = 0
        self.is_prefilled = True

    async def _next_part(self, reply: PendingReply) -> Part | None:
        """Return the next part of the reply, or None at its end."""
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(None) as self._wait:
                return await reply.__anext__()
        except StopAsyncIteration:
            return None
        except TimeoutError as error:
            raise self._withdrawn_with or error from None
        except DeploymentUnavailableError:
            raise NotTakenError from None
        except asyncio.CancelledError:
            if self.is_answered or task.cancelling() > cancellations:
                raise
            raise NotTakenError from None  # it is `NamedReplicaRouter` that has cancelled, and not the client
        finally:
            self._wait = None
