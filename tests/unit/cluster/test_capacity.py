"""A target's capacity, and the loads that replicas report."""

import numpy as np
import pytest

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import DrafterMeter, Load, LoadMeter, capacity
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.scaling import ScalingState, decide


def capacity_under(slo, prefill_seconds=0):
    """A round takes 10 ms and 1 ms more for each request, and commits two tokens for each."""
    batches = np.arange(1.0, 101)
    pace = (0.010 + 0.001 * batches) / 2
    return capacity(batches, pace, prefill_seconds, output_tokens=100, slo=slo)


def replicas_for(load):
    """Return the size that a pool of one replica takes on this report."""
    scaling = decide(
        [load], running=1, wanted=1, bounds=(1, 50), attainment=0.95, now=0, memory=ScalingState()
    )
    return scaling.replicas


def test_capacity_is_the_throughput_of_the_largest_batch_within_the_slo():
    found = capacity_under(Slo(tpot_ms=20))  # It aims for 17 ms a token, which is a round of 34 ms.
    assert found.batch == 24
    assert found.limit == "tpot"
    assert found.tokens_per_second == pytest.approx(24 / 0.017)


@pytest.mark.parametrize(
    ("slo", "prefill_seconds", "limit"),
    [
        (Slo(tpot_ms=100), 0, "batch"),
        (Slo(tpot_ms=900, ttft_ms=400), 0.2, "ttft"),
        (Slo(tpot_ms=1), 0, "unreachable"),
    ],
)
def test_capacity_names_what_limits_it(slo, prefill_seconds, limit):
    assert capacity_under(slo, prefill_seconds).limit == limit


def test_the_load_rises_as_acceptance_falls_with_nothing_yet_queued():
    controller = LengthController((0, 4), max_batch=8, fixed=4)
    meter = LoadMeter(controller, Slo(), now=0)
    load_at = {}
    for second in range(1, 61):
        accepted = 3 if second <= 40 else 0
        for _ in range(50):
            controller.observe(batch=8, length=4, accepted=[accepted] * 8, seconds=0.02)
        meter.total.arrived += 8
        for _ in range(8):
            meter.total.finish(output_tokens=100, missed=False)
        load_at[second] = meter.measure(second, ongoing=8, waiting=0)

    # The demand is 800 tokens a second, against a capacity of 1,600 and then of 400.
    assert load_at[40].offered == pytest.approx(0.5, rel=0.1)
    assert load_at[44].offered == pytest.approx(2, rel=0.1)
    assert replicas_for(load_at[40]) == 1
    assert replicas_for(load_at[44]) == 3

    # Once the traffic has left the window, there is no load at all.
    meter.measure(70, ongoing=0, waiting=0)
    assert meter.measure(90, ongoing=0, waiting=0) == Load()


def test_data_parallel_engines_add_to_one_replicas_capacity():
    controller = LengthController((0,), max_batch=8, fixed=0)
    controller.observe(batch=8, length=0, accepted=[0] * 8, seconds=0.02)
    one_engine = LoadMeter(controller, Slo(), now=0, engines=1)
    four_engines = LoadMeter(controller, Slo(), now=0, engines=4)
    one_engine.total.arrived += 8
    four_engines.total.arrived += 8

    load_of_one = one_engine.measure(2, ongoing=8, waiting=0)
    load_of_four = four_engines.measure(2, ongoing=8, waiting=0)
    assert load_of_four.offered == pytest.approx(load_of_one.offered / 4)
    assert four_engines.speed.max_batch == 32


def drafter_load(*, busy_share, memory_share, targets):
    meter = DrafterMeter(utilisation=0.6, now=0)
    return meter.measure(now=10, busy_seconds=10 * busy_share, memory_share=memory_share, targets=targets)


def test_drafters_scale_on_their_time_at_work():
    assert replicas_for(drafter_load(busy_share=0.9, memory_share=0.1, targets=3)) == 2


def test_drafters_scale_on_their_memory():
    assert replicas_for(drafter_load(busy_share=0.01, memory_share=0.9, targets=3)) == 2


def test_drafters_never_outnumber_their_targets():
    assert replicas_for(drafter_load(busy_share=0.9, memory_share=0.1, targets=1)) == 1
