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


def meter_at(round_seconds, slo=None):
    """A meter of plain decoding with a batch of four at most, which prefills 1,000 tokens a second."""
    controller = LengthController((0,), max_batch=4, fixed=0)
    controller.observe(batch=1, length=0, accepted=[0], seconds=round_seconds)
    meter = LoadMeter(controller, slo or Slo(), now=0)
    meter.total.prefills = 1
    meter.total.prefill_tokens = 100
    meter.total.prefill_seconds = 0.1
    meter.measure(0, ongoing=0, waiting=0)
    return meter


def test_a_refusal_is_a_miss_and_a_prompt_that_is_too_long_is_counted_apart():
    meter = meter_at(0.01)
    meter.total.arrive(refused=30)
    for prompt_tokens in (900, 1100, 1100):
        meter.total.finish(100, missed=True, is_too_long=meter.is_too_long(prompt_tokens))
    load = meter.measure(10, ongoing=0, waiting=0)
    assert (load.finished, load.missed, load.too_long) == pytest.approx((3.3, 3.1, 0.2))


def test_no_miss_is_blamed_on_the_load_if_a_lone_request_is_too_slow():
    meter = meter_at(0.1)
    meter.total.finish(100, missed=True)
    load = meter.measure(10, ongoing=0, waiting=0)
    assert (load.missed, load.too_slow) == (0, 0.1)


def test_a_replica_whose_requests_keep_waiting_is_full_however_little_it_commits():
    meter = meter_at(0.01)
    meter.total.finish(100, missed=False)
    loads = [meter.measure(second, ongoing=5, waiting=1) for second in range(2, 30, 2)]
    assert loads[0].served < 0.1
    assert loads[-1].served == 1
    assert replicas_for(loads[-1]) == 2


def test_a_new_replica_does_not_take_its_first_short_reply_for_the_usual_one():
    meter = meter_at(0.01)
    meter.total.finish(10, missed=False)
    meter.total.committed = 10 + 4 * 200
    meter.measure(10, ongoing=4, waiting=0)
    assert meter.speed.output_tokens > 200
