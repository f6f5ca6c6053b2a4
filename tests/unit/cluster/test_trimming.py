"""A length for each request, and room for lookups, on made-up machines."""

import mmap

import numpy as np
import pytest

from foredraft.cluster.ladder import ladder
from foredraft.cluster.policies.copying import Prospects, Shape, best_shape
from foredraft.cluster.policies.costs import verifying_on_cpu, verifying_on_gpu
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting, RoundParts
from foredraft.cluster.prices import Prices, is_worth_another_pass, lengths_worth_verifying
from foredraft.engine.launch.planning import Planner, Planning
from foredraft.engine.length_table import READS_PROMPTS_LATER, UNSET, read_prices, read_shape

pytestmark = pytest.mark.simulation

WIDTHS = (0, 2, 4)
CHANCES = np.array([[0.9, 0.9, 0.9, 0.9], [0.6, 0.5, 0.0, 0.0], [0.02, 0.9, 0.9, 0.9]])


@pytest.mark.parametrize(
    ("by_width", "lengths"),
    [((0, 0, 0), [4, 2, 0]), ((0, 1, 2), [4, 1, 0]), ((0, 1.5, 3), [2, 0, 0]), ((0, 2, 4), [0, 0, 0])],
)
def test_a_draft_is_verified_if_its_survival_is_above_the_price_of_a_row(by_width, lengths):
    assert lengths_worth_verifying(CHANCES, WIDTHS, Prices(0, 0, by_width)).tolist() == lengths


def test_free_rows_go_to_the_likeliest_drafts_of_the_whole_batch():
    three_free_rows = Prices(0, 0, (0, 0, 6))
    assert lengths_worth_verifying(CHANCES, (0, 1, 4), three_free_rows).tolist() == [3, 0, 0]


def test_a_pass_is_worth_more_when_more_requests_gain_from_it():
    prices = Prices(draft_pass=0.2, row=0.1)
    assert is_worth_another_pass(np.array([0.9]), batch=1, prices=prices)
    assert not is_worth_another_pass(np.array([0.3]), batch=1, prices=prices)
    assert not is_worth_another_pass(np.array([0.9, 0.1, 0.1, 0.1]), batch=4, prices=prices)
    assert is_worth_another_pass(np.array([0.9, 0.9, 0.1, 0.1]), batch=4, prices=prices)


def cpu_seconds(batch, width, passes):
    """Verifying, with twelve rows free, and drafting."""
    return 0.1 * max(1, batch * (1 + width) / 12), 0.002 + 0.005 * passes


def serve_trimmed(controller, batch, rounds, skill):
    """Draft and trim by the controller's prices, and return the rate over plain decoding's."""
    rng = np.random.default_rng(0)
    tokens = 0
    seconds = 0
    for _ in range(rounds):
        length = controller.plan[batch]
        prices = controller.model.prices(controller.tiers)[controller.current_tier()]
        chances = rng.beta(skill, 1, (batch, length))
        passes = min(length, 1)
        while passes < length and is_worth_another_pass(chances[:, :passes].prod(1), batch, prices):
            passes += 1
        proposed = lengths_worth_verifying(chances[:, :passes], controller.model.widths, prices)
        right = (rng.random(chances.shape) < chances).cumprod(1).sum(1)
        accepted = np.minimum(right, proposed)
        verifying, drafting = cpu_seconds(batch, proposed.mean(), passes)
        drafting = drafting if length else 0
        parts = RoundParts(
            proposed.mean(),
            1 + accepted.mean(),
            proposed.tolist(),
            passes,
            drafting or None,
            (right > 0).tolist() if length else [],
        )
        noisy_seconds = verifying * rng.normal(1, 0.04) + drafting
        controller.observe(batch, length, accepted.tolist(), noisy_seconds, parts=parts)
        tokens += 1 + accepted.mean()
        seconds += verifying + drafting
    return tokens / seconds * cpu_seconds(batch, 0, 0)[0]


@pytest.mark.parametrize(("skill", "least_alone"), [(4, 2.3), (0.01, 0.97)])
def test_trimming_gains_for_one_client_and_does_not_lose_after_a_jump_to_sixteen(skill, least_alone):
    drafting = Drafting(widths=ladder(23), is_trimmed=True)
    controller = LengthController((0, 7), 64, guess=verifying_on_cpu, drafting=drafting)
    alone = serve_trimmed(controller, batch=1, rounds=150, skill=skill)
    assert alone > least_alone
    assert controller.speedup.over_plain == pytest.approx(alone, rel=0.1)
    assert serve_trimmed(controller, batch=16, rounds=300, skill=skill) > 0.97


@pytest.mark.parametrize(("are_timed", "probes_at"), [(True, [256, 768]), (False, [256, 320, 384])])
def test_plain_steps_are_tried_again_soon_only_if_they_could_not_be_timed(are_timed, probes_at):
    controller = LengthController((0, 7), 64, fixed=7)
    lengths = []
    for _ in range(probes_at[-1] + 8):
        length = controller.plan[1]
        lengths.append(length)
        controller.observe(1, length, [length], 0.1 if length or are_timed else None)
    assert [index for index in range(1, len(lengths)) if lengths[index] < lengths[index - 1]] == probes_at


def test_a_stall_in_the_first_timed_round_does_not_leave_it_probing_plain_steps_on_end():
    drafting = Drafting(widths=ladder(23), is_trimmed=True)
    controller = LengthController((0, 7), 64, guess=verifying_on_cpu, drafting=drafting)
    for accepted, seconds in ((1, 0.4), (0, 0.15)):
        controller.observe(1, 7, [accepted], seconds, parts=RoundParts(5, 1 + accepted, [5], 5, seconds / 4))
    assert serve_trimmed(controller, batch=1, rounds=60, skill=4) > 2
    assert controller.probe_rounds < 15


def test_fast_lookups_do_not_raise_the_price_of_the_drafters_drafts():
    drafting = Drafting(widths=ladder(23), looks_up=True, is_trimmed=True)
    controller = LengthController((0, 7), 64, guess=verifying_on_cpu, drafting=drafting)
    table = mmap.mmap(-1, 1 << 18)
    table.write(bytes([UNSET]) * len(table))

    def price_of_a_pass():
        Planner(controller, table, Planning(looks_up=True, trims_on_host=True)).write()
        return read_prices(table, 1, len(controller.model.widths)).draft_pass

    serve_trimmed(controller, batch=1, rounds=100, skill=4)
    before = price_of_a_pass()
    verifying, drafting_seconds = cpu_seconds(batch=1, width=23, passes=1)
    for _ in range(50):
        whole_copy = RoundParts(23, 24, [], 1, drafting_seconds, [True])
        controller.observe(1, 7, [], verifying + drafting_seconds, parts=whole_copy)

    assert controller.lookup_gains()[0] > 2
    assert price_of_a_pass() == pytest.approx(before, rel=0.2)


def serve_until(controller, batch, condition):
    """Serve until the condition holds, and return how many rounds that took."""
    for rounds in range(2000):
        if condition():
            return rounds
        serve_trimmed(controller, batch, rounds=1, skill=4)
    pytest.fail("it never came to that")


def idle_at_sixteen():
    """A controller that drafts for one client, and has learnt not to for sixteen."""
    drafting = Drafting(widths=ladder(23), is_trimmed=True)
    controller = LengthController((0, 7), 64, guess=verifying_on_cpu, drafting=drafting)
    serve_trimmed(controller, batch=1, rounds=150, skill=4)
    serve_trimmed(controller, batch=16, rounds=100, skill=4)
    return controller


def test_prompts_are_put_off_only_where_length_zero_is_chosen_and_not_where_it_is_being_timed():
    controller = idle_at_sixteen()
    serve_until(
        controller, 2, lambda: controller.batch == 2 and controller.is_probing and not controller.plan[2]
    )
    table = mmap.mmap(-1, 1 << 18)
    Planner(controller, table, Planning(may_miss_prompts=True)).write()
    assert read_shape(table, 2) == (0, 0)
    assert read_shape(table, 16) == (0, READS_PROMPTS_LATER)


def test_a_probe_pays_for_waking_the_drafter_but_not_for_a_stall():
    def rounds_until_next_probe(catching_up_seconds):
        controller = idle_at_sixteen()
        serve_until(controller, 16, lambda: controller.is_probing)
        controller.observe_catching_up(catching_up_seconds)
        serve_until(controller, 16, lambda: not controller.is_probing)
        return serve_until(controller, 16, lambda: controller.is_probing)

    assert rounds_until_next_probe(0) < rounds_until_next_probe(1000) < 1000


@pytest.fixture(scope="module")
def gpu_model():
    """A drafter that gets 2.5 drafts accepted, on a machine where rows are nearly free."""
    drafting = Drafting(widths=ladder(15), looks_up=True)
    controller = LengthController(ladder(7), 8, guess=verifying_on_gpu, drafting=drafting)
    for length in ladder(7) * 10:
        seconds = 0.001 * max(length, 1)
        parts = RoundParts(length, 1, [length] * 2, length, seconds)
        controller.observe(
            2, length, [min(2, length), min(3, length)], 0.01 + 0.0002 * length + seconds, parts=parts
        )
    return controller.model


@pytest.mark.parametrize(
    ("share", "least_length", "shape"),
    [(0, 1, Shape(3, 3)), (0.2, 1, Shape(15, 3)), (1, 1, Shape(15, 1)), (1, 0, Shape(15, 0))],
)
def test_steps_widen_for_lookups_and_drop_later_passes_once_lookups_serve_the_batch(
    gpu_model, share, least_length, shape
):
    prospects = Prospects(15)
    for _ in range(50):
        prospects.observe(share, share * 0.95 ** np.arange(1, 16))
    assert best_shape(gpu_model, prospects, 2, 3, least_length, widths=ladder(15)).shape == shape
