"""A target's session keeps the drafter up to date, and sends it nothing twice."""

from foredraft.drafters.service import state
from foredraft.drafters.wire.protocol import Update
from tests.support.drafting import SumModel, serving
from tests.support.serving import wait_for
from tests.unit.drafters.peers import StandInTarget, ask, connected, tokens_computed_by


def test_each_round_computes_only_what_is_new_and_rolls_rejected_drafts_back():
    model = SumModel()
    with serving(model) as server:
        target = StandInTarget(server.port)
        target.add("a", 5)
        target.add("b", 9)
        for _ in range(20):
            assert target.step().outcome == "answered"
            assert all(target.drafts.values())
        assert len(model.passes) == 20
        assert tokens_computed_by(model) == sum(target.computed.values())


def test_chunked_prefill_a_prefix_hit_and_preemption_all_end_in_right_drafts():
    model = SumModel()
    with serving(model) as server:
        target = StandInTarget(server.port)
        target.add("chunked", 70)
        target.add("cached", 90, cached=80)
        target.step_until_all_have_drafts()
        target.preempt("chunked")
        target.step_until_all_have_drafts()
        assert tokens_computed_by(model) == sum(target.computed.values())  # nothing was computed twice


def test_a_prompt_sent_ahead_is_computed_before_the_target_has_finished_it_and_only_once():
    model = SumModel()
    with serving(model, overlap=True) as server:
        target = StandInTarget(server.port)
        target.add("long", 40)
        target.add("single", 1)
        target.session.send_prompts(["long", "single", "gone"])
        wait_for(lambda: tokens_computed_by(model) == 39)
        target.finish("single")
        while not target.drafts["long"]:
            target.step()
        assert tokens_computed_by(model) == 40


def test_finishing_or_leaving_frees_the_drafters_state():
    with serving(SumModel()) as server:
        staying = StandInTarget(server.port)
        leaving = StandInTarget(server.port, name="other")
        for target in (staying, leaving):
            target.add("a", 5)
            target.add("b", 5)
            target.step()
        staying.finish("a")
        staying.step()
        assert server.status().requests == 3

        staying.finish("b")  # no step follows this one
        leaving.dialer.hang_up()
        wait_for(lambda: server.status().requests == 0)
        wait_for(lambda: server.status().kv_blocks_used == 0)


def test_a_request_past_the_drafters_context_goes_on_without_drafts_beside_one_that_has_them():
    with serving(SumModel(context=30)) as server:
        target = StandInTarget(server.port)
        target.add("long", 28, cached=20)
        target.add("short", 3)
        target.step()
        assert not target.drafts["long"]
        assert target.drafts["short"]


def test_a_target_resends_what_the_drafter_has_lost(monkeypatch):
    monkeypatch.setattr(state, "IDLE_SECONDS", 0)
    with serving(SumModel(slots=1)) as server, connected(server.port) as rival:
        target = StandInTarget(server.port)
        target.add("a", 5)
        target.step()
        ask(rival, Update(0, 0, [1, 2], True))  # which evicts "a"
        target.step()
        assert not target.drafts["a"]
        target.step()
        assert target.drafts["a"]


def test_a_target_that_moves_to_another_drafter_has_drafts_in_its_first_step_there():
    with serving(SumModel()) as first, serving(SumModel()) as second:
        target = StandInTarget(first.port)
        target.add("a", 5)
        target.step()
        target.use(second.port)
        target.step()
        assert target.drafts["a"]
