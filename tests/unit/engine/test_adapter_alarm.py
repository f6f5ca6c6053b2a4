"""What rejected drafts say of a drafter, if the requests use LoRA adapters."""

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.length import LengthController
from foredraft.engine.launch.steering import Steering
from foredraft.telemetry.records import NO_ADAPTER, Interval, StepCounts, StepTimes, join

BATCH = 8
LENGTH = 3


def new_steering():
    controller = LengthController([0, LENGTH], max_batch=BATCH, fixed=LENGTH)
    return Steering(controller, Slo(), table=None, has_model=True)


def decode(steering, adapter, accepted):
    for number in range(50):
        counts = StepCounts(
            number,
            requests=[f"{adapter}-{index}" for index in range(BATCH)],
            proposed=[LENGTH] * BATCH,
            sampled=[accepted + 1] * BATCH,
            had=[1] * BATCH,
            has=[accepted + 2] * BATCH,
            length=LENGTH,
            adapters=[adapter] * BATCH,
        )
        steering.on_step(join(counts, StepTimes(number, Interval(number, number + 1), draft=None)))


def test_only_the_targets_own_requests_raise_the_alarm():
    steering = new_steering()
    decode(steering, "spoiler", accepted=0)
    assert steering.alarm is None
    decode(steering, NO_ADAPTER, accepted=0)
    assert "the drafter is broken" in steering.alarm


def test_an_adapters_accepted_drafts_end_the_alarm():
    steering = new_steering()
    decode(steering, NO_ADAPTER, accepted=0)
    assert steering.alarm is not None
    decode(steering, "a", accepted=2)
    assert steering.alarm is None
