"""A colocated draft model that skips prompts while it is idle, and reads them once it is wanted again.

The drafter is the target itself, so a draft is rejected only if the drafter has missed or misplaced a token.
"""

import asyncio
import random
from types import SimpleNamespace

import pytest

from foredraft.engine.core.backlog import backlogs_for
from foredraft.engine.length_table import READS_PROMPTS_LATER, write_shapes
from tests.engines.standin import GPU_DEFAULTS
from tests.support import language
from tests.support.drafting import ON_GPU
from tests.support.models import TRAINED, Pair
from tests.support.serving import wait_for

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="there rounding depends on the batch")]

TARGET = TRAINED["eagle3"].target
PROMPTS = [language.continued(start, length) for start, length in (("Dab", 104), ("Dcd", 90), ("Def", 70))]
GREEDY = {"max_tokens": 100, "temperature": 0}
AUTO = {"num_speculative_tokens": "auto", "enable_adaptive_verification": False}
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 2, 4]}
STAND_IN = GPU_DEFAULTS | {"max_num_seqs": 4, "compilation_config": GRAPHS, "async_scheduling": True}


@pytest.fixture(
    scope="class", params=[(2, {"max_num_batched_tokens": 48}), (1, STAND_IN)], ids=["cpu", "stand-in"]
)
def engine(lab, request):
    ranks, engine_args = request.param
    with lab.engine("colocated", ranks, pair=Pair(TARGET, TARGET), speculation=AUTO, **engine_args) as engine:
        engine.take_over_lengths()
        yield engine


def make_idle(engine, from_batch=0):
    widths = bytes([3] * from_batch + [0] * (64 - from_batch))
    write_shapes(engine.hosted._length_table, widths, widths.replace(b"\0", bytes([READS_PROMPTS_LATER])))


def steps_of(engine, work):
    """What `work` returns, which are replies, and the steps that made them."""
    steps = engine.record_steps()
    replies = work()
    tokens = sum(reply.completion_tokens for reply in replies)
    wait_for(lambda: sum(record.committed for step in list(steps) for record in step.rounds) >= tokens)
    engine.hosted.observers.clear()
    return replies, steps


def crowd(engine, prompts, max_tokens):
    """Send prompts that share no blocks. The engine is held still for a moment, so that they all queue."""
    asked = [engine.ask(prompt, max_tokens=max_tokens, cache_salt=str(random.random())) for prompt in prompts]

    async def release():
        await asyncio.sleep(1)
        core.resume()

    core = engine.processes()[0]
    core.suspend()
    return engine.together([*asked, release()])[:-1]


def synced_rounds(steps):
    rounds = [each for step in steps for each in step.decoding if each.request not in step.unsynced]
    return [each for each in rounds if each.proposed]


def expected_texts(engine):
    engine.set_length(0)
    replies, _ = steps_of(engine, lambda: engine.generate(PROMPTS, **GREEDY, cache_salt=str(random.random())))
    return [reply.text for reply in replies]


class TestOnOneEngine:
    def test_running_requests_get_drafts_again_once_the_drafter_has_caught_up(self, engine):
        expected = expected_texts(engine)
        make_idle(engine)

        def wake_once_all_decode(step):
            if len(step.decoding) == len(PROMPTS):
                engine.set_length(3)

        observer = SimpleNamespace(on_step=wake_once_all_decode, on_reply=lambda *_, **__: None)
        engine.hosted.observers.append(observer)
        replies, steps = steps_of(engine, lambda: engine.generate(PROMPTS, **GREEDY, cache_salt="running"))
        assert [reply.text for reply in replies] == expected
        assert all(step.skips_drafter for step in steps if step.prefill_tokens)
        assert any(step.catches_up for step in steps)
        rounds = synced_rounds(steps)
        assert len({each.request for each in rounds}) == len(PROMPTS)
        assert all(each.accepted == each.proposed for each in rounds)

    def test_a_prefix_that_was_cached_while_the_drafter_was_idle_is_read_once(self, engine):
        expected = expected_texts(engine)
        make_idle(engine)
        steps_of(engine, lambda: engine.generate(PROMPTS, **GREEDY, cache_salt="cached"))
        engine.set_length(3)
        first, first_steps = steps_of(engine, lambda: engine.generate(PROMPTS, **GREEDY, cache_salt="cached"))
        again, later_steps = steps_of(engine, lambda: engine.generate(PROMPTS, **GREEDY, cache_salt="cached"))

        assert [reply.text for reply in first + again] == expected * 2
        assert sum(step.prefill_tokens for step in first_steps) < 100  # so most of the prompts were cached
        assert any(step.catches_up for step in first_steps)
        assert not any(step.catches_up for step in later_steps)
        rounds = synced_rounds(first_steps + later_steps)
        assert len(rounds) > 120
        assert all(each.accepted == each.proposed for each in rounds)

    def test_the_drafter_skips_the_prompts_of_a_crowd_that_is_still_waiting(self, engine):
        make_idle(engine, from_batch=3)
        _, steps = steps_of(engine, lambda: crowd(engine, PROMPTS * 3, max_tokens=2))
        before_the_crowd = [step for step in steps if step.prefill_tokens > 24 and step.waiting >= 3]
        assert any(len(step.rounds) < 3 for step in before_the_crowd)
        assert all(step.skips_drafter for step in before_the_crowd)


def test_requests_that_wait_for_room_in_the_cache_do_not_make_the_drafter_idle(lab):
    options = {"pair": Pair(TARGET, TARGET), "speculation": AUTO, "max_num_batched_tokens": 48}
    with lab.engine("colocated", **options, max_model_len=128, num_gpu_blocks_override=10) as engine:
        engine.take_over_lengths()
        make_idle(engine, from_batch=4)
        _, steps = steps_of(engine, lambda: crowd(engine, PROMPTS[:1] * 8, max_tokens=8))
    assert max(step.waiting for step in steps) >= 4
    assert not any(step.skips_drafter for step in steps)


@pytest.mark.parametrize(
    ("manager", "ranks", "context_ranks", "catches_up"),
    [
        ("FullAttentionManager", 2, 1, True),
        ("SlidingWindowManager", 2, 1, False),
        ("MambaManager", 2, 1, False),
        ("FullAttentionManager", 4, 1, False),
        ("FullAttentionManager", 2, 2, False),
    ],
)
def test_a_drafter_catches_up_only_where_a_request_keeps_all_its_blocks(
    lab, manager, ranks, context_ranks, catches_up
):
    from vllm.v1.core import single_type_kv_cache_manager as managers

    groups = [
        SimpleNamespace(manager_cls=getattr(managers, name)) for name in ("FullAttentionManager", manager)
    ]
    scheduler = SimpleNamespace(
        vllm_config=SimpleNamespace(
            parallel_config=SimpleNamespace(world_size=ranks, tensor_parallel_size=2),
            device_config=SimpleNamespace(device_type="cuda"),
        ),
        kv_cache_config=SimpleNamespace(kv_cache_groups=groups, num_blocks=10),
        dcp_world_size=context_ranks,
        connector=None,
        requests={},
        hash_block_size=4,
        max_num_scheduled_tokens=64,
    )
    assert (backlogs_for(scheduler) is not None) == catches_up
    scheduler.connector = object()
    assert backlogs_for(scheduler) is None
