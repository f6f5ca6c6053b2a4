"""How the client reads results and errors."""

import pickle

import pytest

import foredraft
from foredraft import TokenLogprob, ToolCall, ToolCallDelta, TopLogprob
from tests.unit.api.server import TRACE_ID, event, whole

CHAT = [{"role": "user", "content": "Weather?"}]
CHAT_LOGPROBS = {
    "content": [
        {
            "token": "é",
            "logprob": -2.0,
            "bytes": [195, 169],
            "top_logprobs": [
                {"token": "é", "logprob": -2.0, "bytes": [195, 169]},
                {"token": "e", "logprob": -0.5, "bytes": None},
            ],
        }
    ]
}
READ_LOGPROBS = [
    TokenLogprob("é", -2.0, [TopLogprob("e", -0.5), TopLogprob("é", -2.0, "é".encode())], "é".encode())
]


def test_a_chat_has_its_tool_calls_reasoning_and_logprobs(server, client):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
        {"id": "2", "type": "function", "function": {"name": "time", "arguments": "{}"}},
    ]
    message = {"content": None, "reasoning": "Look it up.", "tool_calls": calls}
    server.answer = lambda exchange: exchange.reply(whole(message=message, logprobs=CHAT_LOGPROBS))
    reply = client.chat(CHAT)
    assert reply.tool_calls == [ToolCall("1", "weather", '{"city": "Oslo"}'), ToolCall("2", "time", "{}")]
    assert (reply.text, reply.reasoning, reply.logprobs) == ("", "Look it up.", READ_LOGPROBS)


def test_a_completions_logprobs_have_the_same_shape_as_a_chats(server, client):
    logprobs = {
        "tokens": ["A", "b"],
        "token_logprobs": [None, -3],
        "top_logprobs": [None, {"b": -3, "c": -1}],
    }
    server.answer = lambda exchange: exchange.reply(whole(text="Ab", logprobs=logprobs))
    second = TokenLogprob("b", -3, [TopLogprob("c", -1), TopLogprob("b", -3)])
    assert client.generate("A", echo=True).logprobs == [TokenLogprob("A", None), second]


def test_a_chunk_without_text_is_kept_unless_it_holds_nothing(server, client):
    def calling(index, call_id=None, **function):
        return event(delta={"tool_calls": [{"index": index, "id": call_id, "function": function}]})

    server.answer = lambda exchange: exchange.stream(
        event(delta={"role": "assistant", "content": ""}),
        event(delta={"reasoning": "Hm."}),
        event(delta={}, logprobs=CHAT_LOGPROBS),
        calling(0, "1", name="weather"),
        calling(1, "2", name="time", arguments="{}"),
        calling(0, arguments='{"city": '),
        calling(0, arguments='"Oslo"}'),
        event(delta={}, finish_reason="tool_calls"),
    )
    thought, scored, *calls, last = client.stream(CHAT)
    assert (thought.reasoning, scored.logprobs, last.finish_reason) == ("Hm.", READ_LOGPROBS, "tool_calls")
    assert calls[0].tool_calls == [ToolCallDelta(0, "1", "weather")]
    joined = ToolCall.from_deltas(delta for chunk in calls for delta in chunk.tool_calls)
    assert joined == [ToolCall("1", "weather", '{"city": "Oslo"}'), ToolCall("2", "time", "{}")]


def test_a_stream_without_a_usage_event_still_has_its_last_chunk(server, client):
    def answer(exchange):
        exchange.begin_stream()
        exchange.send_events(event(text="a", finish_reason="stop"), "[DONE]")

    server.answer = answer
    (chunk,) = client.stream("Hi", extra_body={"stream_options": None})
    assert (chunk.text, chunk.acceptance) == ("a", None)


@pytest.mark.parametrize(
    ("ending", "message"),
    [([], "ended before"), ([{"error": {"message": "target lost", "code": 503}}, "[DONE]"], "target lost")],
)
def test_a_stream_that_breaks_gives_its_chunks_and_then_raises(server, client, ending, message):
    def answer(exchange):
        exchange.begin_stream()
        exchange.send_events(event(text="a"), *ending)

    server.answer = answer
    stream = client.stream("Hi")
    assert next(stream).text == "a"
    with pytest.raises(foredraft.UnavailableError, match=message) as raised:
        next(stream)
    assert (raised.value.status, raised.value.trace_id) == (503, TRACE_ID)


CALLS = {
    "generate": lambda client: client.generate("Hi"),
    "stream": lambda client: list(client.stream("Hi")),
    "models": lambda client: client.models(),
    "status": lambda client: client.status(),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_answer_that_is_not_the_gateways_is_a_clear_error(server, client, call):
    for status, body, kind, message in [
        (404, b"Path '/x' not found.", foredraft.UnavailableError, "route prefix.*Path '/x' not found"),
        (500, b"Internal Server Error", foredraft.UnavailableError, "gateway did not answer.*500"),
        (503, b"", foredraft.UnavailableError, "gateway did not answer.*503"),
        (503, b'{"detail": "draining"}', foredraft.UnavailableError, "draining"),
        (408, b"Request timed out", foredraft.TimedOutError, "gave up waiting"),
        (413, b"<html>Too large \xff</html>", foredraft.RequestError, "Too large"),
        (200, b"<html>Dashboard</html>", foredraft.UnavailableError, "not Foredraft's"),
        (200, b"[]", foredraft.UnavailableError, "not Foredraft's"),
    ]:
        server.answer = lambda exchange, body=body, status=status: exchange.reply(body, status)
        with pytest.raises(kind, match=message):
            CALLS[call](client)


def test_json_of_another_shape_is_a_clear_error(server, client):
    server.answer = lambda exchange: exchange.reply({"choices": []})
    with pytest.raises(foredraft.UnavailableError, match="OpenAI's shape"):
        client.generate("Hi")


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("Wed, 21 Oct 2026 07:28:00 GMT", 1), ("nan", 1)])
def test_a_full_queue_says_when_to_try_again(server, client, header, seconds):
    server.answer = lambda exchange: exchange.refuse(429, {"Retry-After": header})
    with pytest.raises(foredraft.OverloadedError) as raised:
        client.generate("Hi")
    assert raised.value.retry_after == seconds


def test_a_timeout_survives_pickling():
    error = pickle.loads(pickle.dumps(foredraft.TimedOutError("too slow", 504, TRACE_ID)))
    assert (str(error), error.status, error.trace_id) == ("too slow", 504, TRACE_ID)
