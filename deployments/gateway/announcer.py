"""Tell whoever reads the logs when the application is ready, and what stops it."""

import asyncio
import json
import logging
import time
from collections.abc import Sequence

from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.background import FailureLog
from foredraft.deployments.gateway.http import API_KEY_VARIABLE
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.status import describe_failures, describe_waiting
from foredraft.deployments.routes import CHAT

_POLL_SECONDS_UNTIL_READY = 0.5
_POLL_SECONDS = 5
_GRACE_SECONDS = 15  # a replica that has a node still takes a moment to report it

logger = logging.getLogger("ray.serve")


class Announcer:
    """A task of the gateway that says once that the application is ready, and warns of each new problem."""

    def __init__(
        self, model: str, specs: Sequence[DeploymentSpec], overview: Overview, needs_key: bool
    ) -> None:
        self._model = model
        self._specs = specs
        self._overview = overview
        self._needs_key = needs_key
        self._waiting_since: dict[str, float] = {}  # by the sentence that describes the wait
        self._known_problems: set[str] = set()

    async def run(self) -> None:
        is_announced = False
        failures = FailureLog("Looking for problems to announce")
        while True:
            with failures.guard():
                application = await self._overview.application()
                if not is_announced and application.can_serve:
                    is_announced = True
                    self._say_ready(application)
                self._warn_of_new_problems(application)
            await asyncio.sleep(_POLL_SECONDS if is_announced else _POLL_SECONDS_UNTIL_READY)

    def _say_ready(self, application: ApplicationDetails) -> None:
        http = self._overview.http
        if http.listens_beyond_loopback and not self._needs_key:
            logger.warning(
                "The API is open to other machines and needs no key. Set %s in the nodes' environment.",
                API_KEY_VARIABLE,
            )
        prefix = application.route_prefix or ""
        url = http.url + prefix.rstrip("/")
        key_option = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if self._needs_key else ""
        question = {"role": "user", "content": "Why is the sky blue?"}
        body = json.dumps({"messages": [question], "max_tokens": 64, "temperature": 0})
        print(
            f"Foredraft is ready at {url}/v1, serving {self._model}. Try:\n"
            f"  curl {url}{CHAT}{key_option} -H 'Content-Type: application/json' -d '{body}'",
            flush=True,
        )

    def _warn_of_new_problems(self, application: ApplicationDetails) -> None:
        now = time.monotonic()
        waits = describe_waiting(application, self._specs)
        self._waiting_since = {wait: self._waiting_since.get(wait, now) for wait in waits}

        problems = set(describe_failures(application))
        for wait, since in self._waiting_since.items():
            if now - since > _GRACE_SECONDS:
                problems.add(f"{wait}; `foredraft plan` shows what fits.")
        for problem in sorted(problems - self._known_problems):
            logger.warning(problem)
        self._known_problems = problems
