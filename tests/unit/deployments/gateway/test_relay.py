"""What a client gets when targets are lost. Scripts stand in for them here; `tests/engines` has real ones."""

import asyncio
import json

import pytest

from foredraft import OverloadedError
from foredraft.deployments.events import DONE_EVENT, encode_event
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.messages import Body, Call, Head, RefusalError
from foredraft.deployments.routes import COMPLETIONS, MESSAGES, RESPONSES
from foredraft.replies import Reply
from tests.support.serving import read_events, read_named_events, streamed_text

STREAM = Head(200, {"content-type": "text/event-stream"})
DONE = Body(DONE_EVENT)
LOSS = ConnectionError()
KEEP_ALIVE = Body(b": keep-alive\n\n")


def chunk(reply_id, text, tokens=(), finish_reason=None):
    event = {"id": reply_id, "choices": [{"text": text, "finish_reason": finish_reason}]}
    return Body(encode_event(event), tokens, prompt_tokens=3)


def named(kind, tokens=(), **fields):
    """An event of the Responses API or of Anthropic's."""
    return Body(f"event: {kind}\n".encode() + encode_event({"type": kind, **fields}), tokens)


def relay(request, *scripts, path=COMPLETIONS):
    """The parts that a client gets, and each target's call. A script is one target's parts and errors."""
    calls = []

    async def send(call):
        script = scripts[len(calls)]
        calls.append(call)
        for step in script:
            if isinstance(step, Exception):
                raise step
            yield step

    async def collect():
        return [part async for part in deliver(Call(path), request, send, "trace")]

    return asyncio.run(collect()), calls


def events_of(parts):
    head, *body = parts
    assert head.is_event_stream
    return read_events(b"".join(body))


def test_an_unbroken_stream_is_passed_on_byte_for_byte():
    pieces = [Body(b": a comment\n\n"), chunk("a", "Hi", finish_reason="stop"), DONE]
    (head, *body), _ = relay({}, [STREAM, *pieces])
    assert head.headers["x-trace-id"] == "trace"
    assert body == [piece.data for piece in pieces]


def test_a_stream_goes_on_under_its_first_id_without_what_the_client_has():
    first = [STREAM, chunk("a", "One t", [1, 2]), LOSS]
    second = [STREAM, chunk("b", "One"), chunk("b", " two", [3]), chunk("b", "", finish_reason="stop"), DONE]
    parts, calls = relay({}, first, second)
    events = events_of(parts)
    assert [event["choices"][0]["text"] for event in events] == ["One t", "wo", ""]
    assert {event["id"] for event in events} == {"a"}
    assert [call.resume for call in calls] == [(), (1, 2)]


@pytest.mark.parametrize("again", [chunk("b", "Other"), chunk("b", "On", finish_reason="stop")])
def test_a_target_that_says_something_else_or_less_ends_the_stream_in_an_error(again):
    parts, _ = relay({}, [STREAM, chunk("a", "One"), LOSS], [STREAM, again, DONE])
    events = events_of(parts)
    assert streamed_text(events) == "One"
    assert "could not continue the same text" in events[-1]["error"]["message"]


def test_a_target_lost_after_the_last_token_leaves_the_gateway_to_send_the_usage():
    request = {"stream_options": {"include_usage": True}}
    parts, calls = relay(request, [STREAM, chunk("a", "Hi", [1, 2], finish_reason="stop"), LOSS])
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    assert events_of(parts)[-1] == {"id": "a", "choices": [], "usage": usage}
    assert len(calls) == 1


def test_a_stream_of_several_choices_is_not_continued():
    parts, calls = relay({"n": 2}, [STREAM, chunk("a", "One"), LOSS])
    assert "one plain text" in events_of(parts)[-1]["error"]["message"]
    assert len(calls) == 1


def test_a_request_that_loses_three_targets_gets_a_503():
    (head, body), calls = relay({}, [LOSS], [STREAM, LOSS], [LOSS])
    assert (head.status, len(calls)) == (503, 3)
    assert "failed several times" in json.loads(body)["error"]["message"]


def test_a_full_queue_reaches_the_python_client_with_its_delay():
    parts, _ = relay({}, [RefusalError(429, "The queue is full.", retry_seconds=7)])
    reply = Reply()
    for part in parts:
        reply.feed(part)
    with pytest.raises(OverloadedError) as caught:
        reply.generation()
    assert (caught.value.retry_after, caught.value.trace_id) == (7, "trace")


@pytest.mark.parametrize("after", [[], [LOSS]], ids=["whole", "lost after its end"])
@pytest.mark.parametrize(
    ("path", "last"),
    [
        (RESPONSES, "response.completed"),
        (RESPONSES, "response.incomplete"),
        (RESPONSES, "error"),
        (MESSAGES, "message_stop"),
        (MESSAGES, "error"),
    ],
)
def test_a_stream_that_ends_as_its_dialect_does_is_whole(path, last, after):
    piece = Body(named("delta").data + named(last).data)
    (_, *body), calls = relay({}, [STREAM, piece, *after], path=path)
    assert (body, len(calls)) == ([piece.data], 1)


@pytest.mark.parametrize("after", [[], [LOSS]], ids=["stops short", "lost"])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_of_another_dialect_is_retried_only_until_it_begins(path, after):
    begun = [STREAM, named("delta", [1], sequence_number=0), *after]
    (head, *body), calls = relay({}, [STREAM, LOSS], begun, path=path)
    events = read_named_events(b"".join(body))
    assert (head.status, len(calls)) == (200, 2)
    assert [event["type"] for event in events] == ["delta", "error"]
    assert "Send the request again" in events[-1]["error"]["message"]


def test_a_refusal_on_an_anthropic_route_has_anthropics_shape():
    (head, body), _ = relay({}, [RefusalError(429, "Full.", retry_seconds=7)], path=MESSAGES)
    assert (head.status, head.headers["retry-after"]) == (429, "7")
    assert json.loads(body) == {"type": "error", "error": {"type": "rate_limit_error", "message": "Full."}}


@pytest.mark.parametrize(("request_fields", "resume"), [({}, (1,)), ({"n": 2}, ())])
def test_a_stream_that_has_only_been_kept_alive_is_sent_again_whole(request_fields, resume):
    opening = Body(encode_event({"choices": [{"delta": {"role": "assistant"}}]}))
    first = [STREAM, Body(KEEP_ALIVE.data, tokens=[1]), LOSS]
    second = [STREAM, KEEP_ALIVE, opening, DONE]
    (_, *body), calls = relay(request_fields, first, second)
    assert body == [KEEP_ALIVE.data, KEEP_ALIVE.data, opening.data, DONE.data]
    assert calls[1].resume == resume


def test_a_continued_stream_is_kept_alive_while_the_next_target_catches_up():
    second = [STREAM, KEEP_ALIVE, chunk("b", "One two", finish_reason="stop"), DONE]
    (_, *body), _ = relay({}, [STREAM, chunk("a", "One"), LOSS], second)
    assert body.pop(1) == KEEP_ALIVE.data
    assert streamed_text(read_events(b"".join(body))) == "One two"
