"""A target whose real engine stops taking steps: frozen by a signal, in a long step, or wedged."""

import asyncio
import contextlib
import time
from dataclasses import replace

import psutil
import pytest

from foredraft.cluster.errors import DeployError
from foredraft.deployments.messages import Body, Head
from foredraft.deployments.routes import COMPLETIONS
from foredraft.deployments.target import hosted_target
from foredraft.replies import make_call
from foredraft.telemetry.context import start_trace
from tests.support.drafting import ON_GPU
from tests.support.processes import frozen, is_alive
from tests.support.serving import read_trace, streamed_text, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]

STALL_S = 1
PATIENCE_SECONDS = 60
STALLING_WORKER = "tests.engines.stalling.StallingWorker"
LONG_PROMPT = list(range(40))
LONG_STREAM = {"prompt": "Hello", "max_tokens": 300, "temperature": 0, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def shared(lab):
    with lab.engine("colocated", worker_cls=STALLING_WORKER, async_scheduling=True) as engine:
        engine.generate([LONG_PROMPT, "Hello"], max_tokens=8)  # the first requests are slow
        yield engine


@pytest.fixture
def engine(shared):
    shared.reconfigure(limits={"stall_s": STALL_S})
    yield shared
    shared.call("lengthen_steps", 1000, 0, False)


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def send_once(engine, prompt="Hello", headers=None, **options):
    """One attempt at a request, as the target sees it. Returns its status."""
    call = make_call(COMPLETIONS, {"prompt": prompt}, {"max_tokens": 4, **options})
    async with asyncio.timeout(PATIENCE_SECONDS):
        parts = engine.hosted.handle(replace(call, headers=headers or {}), start_trace({}, 0))
        (head,) = [part async for part in parts if isinstance(part, Head)]
    return head.status


def as_the_only_target(engine, losses, on_attempt=lambda parts: parts):
    """A stand-in for a gateway's router, which waits while its only target is stalled."""
    context = start_trace({}, 0)

    async def send(call):
        await until(lambda: not engine.hosted.is_stalled)
        try:
            async with contextlib.aclosing(on_attempt(engine.hosted.handle(call, context))) as parts:
                async for part in parts:
                    yield part
        except ConnectionError as error:
            losses.append(str(error))
            raise

    return send


async def fails_its_health_check(engine):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            await engine.hosted.check_health()
            await asyncio.sleep(0.02)


def test_a_frozen_engine_gives_up_its_stream_and_takes_it_back_once_it_thaws(engine):
    (core,) = engine.processes()
    _, expected = engine.run(engine.post(LONG_STREAM))
    losses = []

    async def freeze_the_first_attempt(parts):
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield part
                if isinstance(part, Body) and not losses:
                    core.suspend()

    async def scenario():
        send = as_the_only_target(engine, losses, freeze_the_first_attempt)
        reply = asyncio.create_task(engine.post(LONG_STREAM, send))
        try:
            await until(lambda: losses)
            assert engine.hosted.status().stalled
            assert engine.hosted.ongoing == 0  # so a drain would end
            with pytest.raises(ConnectionError, match="taken no step"):
                await send_once(engine)
            await engine.hosted.check_health()
        finally:
            core.resume()
        return await reply

    _, events = engine.run(scenario())
    assert len(losses) == 1
    assert streamed_text(events) == streamed_text(expected)
    engine.run(until(lambda: engine.hosted.engine.get_num_unfinished_requests() == 0))
    wait_for(lambda: engine.call("count_requests") == 0)


def test_an_idle_frozen_engine_is_found_though_its_client_gives_up_and_a_probe_finds_it_again(engine):
    (core,) = engine.processes()

    async def scenario():
        with frozen(core):
            await asyncio.sleep(1.5 * STALL_S)
            assert not engine.hosted.is_stalled  # it has no work
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(send_once(engine), STALL_S / 3)
            await until(lambda: engine.hosted.is_stalled)
        await until(lambda: not engine.hosted.is_stalled)

    engine.run(scenario())
    assert engine.generate(["Hello"], max_tokens=3)[0].completion_tokens == 3


def test_a_replica_that_was_frozen_together_with_its_engine_loses_no_request(engine):
    (core,) = engine.processes()

    async def scenario():
        with frozen(core):
            reply = asyncio.create_task(send_once(engine))
            await asyncio.sleep(STALL_S / 4)
            time.sleep(2.2 * STALL_S)  # noqa: ASYNC251  # to the event loop, this is a freeze
            await asyncio.sleep(0.05)
            assert not engine.hosted.is_stalled
        return await reply

    assert engine.run(scenario()) == 200


@pytest.mark.skipif(ON_GPU, reason="there, a rank's own CPU time is no sign of work")
def test_a_prefill_that_computes_for_several_times_the_limit_keeps_its_request_and_its_target(engine):
    engine.call("lengthen_steps", len(LONG_PROMPT), 3 * STALL_S, True)

    async def scenario():
        reply = asyncio.create_task(send_once(engine, LONG_PROMPT, cache_salt="computes"))
        await until(lambda: engine.hosted.is_stalled)
        return await reply

    assert engine.run(scenario()) == 200
    engine.run(until(lambda: not engine.hosted.is_stalled))
    engine.run(engine.hosted.check_health())


def test_a_long_step_that_shows_no_work_is_moved_once_and_then_finishes_on_the_only_target(engine):
    engine.call("lengthen_steps", len(LONG_PROMPT), 2 * STALL_S, False)
    losses = []
    # With `prompt_logprobs`, the prefix cache cannot shorten the second attempt.
    body = {"prompt": LONG_PROMPT, "max_tokens": 4, "prompt_logprobs": 0}
    status, _ = engine.run(engine.post(body, as_the_only_target(engine, losses)))
    assert status == 200
    assert len(losses) == 1
    engine.run(until(lambda: not engine.hosted.is_stalled))


def test_an_engine_that_has_nothing_to_run_answers_its_probes_which_count_for_nothing(engine):
    engine.wait_for_records(engine.generate(["Hello"], max_tokens=1))  # those of earlier requests come first
    before = engine.hosted.status().committed

    async def scenario():
        # A stand-in for work that needs no step, such as the compiling of a grammar.
        waiting = asyncio.create_task(engine.hosted.watcher.wait_for(asyncio.sleep(2 * STALL_S)))
        while not waiting.done():
            assert not engine.hosted.is_stalled
            await asyncio.sleep(0.02)

    steps_before = dict(engine.hosted._reader.latest_steps)
    engine.run(scenario())
    assert engine.hosted._reader.latest_steps != steps_before
    assert engine.hosted.status().committed == before


def traced_attributes(engine):
    engine.generate(["Hello"], max_tokens=20, temperature=0, ignore_eos=True)
    return [span.attributes for span in read_trace(engine.traces, engine.last_trace)]


def test_text_is_captured_from_when_it_is_turned_on_even_if_the_engine_is_frozen_then(engine, monkeypatch):
    monkeypatch.setattr(hosted_target, "_RECONFIGURE_SECONDS", 0.1)
    (core,) = engine.processes()
    assert "outputs" not in traced_attributes(engine)[0]

    with frozen(core):
        engine.reconfigure(tracing={"capture_text": True})
    request, *spans = traced_attributes(engine)
    assert request["outputs"]
    assert any(attributes.get("rejected_tokens") for attributes in spans)  # these come from the worker

    engine.reconfigure(tracing={"capture_text": False})
    assert not any({"outputs", "rejected_tokens"} & set(each) for each in traced_attributes(engine))


def test_a_new_slo_changes_the_capacity(engine):
    def limit():
        engine.hosted.steering.measure(ongoing=0, startup_seconds=0)
        return engine.hosted.status().capacity.limit

    engine.reconfigure(slo={"ttft_ms": 1e-3, "tpot_ms": 1e-3})
    assert limit() == "unreachable"
    engine.reconfigure(slo={"ttft_ms": 1e9, "tpot_ms": 1e9})
    assert limit() != "unreachable"


def test_a_step_loop_that_turns_and_schedules_nothing_is_hung(shared):
    """This ends the shared engine, so it is the last test to use it."""
    shared.reconfigure(limits={"stall_s": STALL_S})
    shared.call("wedge_scheduler")
    with pytest.raises(ConnectionError, match="none is under way"):
        shared.run(send_once(shared))
    with pytest.raises(ConnectionError, match="none is under way"):
        shared.run(fails_its_health_check(shared))
    shared.reconfigure(tracing={"capture_text": True})  # which a lost engine does not fail


def test_one_frozen_rank_of_two_hangs_the_target_and_no_process_is_left(lab):
    with lab.engine("plain", 2) as engine:
        engine.reconfigure(limits={"stall_s": STALL_S})
        processes = engine.processes()
        (rank,) = [process for process in processes if "TP1" in " ".join(process.cmdline())]
        with frozen(rank):
            with pytest.raises(ConnectionError, match="taken no step"):
                engine.run(send_once(engine))
            with pytest.raises(ConnectionError, match="taken no step"):
                engine.run(engine.hosted.watcher.wait_for(engine.hosted.engine.is_paused()))
            with pytest.raises(ConnectionError, match="none is under way"):
                engine.run(engine.hosted.check_health())
            wait_for(lambda: not any(map(is_alive, processes)))


@pytest.mark.skipif(ON_GPU, reason="it would need two GPUs")
def test_one_frozen_data_parallel_engine_stalls_the_target_and_an_idle_one_does_not(lab):
    on_the_first = {"x-data-parallel-rank": "0"}

    async def keep_the_first_busy():
        while True:
            await send_once(engine, headers=on_the_first, max_tokens=50, ignore_eos=True)

    with contextlib.ExitStack() as thaw:
        with lab.engine(
            "plain", data_parallel_size=2, worker_cls="tests.engines.seeded.SeededWorker"
        ) as engine:
            engine.reconfigure(limits={"stall_s": STALL_S})
            _, second = map(psutil.Process, hosted_target.engine_core_pids(engine.hosted.engine))
            with pytest.raises(TimeoutError):
                engine.run(asyncio.wait_for(keep_the_first_busy(), 2 * STALL_S))

            thaw.enter_context(frozen(second))
            with pytest.raises(ConnectionError, match="taken no step"):
                engine.run(asyncio.wait_for(keep_the_first_busy(), PATIENCE_SECONDS))
            assert is_alive(second)
        wait_for(lambda: not is_alive(second))  # closing the target has seen to that


def test_a_start_whose_engine_freezes_before_its_first_step_fails(lab, monkeypatch):
    start_engine = hosted_target.HostedTarget._start_engine

    async def start_and_freeze(hosted):
        await start_engine(hosted)
        (pid,) = hosted_target.engine_core_pids(hosted.engine)
        thaw.enter_context(frozen(psutil.Process(pid)))

    monkeypatch.setattr(hosted_target.HostedTarget, "_start_engine", start_and_freeze)
    with (
        contextlib.ExitStack() as thaw,
        pytest.raises(DeployError, match="taken no step"),
        lab.engine("plain", limits={"stall_s": STALL_S}),
    ):
        pass
