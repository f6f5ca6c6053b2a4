import asyncio

import pytest

from foredraft import OverloadedError
from foredraft.cluster.config import Limits
from foredraft.deployments.gateway import admission
from foredraft.deployments.gateway.admission import Admission, count_sequences
from foredraft.deployments.gateway.overview import listens_beyond_loopback
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.messages import COMPLETIONS, Call, RefusalError
from foredraft.replies import Reply


@pytest.mark.parametrize(
    ("asked", "sequences"),
    [
        ({"messages": [{}, {}], "n": None}, 1),
        ({"prompt": [1, 2, 3], "n": 2}, 2),
        ({"prompt": [[1], [2]], "n": "3"}, 6),
        ({"prompt": ["a", "b"], "prompt_embeds": "c", "n": 2.0}, 6),
        ({"prompt": "a", "n": "inf"}, 1),
        ({"prompt": ["a", "b"], "n": -5}, 2),
    ],
)
def test_sequences_are_counted_as_vllm_would_make_them(asked, sequences):
    assert count_sequences(asked) == sequences


def test_the_queue_is_bounded_in_sequences_and_only_recent_refusals_are_demand(monkeypatch):
    gate = Admission(Limits(max_sequences=10, max_queued_requests=4))

    def refusal(sequences):
        with pytest.raises(RefusalError) as caught:
            gate.enter(sequences, places=4, retry_seconds=3)
        return caught.value.status

    gate.enter(8, places=4, retry_seconds=3)
    assert [refusal(11), refusal(1), refusal(1)] == [400, 429, 429]
    assert (gate.take_refusals(), gate.take_refusals()) == (2, 0)
    refusal(1)
    monkeypatch.setattr(admission, "_RECENT_SECONDS", 0)
    assert (gate.take_refusals(), gate.refused) == (0, 3)
    gate.leave(8)
    gate.enter(1, places=4, retry_seconds=3)
    assert gate.requests == 1


def test_a_full_queue_reaches_the_python_client_with_its_delay():
    (gate := Admission(Limits(max_queued_requests=0))).enter(1, places=0, retry_seconds=7)

    async def send(call):
        yield gate.enter(1, places=0, retry_seconds=7)

    async def ask():
        reply = Reply()
        async for part in deliver(Call(COMPLETIONS), {}, send, "trace"):
            reply.feed(part)
        return reply.generation()

    with pytest.raises(OverloadedError) as caught:
        asyncio.run(ask())
    assert (caught.value.retry_after, caught.value.trace_id) == (7, "trace")


def test_only_a_host_that_others_can_reach_counts_as_exposed():
    options = [{}, {"host": "127.0.0.1"}, {"host": None}, {"host": "0.0.0.0"}, {"host": "10.0.0.1"}]
    assert [*map(listens_beyond_loopback, options)] == [False, False, False, True, True]
