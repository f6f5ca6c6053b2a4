"""Which replicas, engines and ranks sample alike when a request has no seed."""

import json

import pytest

from foredraft.deployments.messages import Call
from foredraft.deployments.routes import COMPLETIONS
from foredraft.replies import Reply
from tests.support.drafting import ON_GPU

pytestmark = pytest.mark.engine

HOT = {"max_tokens": 24, "temperature": 2}
WORKER = "tests.engines.seeded.SeededWorker"


def test_replicas_sample_unseeded_requests_differently_and_share_their_compiled_code(lab):
    unseeded = []
    seeded = []
    compile_keys = []
    for _ in range(2):
        with lab.engine("colocated") as engine:
            unseeded.append(engine.sample("a", **HOT))
            seeded.append(engine.sample("a", seed=7, **HOT))
            compile_keys.append(engine.hosted.engine.vllm_config.compile_factors())
    assert unseeded[0] != unseeded[1]
    assert seeded[0] == seeded[1]
    assert compile_keys[0] == compile_keys[1]


def test_replicas_with_the_operators_seed_sample_alike_even_if_it_is_vllms_default(lab):
    samples = []
    for _ in range(2):
        with lab.engine("plain", seed=0) as engine:
            samples.append(engine.sample("a", **HOT))
    assert samples[0] == samples[1]


def test_the_ranks_of_a_replica_draw_the_same_seeds(lab):
    with lab.engine("plain", 2, worker_cls=WORKER) as engine:
        engine.sample("a", **HOT)
        first, second = engine.run(engine.hosted.engine.collective_rpc("draw_seed"))
    assert first == second


@pytest.mark.skipif(ON_GPU, reason="it would need two GPUs")
def test_data_parallel_engines_sample_unseeded_requests_differently(lab):
    body = json.dumps({"prompt": "a", "return_token_ids": True, **HOT}).encode()

    async def first_sample(engine, rank):
        reply = Reply()
        async for part in engine.relay(Call(COMPLETIONS, body, {"x-data-parallel-rank": str(rank)})):
            reply.feed(part)
        return reply.generation().token_ids

    with lab.engine("plain", data_parallel_size=2, worker_cls=WORKER) as engine:
        assert engine.run(first_sample(engine, 0)) != engine.run(first_sample(engine, 1))
