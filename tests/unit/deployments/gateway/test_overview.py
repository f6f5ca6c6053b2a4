"""The gateway's view of its application, given a stand-in for Serve's controller."""

import asyncio

import pytest

from foredraft.deployments.gateway import overview as module
from foredraft.deployments.gateway.overview import Overview
from tests.unit.deployments.gateway.stand_ins import in_event_loop

TARGETS = {"Target": {"target_num_replicas": 1, "replicas": [{"replica_id": "a", "state": "RUNNING"}]}}


class StandInController:
    def __init__(self):
        self.applications = {"llm": {"deployments": TARGETS}}
        self.is_away = False
        self.calls = 0

    async def details(self):
        self.calls += 1
        if self.is_away:
            await asyncio.Event().wait()
        return {"applications": self.applications}

    async def running_replicas(self, app_name):
        return {"Target": []}  # as while they recover


@pytest.fixture
def controller(monkeypatch):
    controller = StandInController()
    monkeypatch.setattr(module, "fetch_serve_details", controller.details)
    monkeypatch.setattr(module, "fetch_running_replicas", controller.running_replicas)
    monkeypatch.setattr(module, "_FRESH_SECONDS", -1)
    monkeypatch.setattr(module, "_WAIT_SECONDS", 0.02)
    return controller


@in_event_loop
async def test_a_controller_that_is_away_is_asked_once_and_the_last_view_stands(controller):
    overview = Overview("llm")
    await overview.application()
    controller.is_away = True
    for _ in range(10):
        assert (await overview.application()).can_serve
    assert controller.calls == 2


@in_event_loop
async def test_an_answer_without_the_application_leaves_the_view_stale_and_not_empty(controller):
    overview = Overview("llm")
    await overview.application()
    applications = controller.applications
    controller.applications = {}
    assert (await overview.application()).can_serve
    assert "no application named 'llm'" in overview.describe_staleness()

    controller.applications = applications
    await overview.application()
    assert overview.describe_staleness() is None


@in_event_loop
async def test_a_pool_that_serve_does_not_list_is_neither_at_zero_nor_known_to_be_empty(controller):
    controller.applications = {"llm": {"status": "DEPLOYING"}}
    application = await Overview("llm").application()
    for name in ("Target", "Target-other"):
        assert not application.deployment(name).is_scaled_to_zero
        assert application.deployment(name).may_answer
