"""Tell whoever reads the logs when the application is ready, and what stops it."""

import asyncio
import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Sequence

from foredraft.cluster.config.http_options import API_KEY_VARIABLE, key_warnings
from foredraft.deployments.background import FailureLog
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.sharing.lead import is_lead
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.gateway.status import describe_failures, describe_waiting
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.routes import CHAT

_POLL_SECONDS_UNTIL_READY = 0.5
_POLL_SECONDS = 5
_GRACE_SECONDS = 15  # a replica that has a node still takes a moment to report it

logger = logging.getLogger("ray.serve")


class Announcer:
    """A task that announces that the application is ready, and each new problem, if it runs in the lead."""

    def __init__(self, description: Description, overview: Overview, gateway: str) -> None:
        self._description = description
        self._overview = overview
        self._gateway = gateway
        self._waiting_since: dict[str, float] = {}  # by the sentence that describes the wait
        self._known_problems: set[str] = set()

    async def run(self) -> None:
        is_announced = False
        failures = FailureLog("Looking for problems to announce")
        while True:
            with failures.guard():
                application = await self._overview.application()
                if not is_announced and application.can_serve and _is_running(application, self._gateway):
                    is_announced = True
                    if is_lead(application, self._gateway):
                        self._say_ready()
                if is_lead(application, self._gateway):
                    self._warn_of_new_problems(application)
            await asyncio.sleep(_POLL_SECONDS if is_announced else _POLL_SECONDS_UNTIL_READY)

    def _say_ready(self) -> None:
        if not self._description.needs_key:
            for warning in key_warnings(os.environ):
                logger.warning(warning)
        model = self._description.config.model
        if self._overview.last_known.route_prefix is None:
            print(
                f"Foredraft is ready, serving {model} as {self._overview.app_name}, without a route.",
                flush=True,
            )
        else:
            _suggest_a_request(self._overview, [model], self._description.needs_key, fields={})

    def _warn_of_new_problems(self, application: ApplicationDetails) -> None:
        now = time.monotonic()
        waits = describe_waiting(application, self._description.specs)
        self._waiting_since = {wait: self._waiting_since.get(wait, now) for wait in waits}

        problems = set(describe_failures(application))
        for wait, since in self._waiting_since.items():
            if now - since > _GRACE_SECONDS:
                problems.add(f"{wait}; `foredraft plan` shows what fits.")
        for problem in sorted(problems - self._known_problems):
            logger.warning(problem)
        self._known_problems = problems


async def announce_door(
    overview: Overview, gateway: str, ready_names: Callable[[], Sequence[str]], needs_key: bool
) -> None:
    """Say where a door listens, once it has a model that is ready. Only one of its gateways speaks."""
    while not ready_names() or not _is_running(await overview.application(), gateway):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS_UNTIL_READY)
    names = ready_names()
    if names and is_lead(overview.last_known, gateway):
        _suggest_a_request(overview, names, needs_key, fields={"model": names[0]})


def _is_running(application: ApplicationDetails, gateway: str) -> bool:
    return any(replica.replica_id == gateway for replica in application.deployment(GATEWAY).running)


def _suggest_a_request(
    overview: Overview, names: Sequence[str], needs_key: bool, fields: dict[str, str]
) -> None:
    if overview.http.listens_beyond_loopback and not needs_key:
        logger.warning(
            "The API is open to other machines and needs no key. Set %s in the nodes' environment.",
            API_KEY_VARIABLE,
        )
    prefix = overview.last_known.route_prefix or ""
    url = overview.http.url + prefix.rstrip("/")
    key_option = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if needs_key else ""
    question = {"role": "user", "content": "Why is the sky blue?"}
    body = json.dumps({**fields, "messages": [question], "max_tokens": 64, "temperature": 0})
    print(
        f"Foredraft is ready at {url}/v1, serving {', '.join(names)}. Try:\n"
        f"  curl {url}{CHAT}{key_option} -H 'Content-Type: application/json' -d {shlex.quote(body)}",
        flush=True,
    )
