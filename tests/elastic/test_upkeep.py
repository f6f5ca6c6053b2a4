"""The engine and the scaling history stay through a change of the config and the controller's death.

tests/served/test_changes.py goes further, on several nodes, and is left to `make soak`.
"""

import time
from functools import partial

import psutil
import pytest

from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.ray_internals import store_get
from foredraft.deployments.scaling_memory import KeptMemory, memory_key
from tests.elastic.app import EASY_TOPIC, NO_GROWTH
from tests.support.changing import kill_controller
from tests.support.serving import wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]


def processes(elastic):
    """Every replica's process, and those of its engine."""
    status = elastic.status()
    replicas = [psutil.Process(each["pid"]) for each in status["targets"] + status["drafters"]]
    return {process for replica in replicas for process in (replica, *replica.children(recursive=True))}


def scaling_samples(pool, since=0):
    """The history that the pool's policy has stored, once that has a sample from after `since`."""

    def samples():
        record = store_get(memory_key("llm", pool))
        kept = record and KeptMemory.model_validate_json(record)
        return kept and kept.bases and kept.sampled_at > since and kept.samples

    return wait_for(samples, 60, f"the scaling history of {pool}", pause=0.5)


@pytest.mark.usefixtures("one_pair")
def test_streams_go_on_with_the_same_engine_through_an_apply_and_the_controllers_death(elastic):
    before = processes(elastic)
    with join_cluster(elastic.run.ray_address):
        histories = {pool: scaling_samples(pool) for pool in ("Target", "Drafter")}
        printed = elastic.configure(NO_GROWTH | {"limits.max_sequences": 7})
        assert "in place: limits.max_sequences: 1024 -> 7" in printed

        with elastic.traffic(partial(elastic.stream, EASY_TOPIC)) as streams:
            kill_controller()
        recovered_at = time.time()
        for pool, history in histories.items():
            assert scaling_samples(pool, since=recovered_at)[: len(history)] == history
    assert streams
    assert "the limit is 7" in elastic.http.post("/v1/completions", json={"prompt": "Aab", "n": 8}).text
    assert elastic.complete(EASY_TOPIC) > 0  # drafts are still accepted
    assert before <= processes(elastic)
