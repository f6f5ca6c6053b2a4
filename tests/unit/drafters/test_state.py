"""The drafter's memory: eviction, its prefix cache, and its blocks under arbitrary use."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from foredraft.drafters.service import state
from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.wire.protocol import LOST, REFUSED, Update
from tests.support.drafting import SumModel, continuation, serving
from tests.unit.drafters.peers import LENGTH, ask, connected, frame_of


def test_a_full_drafter_refuses_newcomers_and_evicts_only_idle_requests(monkeypatch):
    first = Update(request=0, start=0, tokens=[1] * 13, wants_drafts=True)  # 4 blocks, with its drafts
    second = Update(request=1, start=0, tokens=[2] * 13, wants_drafts=True)
    with serving(SumModel(blocks=6)) as server, connected(server.port) as peer:
        assert ask(peer, first, second) == [continuation(first.tokens, LENGTH), REFUSED]

        monkeypatch.setattr(state, "IDLE_SECONDS", 0)
        assert ask(peer, second) == [continuation(second.tokens, LENGTH)]
        assert ask(peer, Update(request=0, start=12, tokens=[1, 1], wants_drafts=True)) == [LOST]
        assert server.status().evictions == 1
        assert server.status().kv_blocks_used == 4


def test_a_repeated_prompt_is_computed_once_and_only_within_its_scope():
    prompt = list(range(18))
    model = SumModel()
    with serving(model) as server, connected(server.port) as peer:
        for number, scope in enumerate((0, 0, 7)):
            update = Update(request=number, start=0, tokens=prompt, wants_drafts=True, scope=scope)
            assert ask(peer, update) == [continuation(prompt, LENGTH)]
        assert model.passes == [[17], [1], [17]]

        into_a_shared_block = Update(request=0, start=3, tokens=[5, 5], wants_drafts=True)
        assert ask(peer, into_a_shared_block) == [LOST]
        next_round = Update(request=1, start=17, tokens=[17, 4], wants_drafts=True)
        assert ask(peer, next_round) == [continuation([*prompt, 4], LENGTH)]


def test_cached_blocks_give_way_to_new_requests():
    with serving(SumModel(blocks=6)) as server, connected(server.port) as peer:
        for token in (1, 2, 1, 3, 3):  # each prompt needs every block, so only the last finds its own
            prompt = [token] * 18
            assert ask(peer, Update(0, 0, prompt, True)) == [continuation(prompt, LENGTH)]
        assert server.status().cached_tokens == 16


class Drafting(RuleBasedStateMachine):
    """Two targets that extend and roll back their requests, and leave, in any order.

    Having only two tokens makes shared prefixes common, and `SumModel`'s drafts show any wrong block.
    """

    def __init__(self):
        super().__init__()
        self.batcher = Batcher(SumModel(slots=3, blocks=12, context=40))
        self.held = {}  # the tokens of each request that the drafter has not dropped

    @rule(
        sender=st.sampled_from("ab"),
        number=st.integers(0, 1),
        rollback=st.just(0) | st.sampled_from(range(0, 31, 3)),
        tokens=st.lists(st.integers(1, 2), min_size=2, max_size=14),
    )
    def update(self, sender, number, rollback, tokens):
        known = self.held.pop((sender, number), [])
        start = max(len(known) - 1 - rollback, 0)
        self.batcher.accept(sender, frame_of(Update(number, start, tokens, True)))
        self.batcher.run_pass()
        (proposal,) = dict(self.batcher.answers())[sender].proposals
        if isinstance(proposal, list):
            whole = known[:start] + tokens
            self.held[sender, number] = whole
            assert proposal in ([], continuation(whole, LENGTH))

    @rule(leaver=st.sampled_from("ab"))
    def leave(self, leaver):
        self.batcher.forget(leaver)
        for number in (0, 1):
            self.held.pop((leaver, number), None)

    @invariant()
    def holds_exactly_the_live_requests_blocks(self):
        requests = self.batcher.state.requests
        blocks = {block for request in requests.values() for block in request.blocks}
        assert requests.keys() <= self.held.keys()
        assert self.batcher.state.used_blocks == len(blocks)


TestDrafting = Drafting.TestCase
TestDrafting.settings = settings(
    max_examples=60, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
