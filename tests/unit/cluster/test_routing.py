"""Which replica a request goes to."""

import math
import os
import subprocess
import sys

import pytest

from foredraft.cluster.policies.capacity import Speed
from foredraft.cluster.policies.routing import Backlog, PrefixIndex, landmarks, prefixes, route, usual_speed

FAST = Speed(
    token_seconds=0.005,
    token_seconds_per_request=0.0002,
    prefill_token_seconds=1e-4,
    output_tokens=200,
    max_batch=64,
)
SLOW = Speed(
    token_seconds=0.010,
    token_seconds_per_request=0.0004,
    prefill_token_seconds=2e-4,
    output_tokens=200,
    max_batch=64,
)
CONVERSATION = ["You are terse.", "x" * 2000]
CONVERSATION_TOKENS = 3 + 500  # at four characters a token


def choose(backlogs, prompt_tokens=100, cached=None):
    return route(
        backlogs,
        names=list(backlogs),
        usual=usual_speed(backlogs.values()),
        prompt_tokens=prompt_tokens,
        max_tokens=math.inf,
        cached=cached or {},
    )


def test_unlike_replicas_are_filled_to_the_same_pace_and_not_to_the_same_count():
    backlogs = {"fast": Backlog(FAST), "slow": Backlog(SLOW)}
    for _ in range(70):
        chosen = choose(backlogs)
        backlogs[chosen.replica].requests += 1
    assert backlogs["slow"].requests == pytest.approx(16, abs=2)  # in ms, 5 + 0.2 x 55 = 10 + 0.4 x 15


def test_prompts_that_are_waiting_count():
    backlogs = {
        "prefilling": Backlog(FAST, requests=1, prompt_tokens=8000),
        "decoding": Backlog(FAST, requests=9),
    }
    assert choose(backlogs).replica == "decoding"


def test_an_unmeasured_replica_gets_tried():
    backlogs = {"measured": Backlog(FAST, requests=1), "new": Backlog()}
    assert choose(backlogs).replica == "new"


def test_a_conversations_next_turn_finds_its_replica_but_another_scope_does_not():
    homes = PrefixIndex()
    homes.remember(prefixes(CONVERSATION), "home")
    next_turn = prefixes([*CONVERSATION, "An answer.", "And then?"])
    assert homes.cached(next_turn) == {"home": CONVERSATION_TOKENS}
    assert homes.cached(prefixes(CONVERSATION, scope="another salt")) == {}


@pytest.mark.parametrize(
    ("requests_at_home", "replica", "reason"), [(3, "home", "cached prefix"), (20, "idle", "shortest wait")]
)
def test_a_conversation_stays_with_its_cache_only_while_that_costs_little(requests_at_home, replica, reason):
    backlogs = {"home": Backlog(FAST, requests=requests_at_home), "idle": Backlog(FAST)}
    chosen = choose(backlogs, prompt_tokens=520, cached={"home": CONVERSATION_TOKENS})
    assert chosen.replica == replica
    assert chosen.reason == reason


def test_every_process_gives_a_prompt_the_same_digests_and_the_same_home():
    program = (
        "from foredraft.cluster.policies.routing import home_of, prefixes;"
        "found = prefixes(['a text ' * 99, (1, 2, 3)], 'salt');"
        "print(found, [home_of(prefix, 'abcdefgh') for prefix in found])"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    }
    assert len(printed) == 1


@pytest.mark.parametrize(
    ("count", "kept"), [(0, []), (1, [1]), (2, [1, 2]), (4, [1, 2, 4]), (11, [1, 2, 4, 8, 11])]
)
def test_landmarks_double_in_length_and_end_with_the_whole_prompt(count, kept):
    found = [(0, length) for length in range(1, count + 1)]
    assert [length for _, length in landmarks(found)] == kept
