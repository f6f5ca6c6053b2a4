"""Processes that answer nothing for a while: Serve's controller, a drafter, and a whole target."""

import contextlib
from functools import partial

import httpx
import psutil
import pytest

from tests.elastic.app import EASY_TOPIC
from tests.support.serving import wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def drafter_of_each_target(status):
    return {target["id"]: target["drafter"] for target in status["targets"]}


@pytest.mark.usefixtures("two_pairs")
def test_the_gateway_routes_around_a_frozen_target_and_pairs_hold_even_without_the_controller(elastic):
    (controller,) = elastic.processes_named("ServeController")
    with frozen(controller.pid):  # which also keeps the pools from shrinking
        before = elastic.status()
        pairs = drafter_of_each_target(before)
        with frozen(before["drafters"][0]["pid"]):
            for _ in range(3):  # each waits for the drafter for as long as a target's poll does
                assert drafter_of_each_target(elastic.status()) == pairs

        target = before["targets"][0]
        alarms = [f"{target['id']}: it has stopped answering the gateway"]
        with elastic.traffic(partial(elastic.stream, EASY_TOPIC), clients=2), frozen(target["pid"]):
            wait_for(lambda: elastic.status()["alarms"] == alarms, 60, "the gateway to notice")
            for _ in range(4):
                elastic.stream(EASY_TOPIC, tokens=10)

        assert httpx.get(f"{elastic.url}/health").status_code == 200
        after = elastic.status()
        assert "Serve's controller" in after["stale"][0]
        assert (after["ready"], after["alarms"], drafter_of_each_target(after)) == (True, [], pairs)
    wait_for(lambda: not elastic.status()["stale"], what="the controller's answer", pause=0.5)
