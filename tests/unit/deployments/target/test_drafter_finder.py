"""A target's choice of a drafter, given a stand-in for the drafters and for the engine's connection."""

import asyncio

import pytest

from foredraft.cluster.status import DrafterInfo
from foredraft.deployments.target import drafter_finder
from foredraft.deployments.target.drafter_finder import DrafterFinder, connect_engine
from tests.unit.deployments.stand_ins import StandInClock


def drafter(name, node="elsewhere", targets=(), key=""):
    target_nodes = dict.fromkeys(targets, "elsewhere")
    return DrafterInfo.model_construct(
        id=name, node=node, host="127.0.0.1", port=7, targets=target_nodes, pairing_key=key
    )


class StandInDrafters:
    """A pool of drafters, and the finder of the target `me` on the node `here`."""

    def __init__(self, *drafters, unreachable=()):
        self.drafters = list(drafters)
        self.unreachable = set(unreachable)
        self.silent = set()
        self.has_controller = True
        self.seconds_to_list = 0
        self.clock = StandInClock()
        self.finder = DrafterFinder(
            "me", "here", self.list_drafters, self.connect, self.clock, fetch_roster=self.roster
        )

    async def list_drafters(self):
        self.clock.now += self.seconds_to_list
        return {each.id: each for each in self.drafters if each.id not in self.silent}

    async def roster(self):
        return {each.id for each in self.drafters} if self.has_controller else None

    async def connect(self, chosen):
        return chosen.id not in self.unreachable

    def refresh(self, times=1):
        """The target's drafter after each refresh."""
        found = []
        for _ in range(times):
            asyncio.run(self.finder.refresh())
            found.append(self.finder.drafter)
        return found


def test_a_target_prefers_a_drafter_on_its_own_node():
    assert StandInDrafters(drafter("far"), drafter("near", node="here")).refresh() == ["near"]


def test_a_new_target_takes_the_drafter_with_fewer_targets():
    assert StandInDrafters(drafter("a", targets=["other"]), drafter("b")).refresh() == ["b"]


def test_a_target_keeps_its_drafter_until_that_one_goes():
    pool = StandInDrafters(drafter("a"), drafter("b", targets=["me"]))
    assert pool.refresh() == ["b"]
    pool.drafters.pop()
    assert pool.refresh() == ["a"]
    pool.drafters.pop()
    assert pool.refresh() == ["a"]  # it is stopping, but there is no other
    pool.unreachable.add("a")
    assert pool.refresh() == [None]


@pytest.mark.parametrize("has_controller", [True, False])
@pytest.mark.parametrize("silent", [{"a"}, {"a", "b"}])
def test_a_target_stays_with_a_drafter_that_misses_polls(silent, has_controller):
    pool = StandInDrafters(drafter("a", targets=["me"]), drafter("b", targets=["other"]))
    pool.refresh()
    pool.silent = silent
    pool.has_controller = has_controller
    assert pool.refresh(3) == ["a"] * 3


def test_a_target_does_not_move_to_a_new_drafter_while_it_cannot_see_the_whole_pool():
    pool = StandInDrafters(drafter("a", targets=["early", "me"]), drafter("b", targets=["other"]))
    assert pool.refresh() == ["a"]
    pool.silent = {"b"}
    pool.drafters.append(drafter("c"))
    assert pool.refresh() == ["a"]
    pool.silent = set()
    assert pool.refresh() == ["c"]


def test_a_silent_drafter_is_left_when_its_connection_fails_or_after_ten_seconds():
    pool = StandInDrafters(drafter("a", targets=["me"]), drafter("b"), drafter("c"))
    pool.refresh()
    pool.silent = {"a"}
    pool.unreachable = {"a"}
    assert pool.refresh() == ["b"]
    pool.silent = {"a", "b"}
    assert pool.refresh() == ["b"]
    pool.clock.now = 10
    assert pool.refresh() == ["c"]


def test_the_time_for_which_a_target_was_itself_held_up_is_no_silence_of_its_drafter():
    pool = StandInDrafters(drafter("a", targets=["me"]), drafter("b", targets=["other"]))
    pool.has_controller = False
    pool.refresh()
    pool.silent = {"a"}
    pool.seconds_to_list = 2
    assert pool.refresh(3) == ["a"] * 3
    pool.seconds_to_list = 9  # its process is frozen in a poll, which times out as it wakes
    assert pool.refresh() == ["a"]
    pool.seconds_to_list = 2
    assert pool.refresh(5) == ["a", "a", "a", "a", "b"]


def test_a_drafter_for_another_pair_is_not_used():
    assert StandInDrafters(drafter("near", node="here", key="other"), drafter("far")).refresh() == ["far"]


def test_a_frozen_engine_holds_up_no_caller_and_is_asked_only_once(monkeypatch):
    monkeypatch.setattr(drafter_finder, "_REFRESH_SECONDS", 0.01)
    asked = []

    async def hang(chosen):
        asked.append(chosen.id)
        await asyncio.Event().wait()

    async def refresh_often():
        finder = DrafterFinder("me", "here", StandInDrafters(drafter("a")).list_drafters, hang)
        for _ in range(10):
            await asyncio.wait_for(finder.refresh(), 5)

    asyncio.run(refresh_often())
    assert asked == ["a"]


def test_a_drafter_that_cannot_be_reached_is_avoided_for_a_minute_after_five_tries():
    pool = StandInDrafters(drafter("far"), drafter("near", node="here"), unreachable=["near"])
    assert pool.refresh(6) == [None, None, None, None, None, "far"]
    pool.unreachable.clear()
    pool.clock.now = 59
    assert pool.refresh() == ["far"]
    pool.clock.now = 61
    assert pool.refresh() == ["near"]


def test_the_only_drafter_is_tried_even_while_it_is_avoided():
    pool = StandInDrafters(drafter("only"), unreachable=["only"])
    pool.refresh(5)
    pool.unreachable.clear()
    assert pool.refresh() == ["only"]


def test_an_engine_is_asked_again_while_its_worker_dials():
    class StandInEngine:
        def __init__(self):
            self.calls = []

        async def collective_rpc(self, method, args):
            self.calls.append((method, args))
            return [len(self.calls) == 2, False]  # only the first rank connects

    engine = StandInEngine()
    assert asyncio.run(connect_engine(engine, "me", "here", drafter("a")))
    assert engine.calls == [("use_drafter", ("127.0.0.1", 7, "me", "here"))] * 2
