"""Which requests the gateway takes, and what it tells those that it refuses."""

import pytest

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway.admission import Admission, count_sequences
from foredraft.deployments.messages import RefusalError
from tests.unit.deployments.stand_ins import StandInClock

LIMITS = Limits(max_queued_requests=4)


def enter(admission, sequences):
    admission.enter(sequences, places=4, retry_seconds=3)


def refusal(admission, sequences):
    with pytest.raises(RefusalError) as caught:
        enter(admission, sequences)
    return caught.value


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


def test_the_queue_is_bounded_in_sequences():
    admission = Admission(LIMITS)
    enter(admission, 8)
    full = refusal(admission, 1)
    assert (full.status, full.headers) == (429, {"retry-after": "3"})
    admission.leave(8)
    enter(admission, 1)
    assert admission.requests == 1


def test_a_refusal_is_reported_as_demand_once_and_only_while_it_is_recent():
    clock = StandInClock()
    admission = Admission(LIMITS, clock)
    enter(admission, 8)
    refusal(admission, 1)
    refusal(admission, 1)
    assert admission.take_refusals() == 2
    assert admission.take_refusals() == 0

    refusal(admission, 1)
    clock.now += 6
    assert admission.take_refusals() == 0
    assert admission.refused == 3
