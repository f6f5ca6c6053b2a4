"""Carry one request to its end: the whole reply or a clear error, whatever becomes of its target."""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from foredraft.deployments.gateway.continuation import DONE, DivergedError, Transcript, can_continue, event
from foredraft.deployments.messages import Body, Call, Head, Part, RefusalError, error_body

Send = Callable[[Call], AsyncGenerator[Part]]  # to some target; raises if that one is lost
_ATTEMPTS = 3  # a request that is itself the cause of a loss must not go through the whole pool

logger = logging.getLogger("ray.serve")


async def deliver(
    call: Call, request: Mapping[str, Any], send: Send, trace_id: str
) -> AsyncGenerator[Head | bytes]:
    transcript, traced, began = Transcript(), {"x-trace-id": trace_id}, False
    continues = can_continue(request)
    failure = RefusalError(503, "Its target failed several times before it finished the reply.")
    for _ in range(_ATTEMPTS):
        head, whole, data = Head(0, {}), list[bytes](), b""
        try:
            async with aclosing(send(replace(call, resume=tuple(transcript.tokens)))) as parts:
                async for part in parts:
                    if isinstance(part, Head):
                        head = Head(part.status, part.headers | traced)
                    elif isinstance(part, Body) and not head.is_event_stream:
                        whole.append(part.data)
                    elif isinstance(part, Body):
                        data = transcript.forward(part.data) if continues else part.data
                        transcript.tokens += part.tokens
                        transcript.prompt_tokens = part.prompt_tokens
                        if not began:  # held until here, so that an earlier failure gets a status of its own
                            began = True
                            yield head
                        if data:
                            yield data
            if head.is_event_stream:
                if data.endswith(DONE):
                    return
                raise ConnectionError("the stream stopped short")
            if not began:
                yield head
                yield b"".join(whole)
                return
            cause = msgspec.json.decode(b"".join(whole))["error"]["message"]
            failure = RefusalError(503, f"The target failed, and the next one refused to continue: {cause}")
            break
        except RefusalError as refusal:
            failure = refusal
            break
        except DivergedError:
            failure = RefusalError(
                503, "The target failed, and the next one could not continue the same text."
            )
            break
        except Exception as error:
            logger.warning("Trace %s lost its target: %s", trace_id, type(error).__name__)
        if transcript.finished:
            yield b"" if transcript.done else transcript.ending(request)
            return
        if began and not continues:
            failure = RefusalError(
                503, "The target failed, and only a stream of one plain text can continue elsewhere."
            )
            break
        if began:
            transcript.restart()
    if began:
        yield event(error_body(failure.status, str(failure))) + DONE
    else:
        yield Head(failure.status, {"content-type": "application/json", **failure.headers, **traced})
        yield msgspec.json.encode(error_body(failure.status, str(failure)))
