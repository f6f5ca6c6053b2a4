"""Which replicas sample alike when a request has no seed."""

import pytest

from tests.engines.lab import Engine

pytestmark = pytest.mark.engine

HOT = {"max_tokens": 24, "temperature": 2}


def first_samples(engine: Engine):
    """What a fresh engine samples for a request without a seed, and for one with."""
    return engine.sample("a", **HOT), engine.sample("a", seed=7, **HOT)


def test_replicas_sample_unseeded_requests_differently_and_share_their_compiled_code(lab):
    samples = []
    compile_keys = []
    for _ in range(2):
        with lab.engine("colocated") as engine:
            samples.append(first_samples(engine))
            compile_keys.append(engine.hosted.engine.vllm_config.compile_factors())
    (unseeded, seeded), (other_unseeded, other_seeded) = samples
    assert unseeded != other_unseeded
    assert seeded == other_seeded
    assert compile_keys[0] == compile_keys[1]


def test_replicas_with_the_operators_seed_sample_alike_even_if_it_is_vllms_default(lab):
    samples = []
    for _ in range(2):
        with lab.engine("plain", seed=0) as engine:
            samples.append(first_samples(engine))
    assert samples[0] == samples[1]
