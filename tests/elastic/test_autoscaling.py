"""Both pools grow with their load, which for targets depends on acceptance, and shrink again."""

import subprocess
import time
from functools import partial

import pytest

from tests.elastic.app import TOKENS
from tests.serving import BIN, wait_for

pytestmark = pytest.mark.engine


def test_one_request_rate_needs_more_replicas_when_acceptance_falls_and_none_is_lost(elastic):
    easy, hard = partial(elastic.complete, "A"), partial(elastic.complete, "D")
    with elastic.traffic(easy, clients=2) as calibration:
        wait_for(lambda: len(calibration) > 8, 120)
    (target,) = elastic.status()["targets"]
    rate = 0.33 * target["capacity"]["tokens_per_second"] / TOKENS
    with elastic.traffic(easy, rate):
        time.sleep(12)
        wait_for(lambda: elastic.wanted("Target") == 1, 60, "one replica to be enough", pause=1)
        assert len(elastic.status()["targets"]) == 1
    with elastic.traffic(hard, rate):
        wait_for(lambda: len(elastic.status()["targets"]) == 2, 60, "a second target", pause=1)

    with elastic.traffic(hard, clients=3):
        before = elastic.wait_for_pairs(targets=2, drafters=2)
        wait_for(lambda: all(drafter["passes"] for drafter in elastic.status()["drafters"]), pause=1)
    picture = subprocess.check_output([BIN / "foredraft", "status", "--address", elastic.url], text=True)
    assert all(target["committed"] for target in before["targets"])
    for decision in (
        "proposes 4: set by",
        "Target wants 2 replicas: demand is",
        "Drafter wants",
        "by shortest wait",
    ):
        assert decision in picture

    wait_for(lambda: elastic.status()["scaling"]["Target"]["reason"] == "idle", 90, pause=1)
    with elastic.traffic(easy, rate / 4):
        elastic.wait_for_pairs(targets=1, drafters=1)
