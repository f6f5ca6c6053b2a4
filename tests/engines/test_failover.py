"""A stream that is cut at any point goes on to the very reply that it would have been."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import psutil
import pytest

from foredraft.deployments.gateway.continuation import can_continue
from foredraft.deployments.messages import Body
from foredraft.telemetry.context import start_trace
from tests.support.serving import streamed_text

pytestmark = pytest.mark.engine

STREAM = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "return_token_ids": True,
    "max_tokens": 48,
}
SAMPLED = {"temperature": 2, "seed": 1, "frequency_penalty": 1.5}


def losing(engine, *cuts):
    """Reaches the engine, but loses each attempt after so many of its events."""
    cuts = list(cuts)

    async def send(call):
        left = cuts.pop(0) if cuts else -1
        async with aclosing(engine.hosted.handle(call, start_trace({}, 0))) as parts:
            async for part in parts:
                if not left:
                    raise ConnectionError
                if (
                    isinstance(part, Body)
                    and (events := part.data.split(b"\n\n")[:-1])
                    and len(events) > left > 0
                ):
                    if b'"finish_reason":"' in b"".join(events[left:]):  # its tokens go only with that event
                        raise ConnectionError
                    part = Body(b"\n\n".join([*events[:left], b""]), part.tokens, part.prompt_tokens)
                left -= part.data.count(b"\n\n") if isinstance(part, Body) and left > 0 else 0
                yield part

    return send


def gist(status, events):
    assert status == 200, events
    assert "error" not in events[-1], events[-3:]
    choices = [choice for event in events for choice in event["choices"]]
    usage = events[-1]["usage"]
    assert len({event["id"] for event in events}) == 1
    return (
        streamed_text(events),
        [token for choice in choices for token in choice.get("token_ids") or ()],
        [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        sum("role" in choice.get("delta", {}) for choice in choices),
        (usage["prompt_tokens"], usage["completion_tokens"]),
    )


@pytest.mark.parametrize(
    ("placement", "asked"),
    [
        ("colocated", {"prompt": "Hello"}),
        ("disaggregated", {"messages": [{"role": "user", "content": "Hello"}]}),
    ],
)
def test_a_cut_stream_continues_with_nothing_lost_doubled_or_changed(lab, drafter, placement, asked):
    with lab.engine(placement, async_scheduling=True) as engine:
        if placement == "disaggregated":
            engine.use(drafter)
        body = asked | STREAM | SAMPLED
        text = gist(*engine.run(engine.post(body)))[0]
        assert any(ord(each) > 127 and each != "\ufffd" for each in text)  # a character of several tokens
        for each in (body, body | {"stop": [text[-12:-9]]}):
            whole, cuts = (
                gist(*engine.run(engine.post(each))),
                [(cut,) for cut in range(50)] + [(5, 1), (9, 7)],
            )
            replies = engine.together(engine.post(each, losing(engine, *cut)) for cut in cuts)
            for cut, reply in zip(cuts, replies, strict=True):
                assert gist(*reply) == whole, cut

        for body, cuts in (
            (STREAM | {"n": 2}, (3,)),
            (STREAM | {"logprobs": 1}, (1,)),
            (STREAM, (1, 1, 1)),
        ):
            _, events = engine.run(
                engine.post(
                    {"prompt": "Hello"} | body,
                    losing(engine, *cuts),
                )
            )
            assert events[-1]["error"]["code"] == 503
        assert (
            engine.run(engine.post({"prompt": "Hello", "n": 2}, losing(engine, 0, 0)))[0] == 200
        )  # not yet begun
        assert engine.run(engine.post({"prompt": "Hello"}, losing(engine, 0, 0, 0)))[0] == 503


def test_a_stream_too_long_for_the_next_target_ends_in_an_error_and_harms_no_engine(lab):
    with lab.engine("plain", max_model_len=64) as engine:

        def send(call):
            if call.resume:
                return engine.hosted.handle(replace(call, resume=[1] * 100), start_trace({}, 0))
            return losing(engine, 3)(call)

        _, events = engine.run(engine.post({"prompt": "Hello", "stream": True, "max_tokens": None}, send))
        assert (events[-1]["error"]["code"], "too short" in events[-1]["error"]["message"]) == (503, True)
        assert engine.generate(["Hello"], max_tokens=3)[0].completion_tokens == 3


def test_tools_and_grammars_are_not_continued():
    assert can_continue({"prompt": [1, 2], "n": 1, "logprobs": False, "response_format": {"type": "text"}})
    for state in (
        {"tools": [{}]},
        {"structured_outputs": {"regex": "a"}},
        {"response_format": {"type": "json_object"}},
    ):
        assert not can_continue(state)


def test_the_loss_of_one_rank_is_the_loss_of_the_target_and_no_short_reply(lab):
    async def kill_midway():
        reply = asyncio.create_task(engine.post({"prompt": "Hello", **STREAM, "max_tokens": 1000}))
        while engine.hosted.status().committed < 5:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        next(p for p in psutil.Process().children(recursive=True) if "TP1" in " ".join(p.cmdline())).kill()
        return await reply

    with lab.engine("plain", 2) as engine:
        _, events = engine.run(kill_midway())
    assert "failed several times" in events[-1]["error"]["message"]
    assert not any(choice["finish_reason"] for event in events[:-1] for choice in event["choices"])
