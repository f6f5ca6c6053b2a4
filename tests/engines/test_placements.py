"""Every placement, tensor-parallel size and scheduler gives the target's own output."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from types import SimpleNamespace

import pytest

from foredraft import DeployError
from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.protocol import Answer, encode
from tests.support.drafting import ON_GPU, SECRET
from tests.support.models import SMALL_DRAFTER, SMALL_TARGET, Pair
from tests.support.serving import read_trace, total, wait_for

pytestmark = pytest.mark.engine

GREEDY = {"max_tokens": 40, "temperature": 0}
DIGITS = GREEDY | {"structured_outputs": {"regex": "[0-9]{6}"}}


def same_as_plain(lab, engine):
    """Six concurrent requests, most of whose prompts take several chunks. Returns (proposed, accepted)."""
    replies = engine.generate(lab.prompts, **GREEDY)
    assert [reply.token_ids for reply in replies] == lab.expected
    return sum(r.acceptance.proposed for r in replies), sum(r.acceptance.accepted for r in replies)


def streams_as_plain(lab, engine):
    async def tokens(prompt):
        return [token async for chunk in engine.stream(prompt, **GREEDY) for token in chunk.token_ids]

    assert engine.together(map(tokens, lab.prompts)) == lab.expected


@contextlib.contextmanager
def lying_drafter(lies):
    """Answers the first ask on each connection with the next of `lies`, and takes it from the list."""

    def serve():
        while lies:
            with contextlib.closing(Connection(listener.accept()[0])) as connection:
                connection.authenticate(SECRET, "drafter", "node", as_drafter=True)
                ask = connection.receive(60).message
                while not ask.updates:
                    ask = connection.receive(60).message
                connection.socket.send(lies.pop()(ask))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield SimpleNamespace(port=listener.getsockname()[1])


@pytest.mark.parametrize("overlapped", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("placement", "ranks"),
    [("plain", 1), ("colocated", 1), ("colocated", 2), ("disaggregated", 1), ("disaggregated", 2)],
)
def test_greedy_output_is_the_same(lab, drafter, placement, ranks, overlapped):
    with lab.engine(placement, ranks, async_scheduling=overlapped) as engine:
        if placement == "disaggregated":
            engine.use(drafter)
        assert engine.hosted.status().async_scheduling == overlapped
        for _ in ("first", "from the prefix cache"):
            proposed, accepted = same_as_plain(lab, engine)
            assert placement == "plain" or 0.3 < accepted / proposed < 0.95
        (reply,) = engine.generate(lab.prompts[-1:], **GREEDY)
        spans = read_trace(engine.traces, engine.last_trace)
        assert reply.raw["usage"]["prompt_tokens_details"]["cached_tokens"] >= 192
        assert (total(spans, "committed"), total(spans, "accepted")) == (40, reply.acceptance.accepted)
        wait_for(lambda: drafter.status().requests == 0)


def test_remote_proposals_fare_exactly_as_colocated_ones_and_the_drafters_span_joins_the_trace(lab, drafter):
    with lab.engine("colocated") as engine:
        expected = [engine.generate([prompt], **GREEDY)[0].acceptance for prompt in lab.prompts]
    with lab.engine("disaggregated") as engine:
        engine.use(drafter)
        assert [engine.generate([prompt], **GREEDY)[0].acceptance for prompt in lab.prompts] == expected
        spans = read_trace(engine.traces, engine.last_trace)
    drafts = {span.id: span for span in spans if span.name == "draft"}
    remote = [span for span in spans if span.name == "drafter"]
    assert len(remote) == len(drafts) == expected[-1].rounds
    for span in remote:
        draft = drafts[span.parent]
        parts = (span.attributes["queue_ns"], span.attributes["compute_ns"], draft.attributes["transfer_ns"])
        assert draft.start < span.start < span.end < draft.end
        assert min(parts) > 0
        assert sum(parts) <= draft.end - draft.start


@pytest.mark.alone
def test_drafting_ahead_changes_no_proposal_and_no_token_and_shows_in_spans_and_counts(lab, drafter):
    with (
        lab.drafter(overlap=True) as ahead,
        lab.engine(
            "disaggregated", drafter={"overlap": True}, worker_cls="tests.engines.slow.SlowWorker"
        ) as engine,
    ):
        engine.use(drafter)
        expected = [reply.acceptance for reply in engine.generate(lab.prompts[2:4], **GREEDY)]
        engine.use(ahead)
        wait_for(lambda: engine.use(ahead) or not drafter.status().targets)
        replies = engine.generate(lab.prompts[2:4], **GREEDY)
        assert [(r.token_ids, r.acceptance) for r in replies] == list(
            zip(lab.expected[2:4], expected, strict=True)
        )
        (sampled,) = engine.generate(lab.prompts[3:4], max_tokens=40, **lab.seeded)
        assert sampled.token_ids == lab.expected_seeded[3]
        drafts = [span for span in read_trace(engine.traces, engine.last_trace) if span.name == "draft"]
        assert {span.attributes.get("overlap") for span in drafts} == {None, "hit", "miss"}
        counts = ahead.status().overlap
        status = engine.hosted.status()
    assert (status.overlap_hits, status.overlap_misses) == (counts.hits, counts.misses)
    assert counts.hits >= 5


@pytest.mark.parametrize("overlapped", [False, True], ids=["sync", "async"])
def test_preempted_requests_finish_unchanged_and_keep_their_drafts(lab, drafter, overlapped):
    with lab.engine(
        "disaggregated", num_gpu_blocks_override=12, max_model_len=320, async_scheduling=overlapped
    ) as engine:
        engine.use(drafter)
        proposed, accepted = same_as_plain(lab, engine)
        from vllm.v1.metrics.reader import get_metrics_snapshot

        assert sum(m.value for m in get_metrics_snapshot() if m.name == "vllm:num_preemptions") > 0
        assert accepted / proposed > 0.3


def test_a_drafter_that_is_absent_frozen_dead_or_too_small_changes_no_token(lab):
    with lab.engine("disaggregated", 2, drafter={"deadline_ms": 1500}, async_scheduling=True) as engine:
        assert same_as_plain(lab, engine) == (0, 0)
        with lab.drafter() as drafter:
            engine.use(drafter)
            os.kill(drafter.process.pid, signal.SIGSTOP)
            (reply,) = engine.generate(lab.prompts[:1], **GREEDY)
            outcomes = [
                s.attributes["outcome"]
                for s in read_trace(engine.traces, engine.last_trace)
                if s.name == "draft"
            ]
            assert (reply.token_ids, outcomes) == (lab.expected[0], ["timeout"] + ["unavailable"] * 38)
            streams_as_plain(lab, engine)
            os.kill(drafter.process.pid, signal.SIGCONT)
            assert same_as_plain(lab, engine)[1] > 0
        assert same_as_plain(lab, engine) == (0, 0)
        with lab.drafter(num_gpu_blocks_override=6, max_model_len=128) as drafter:
            engine.use(drafter)
            wait_for(lambda: same_as_plain(lab, engine)[1] > 0)
            assert engine.generate(lab.prompts[-1:], **GREEDY)[0].acceptance.proposed == 0


def test_garbage_and_tokens_outside_the_vocabulary_change_no_stream_and_drafting_resumes(lab, drafter):
    lies = [
        lambda ask: b"HTTP/1.1 400 Bad Request\r\n\r\n",
        lambda ask: encode(Answer(ask.serial, [[10**6]] * len(ask.updates), 0, 0)),
    ]
    with lab.engine("disaggregated", drafter={"deadline_ms": 1000}) as engine:
        with lying_drafter(lies) as liar:
            engine.use(liar)
            wait_for(lambda: streams_as_plain(lab, engine) or not lies)
        engine.use(drafter)
        wait_for(lambda: same_as_plain(lab, engine)[1] > 0)


def test_a_cancelled_request_frees_its_state_on_the_drafter(lab, drafter):
    async def cancel_midway():
        request = asyncio.create_task(engine.ask([1], max_tokens=1000))
        await asyncio.to_thread(wait_for, lambda: drafter.status().requests == 1, pause=0.001)
        request.cancel()
        await asyncio.to_thread(wait_for, lambda: drafter.status().kv_blocks_used == 0)

    with lab.engine("disaggregated") as engine:
        engine.use(drafter)
        engine.run(cancel_midway())
        assert engine.hosted.status().committed < 1000


def test_a_real_pair_is_accepted_as_often_remotely_as_colocated(lab):
    pair = Pair(SMALL_TARGET, SMALL_DRAFTER)
    sizes = {"pair": pair, "kv_cache_memory_bytes": "128M", "max_model_len": 256}
    prompts = ["def fibonacci(n):", "The three largest planets are", "To add 17 and 25, first"]

    def measure(engine):
        replies = engine.generate(prompts, **GREEDY)
        accepted = sum(reply.acceptance.accepted for reply in replies)
        rounds = sum(reply.acceptance.rounds for reply in replies)
        return [reply.text for reply in replies], 1 + accepted / rounds

    with lab.engine("colocated", **sizes) as engine:
        texts, colocated = measure(engine)
        digits = engine.generate(prompts, **DIGITS)
    with lab.engine("disaggregated", **sizes) as engine:
        undrafted = engine.generate(prompts, **DIGITS)  # a grammar meets empty draft slots
        with lab.drafter(**sizes) as drafter:
            engine.use(drafter)
            remote = measure(engine)
            drafted = engine.generate(prompts, **DIGITS)
    assert [r.text for r in undrafted] == [r.text for r in drafted] == [r.text for r in digits]
    assert all(reply.text.isdigit() for reply in digits)
    print(f"mean accepted length: {colocated:.3f} colocated, {remote[1]:.3f} disaggregated")
    assert colocated > 2
    assert remote == (texts, pytest.approx(colocated, rel=0.02))


@pytest.mark.skipif(ON_GPU, reason="it is about the CPU platform")
def test_small_bfloat16_layers_load_on_a_cpu_with_amx(lab):
    with lab.engine("colocated", worker_cls="tests.engines.amx.AmxWorker") as engine:
        _, accepted = same_as_plain(lab, engine)
    assert accepted > 0


def test_an_engine_that_cannot_start_names_the_cause(lab):
    cramped = lab.engine("plain", kv_cache_memory_bytes="128K", max_model_len=1024)
    with pytest.raises(DeployError, match=r"(?s)vLLM could not start: ValueError: .*KV cache"), cramped:
        pass
