"""The probe: a request for one token, by which a target proves that one of its engines takes steps."""

import asyncio
import contextvars
import secrets

import msgspec
from starlette.types import ASGIApp

from foredraft.deployments.messages import Call, Head
from foredraft.deployments.routes import COMPLETIONS
from foredraft.deployments.target.asgi import call_app
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.gathered import RequestTrace

_PROBE_ID = f"probe-{secrets.token_hex(8)}"  # vLLM puts it in the id of the sequence
_ENGINE_HEADER = "x-data-parallel-rank"


async def probe(app: ASGIApp, engine: int) -> None:
    """Have one data-parallel engine behind vLLM's app take a step. Raises `ConnectionError` if it refuses."""
    from foredraft.engine.launch.frontend import Serving, current_request  # imports vLLM

    fields = {"prompt": [0], "max_tokens": 1, "temperature": 0, "request_id": f"{_PROBE_ID}-{engine}"}
    call = Call(COMPLETIONS, msgspec.json.encode(fields), {_ENGINE_HEADER: str(engine)})
    unsampled = RequestTrace(start_trace({}, 0), attributes={})
    variables = contextvars.copy_context()
    variables.run(current_request.set, Serving(unsampled, on_sequence=lambda sequence: None))

    head, *body = [piece async for piece in call_app(app, call, variables, asyncio.Queue(), pause=lambda: 0)]
    if isinstance(head, Head) and head.status != 200:
        raise ConnectionError(f"a request for one token failed: {body!r}")


def is_only_a_probe(step: Step) -> bool:
    """Return whether a step did nothing but answer a probe, and so says nothing of the traffic."""
    return len(step.rounds) == 1 and _PROBE_ID in step.rounds[0].request
