"""What a target's policies learn from a step that stalled."""

import pytest

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.length import LengthController
from foredraft.engine.launch.steering import Steering
from foredraft.telemetry.records import Interval, StepCounts, StepTimes, join

PROMPT_TOKENS = 100


def prefill_step(number, seconds):
    counts = StepCounts(
        number, ["a"], proposed=[0], sampled=[1], had=[0], has=[1], prefill_tokens=PROMPT_TOKENS
    )
    return join(counts, StepTimes(number, Interval(0, int(seconds * 1e9)), draft=None))


def test_a_first_compilation_does_not_make_the_target_seem_slow_at_prefills():
    steering = Steering(LengthController([0], max_batch=4, fixed=0), Slo(), table=None, has_model=False)
    steering.stall_s = 60
    steering.on_step(prefill_step(0, seconds=300))
    steering.on_step(prefill_step(1, seconds=0.5))
    steering.measure(ongoing=0, startup_seconds=1)
    assert steering.measured_speed().prefill_token_seconds == pytest.approx(0.5 / PROMPT_TOKENS)
