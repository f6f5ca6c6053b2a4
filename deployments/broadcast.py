"""Ask every replica of a deployment the same question."""

import asyncio
import contextlib
from typing import Any


async def ask_replicas(handle: Any, method: str = "status", seconds: float = 2) -> dict[str, dict[str, Any]]:
    """The answer of each replica of a deployment that gives one in time, by its id."""
    with contextlib.suppress(Exception):  # there is no replica just now
        # Unlike `results_async`, this keeps the other answers when one replica is slow.
        broadcast = handle.broadcast(method)
        answers = await asyncio.to_thread(broadcast.results, timeout_s=seconds, return_exceptions=True)
        return {answer["id"]: answer for answer in answers if isinstance(answer, dict)}
    return {}
