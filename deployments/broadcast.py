"""Ask every replica of a deployment the same question."""

import asyncio
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

_ANSWER_SECONDS = 2


class _FromReplica(Protocol):
    @property
    def id(self) -> str: ...


Answer = TypeVar("Answer", bound=_FromReplica)


async def ask_replicas(
    handle: "DeploymentHandle[object]", method: str, answer_type: type[Answer]
) -> dict[str, Answer]:
    """Call a method on every replica, and return the answers by the replicas' ids.

    A replica that fails, or does not answer in time, is left out.
    """
    try:
        broadcast = handle.broadcast(method)
        # Unlike `results_async`, this keeps the other answers when one replica is slow.
        answers = await asyncio.to_thread(
            broadcast.results, timeout_s=_ANSWER_SECONDS, return_exceptions=True
        )
    except Exception:  # there is no replica just now
        return {}
    return {answer.id: answer for answer in answers if isinstance(answer, answer_type)}
