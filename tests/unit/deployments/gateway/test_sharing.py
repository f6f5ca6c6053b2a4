"""Several gateways' members around one real ledger, with a stand-in for the call between them."""

import asyncio
import contextlib
import time

from foredraft.cluster.config import Limits
from foredraft.cluster.status import GatewayStatus
from foredraft.deployments.gateway.admission import Admission
from foredraft.deployments.gateway.pacing import Pacer
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.sharing.lead import choose_lead
from foredraft.deployments.gateway.sharing.ledger import Ledger
from foredraft.deployments.gateway.sharing.member import Member
from foredraft.deployments.messages import RefusalError
from tests.unit.deployments.gateway.stand_ins import (
    FAST,
    StandInPool,
    burst,
    holding,
    in_event_loop,
    router_of,
)
from tests.unit.deployments.stand_ins import StandInClock

ROOM = 2 * FAST.max_batch + 22


class StandInLead:
    def __init__(self):
        self.clock = StandInClock()
        self.ledger = Ledger(self.clock)
        self.is_away = False
        self.calls = 0

    async def settle(self, report):
        self.calls += 1
        await asyncio.sleep(0)
        if self.is_away:
            raise TimeoutError
        share = self.ledger.settle(report)
        await asyncio.sleep(0)
        return share


class OneGateway:
    def __init__(self, name, lead, router):
        self.router = router
        self.admission = Admission(Limits(max_queued_requests=22), lead.clock)
        identity = GatewayStatus(id=name, app="llm")
        self.member = Member("llm", identity, lead.settle, self.admission, router, Pacer())
        self.task = asyncio.create_task(self.member.keep_reporting())

    async def admits(self):
        await self.member.make_room(1)
        with contextlib.suppress(RefusalError):
            self.admission.enter(1, self.router.places, retry_seconds=1)
            return True
        return False

    async def admitted_of(self, count):
        return sum(await asyncio.gather(*[self.admits() for _ in range(count)]))

    def end(self, count):
        for _ in range(count):
            self.admission.leave(1)
            self.member.note_leaving()


async def quiet():
    """Let whatever is due run, which is all but the timers."""
    for _ in range(50):
        await asyncio.sleep(0)


async def gateways(count):
    lead = StandInLead()
    made = [
        OneGateway(str(index), lead, await router_of(StandInPool(a=FAST, b=FAST))) for index in range(count)
    ]
    await quiet()
    await report(*made)
    return lead, *made


async def report(*members):
    for gateway in members:
        await gateway.member.census()


@in_event_loop
async def test_bursts_at_three_gateways_fill_the_room_and_no_more():
    _, *three = await gateways(3)
    assert sum(await asyncio.gather(*[gateway.admitted_of(100) for gateway in three])) == ROOM
    await report(*three)
    census = await three[0].member.census()
    assert (census.ongoing_requests, census.rejected_requests) == (ROOM, 300 - ROOM)


@in_event_loop
async def test_one_gateway_may_take_all_the_room_and_seldom_has_to_ask():
    lead, busy, idle = await gateways(2)
    calls = lead.calls
    assert [await busy.admits() for _ in range(ROOM + 1)] == [True] * ROOM + [False]
    assert lead.calls - calls < ROOM / 2
    assert not await idle.admits()


@in_event_loop
async def test_a_place_that_one_gateway_frees_is_anothers_at_once():
    _, first, second = await gateways(2)
    await first.admitted_of(ROOM)
    first.end(2)
    await quiet()
    assert await second.admitted_of(5) == 2


@in_event_loop
async def test_a_dead_gateways_part_is_freed_and_its_refusals_stay_counted():
    lead, dying, other = await gateways(2)
    await dying.admitted_of(ROOM + 7)
    await report(dying)
    dying.task.cancel()
    lead.clock.now += 4
    assert await other.admitted_of(ROOM) == ROOM
    census = await other.member.census()
    assert ([gateway.id for gateway in census.gateways], census.rejected_requests) == (["1"], 7)


@in_event_loop
async def test_without_the_lead_busy_gateways_take_equal_parts_and_a_new_lead_learns_what_they_hold():
    lead, first, second = await gateways(2)
    await first.admitted_of(10)
    await second.admitted_of(10)
    await report(first, second, first)
    lead.is_away = True
    await report(first, second)
    assert await first.admitted_of(ROOM) == ROOM / 2 - 10
    assert first.member.failures.cause == "TimeoutError"

    lead.ledger = Ledger(lead.clock)
    lead.is_away = False
    await first.member.report()
    await second.member.report()
    await second.admitted_of(ROOM)
    await report(first)  # which gives back what it had in hand
    await second.admitted_of(ROOM)
    assert second.admission.sequences == ROOM / 2


@in_event_loop
async def test_the_refusals_of_a_gateway_that_admits_nothing_reach_a_target_through_another():
    _, full, starved = await gateways(2)
    await full.admitted_of(ROOM)
    await report(full)
    assert await starved.admitted_of(9) == 0
    await report(starved)
    full.end(1)
    await quiet()
    assert await full.admits()
    assert (full.admission.take_refusals(), starved.admission.take_refusals()) == (9, 0)


@in_event_loop
async def test_a_gateway_routes_around_anothers_requests_before_any_poll():
    _, first, second = await gateways(2)
    first.router.note_other_gateways(1, {"b": 1000}, [])
    async with holding(first.router, 20):
        await report(first, second)
        assert await burst(second.router, 20) == {"b": 20}


def test_the_lead_is_a_running_gateway_of_the_latest_version():
    replicas = [
        {"replica_id": "a", "state": "STOPPING", "version": "new"},
        {"replica_id": "b", "state": "RUNNING", "version": "old"},
        {"replica_id": "d", "state": "RUNNING", "version": "new"},
        {"replica_id": "c", "state": "RUNNING", "version": "new"},
    ]
    application = ApplicationDetails(deployments={"Gateway": {"target_version": "new", "replicas": replicas}})
    assert choose_lead(application).replica_id == "c"
    assert choose_lead(ApplicationDetails()) is None


@in_event_loop
async def test_a_request_is_not_refused_because_a_later_one_used_up_its_grant():
    _, gateway, _ = await gateways(2)
    await gateway.admitted_of(4)
    gateway.admission.allowance = 4
    waiting = asyncio.create_task(gateway.admits())
    while not gateway.admission.allowance > 4:  # noqa: ASYNC110
        await asyncio.sleep(0)
    gateway.admission.enter(1, gateway.router.places, retry_seconds=1)
    assert await waiting


@in_event_loop
async def test_a_gateway_that_admits_requests_keeps_its_own_refusals_for_them():
    _, gateway, _ = await gateways(2)
    await gateway.admitted_of(ROOM + 5)
    assert not await gateway.admits()
    assert not await gateway.admits()
    assert gateway.admission.take_refusals() == 7


@in_event_loop
async def test_nothing_waits_for_a_member_that_has_stopped():
    _, gateway = await gateways(1)
    waiting = asyncio.gather(gateway.admits(), gateway.member.census())
    await asyncio.sleep(0)
    gateway.task.cancel()
    is_admitted, census = await asyncio.wait_for(waiting, 5)
    assert is_admitted
    assert [each.id for each in census.gateways] == ["0"]


@in_event_loop
async def test_without_the_lead_a_gateway_that_was_idle_leaves_others_what_the_targets_have_of_theirs():
    lead, gateway, _ = await gateways(2)
    lead.is_away = True
    await report(gateway)
    gateway.router.note_other_gateways(1, {"a": ROOM - 10, "b": 4}, [])
    assert await gateway.admitted_of(ROOM) == 6


@in_event_loop
async def test_two_members_in_one_gateway_keep_separate_accounts():
    lead, draining = await gateways(1)
    await draining.admitted_of(10)
    await report(draining)
    again = OneGateway("0", lead, await router_of(StandInPool(a=FAST, b=FAST)))
    await quiet()
    assert await again.admitted_of(ROOM) + draining.admission.allowance == ROOM
    (gateway,) = (await again.member.census()).gateways
    assert gateway.ongoing_requests == 10 + again.admission.sequences


@in_event_loop
async def test_in_a_large_fleet_refusals_wait_for_one_report_and_do_not_each_cause_one():
    lead, full, *others = await gateways(12)
    for other in others:
        other.task.cancel()
    await full.admitted_of(ROOM + 1)
    calls = lead.calls
    began = time.monotonic()
    requests = []
    for _ in range(20):
        requests.append(asyncio.create_task(full.admits()))
        await quiet()
    assert not any(await asyncio.gather(*requests))
    allowed = (time.monotonic() - began) * 500 / 12  # its part of 500 reports a second
    assert lead.calls - calls <= allowed + 1
