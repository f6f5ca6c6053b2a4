"""A target's choice of a drafter, given a stand-in for the drafters and for the engine's connection."""

import asyncio

from foredraft.cluster.status import DrafterInfo
from foredraft.deployments.target.drafter_finder import DrafterFinder, connect_engine
from tests.unit.deployments.stand_ins import StandInClock


def drafter(name, node="elsewhere", targets=()):
    target_nodes = dict.fromkeys(targets, "elsewhere")
    return DrafterInfo.model_construct(id=name, node=node, host="127.0.0.1", port=7, targets=target_nodes)


class StandInDrafters:
    """A pool of drafters, and the finder of the target `me` on the node `here`."""

    def __init__(self, *drafters, unreachable=()):
        self.drafters = list(drafters)
        self.unreachable = set(unreachable)
        self.clock = StandInClock()
        self.finder = DrafterFinder("me", "here", self.list_drafters, self.connect, self.clock)

    async def list_drafters(self):
        return {each.id: each for each in self.drafters}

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
    assert pool.refresh() == [None]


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
