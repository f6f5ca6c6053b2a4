"""Which drafter each target uses."""

import random
from collections import Counter

from foredraft.cluster.policies.pairing import assign_drafters


def test_a_target_prefers_a_drafter_on_its_own_node():
    chosen = assign_drafters(
        targets={"t1": "node a", "t2": "node b"},
        drafters={"d1": "node b", "d2": "node a"},
        current={"t1": "d1", "t2": "d2"},
    )
    assert chosen == {"t1": "d2", "t2": "d1"}


def test_a_new_drafter_takes_its_share_and_no_other_target_moves():
    targets = {f"t{index}": "node a" for index in range(7)}
    drafters = {"d1": "node b", "d2": "node b"}
    before = assign_drafters(targets, drafters, current={})
    after = assign_drafters(targets, {"d0": "node b", **drafters}, current=before)

    assert sorted(Counter(after.values()).values()) == [2, 2, 3]
    moved = [target for target in targets if after[target] != before[target]]
    assert [after[target] for target in moved] == ["d0", "d0"]


def random_replicas(prefix, rng):
    """Return up to nine replicas, each with one of three nodes."""
    return {f"{prefix}{index}": rng.choice("abc") for index in range(rng.randint(1, 9))}


def test_pairing_is_even_and_settles_at_once():
    rng = random.Random(0)
    for _ in range(300):
        targets = random_replicas("t", rng)
        drafters = random_replicas("d", rng)
        current = {target: f"d{rng.randrange(12)}" for target in targets}  # Some of these have gone.
        chosen = assign_drafters(targets, drafters, current)

        assert chosen.keys() == targets.keys()
        targets_of = Counter(chosen.values())
        loads = [targets_of[drafter] for drafter in drafters]
        assert max(loads) - min(loads) <= 1
        assert assign_drafters(targets, drafters, chosen) == chosen
