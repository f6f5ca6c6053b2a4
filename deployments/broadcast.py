"""Ask every replica of a deployment the same question.

Serve asks the replicas to which its handles would send a request. That leaves out one that is starting or
stopping, and for a moment one that is taking new settings.
"""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Protocol, TypeVar

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from foredraft.deployments.background import FailureLog

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

ANSWER_SECONDS = 2
_MOST_QUESTIONS = 64  # at one time; a gateway has at most two for each pool

# A replica that is absent, dead or slow. Callers see that from its missing answer.
_ABSENCES = (DeploymentUnavailableError, RayActorError, TimeoutError)

# The event loop's own threads are few, and whatever blocked those would make every replica seem silent.
_threads = ThreadPoolExecutor(_MOST_QUESTIONS, thread_name_prefix="foredraft-ask")


class _FromReplica(Protocol):
    @property
    def id(self) -> str: ...


Answer = TypeVar("Answer", bound=_FromReplica)


async def ask_replicas(
    handle: "DeploymentHandle[object]", method: str, answer_type: type[Answer]
) -> dict[str, Answer]:
    """Call a method on every replica, and return the answers by the replicas' ids.

    A replica that fails, or does not answer in time, is left out. Each new cause of a failure is logged.
    """
    outcomes: list[object]
    try:
        # Unlike `results_async`, this keeps the other answers when one replica is slow.
        collect = functools.partial(
            handle.broadcast(method).results, timeout_s=ANSWER_SECONDS, return_exceptions=True
        )
        outcomes = await asyncio.get_running_loop().run_in_executor(_threads, collect)
    except Exception as error:
        outcomes = [error]

    log = _failure_log(handle.deployment_name, method)
    errors = [each for each in outcomes if isinstance(each, Exception) and not isinstance(each, _ABSENCES)]
    answers = {each.id: each for each in outcomes if isinstance(each, answer_type)}
    for failure in errors:
        log.failed(failure)
    if answers and not errors:
        log.succeeded()
    return answers


@functools.cache
def _failure_log(deployment: str, method: str) -> FailureLog:
    return FailureLog(f"Asking the replicas of {deployment} for their {method}")
