"""The kernels that look up, grade and merge: the references by hand, and Triton's against the references."""

import copy
import os

import pytest
import torch

from foredraft.kernels.gpu import lookup, merge, tally
from foredraft.kernels.gpu.lookup import END_BITS, END_MASK, Contexts
from foredraft.kernels.gpu.merge import Offer, Rules
from foredraft.kernels.gpu.tally import DRAFTER, EMPTY, HITS, LOOKUP, TRIALS, Tally

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
WIDTH = 6
RULES = Rules(WIDTH, vocabulary=100)


def contexts_of(rows, committed=None, prefill=1, room=1500):
    """These requests, in slots of the reverse order, with rubbish after each one's tokens."""
    tokens = torch.full((len(rows), room), 7, dtype=torch.int32)
    slots = torch.arange(len(rows)).flip(0)
    lengths = torch.zeros(len(rows), dtype=torch.int32)
    for slot, row in zip(slots, rows, strict=True):
        tokens[slot, : len(row)] = torch.tensor(row[:room])
        lengths[slot] = len(row)
    committed = torch.tensor(committed or [1] * len(rows), dtype=torch.int32)
    return Contexts(tokens, lengths, torch.full_like(lengths, prefill), slots, committed, int(lengths.max()))


def moved(values, device):
    """A named tuple with its tensors on a device."""
    return type(values)(*(value.to(device) if isinstance(value, torch.Tensor) else value for value in values))


def find_with_triton(contexts):
    return lookup.find_matches_on_device(moved(contexts, DEVICE)).cpu()


def propose(counts, row, drafts, rules=RULES):
    """Merge for one request, and return its proposal."""
    contexts = contexts_of([row])
    offer = Offer(torch.tensor([drafts], dtype=torch.int64), len(drafts))
    merged = merge.merge(counts, contexts, lookup.find_matches(contexts), offer, rules)
    return [token for token in merged.tokens[0].tolist() if token != EMPTY]


@pytest.fixture
def counts():
    return Tally.empty(1, WIDTH, torch.device("cpu"))


@pytest.mark.parametrize("find", [lookup.find_matches_reference, find_with_triton])
def test_the_match_is_the_longest_and_then_the_latest(find):
    cases = [
        ([1, 2, 3, 9, 2, 3, 8, 1, 2, 3], (3, 3)),
        ([2, 3, 9, 2, 3, 8, 2, 3], (2, 5)),
        ([1, 2, 3], (0, 0)),
        ([5], (0, 0)),
        ([4] * 50, (32, 49)),
        ([*range(10, 1400), 1030, 1031, 1032, 1033, 1034, 1035], (6, 1026)),  # across two programs' blocks
    ]
    matches = find(contexts_of([row for row, _ in cases])).tolist()
    assert [(match >> END_BITS, match & END_MASK) for match in matches] == [found for _, found in cases]
    assert find(contexts_of([[1, 1, 1]], committed=[0])).tolist() == [0]


def test_a_long_match_beats_the_drafter_and_a_short_one_does_not(counts):
    long_match = [*range(10, 40), *range(10, 30)]
    assert propose(counts, long_match, [90, 91, 92]) == [30, 31, 32, 33, 34, 35]
    assert propose(counts, long_match, [90, 91], Rules(2, 100)) == [30, 31]
    assert propose(counts, long_match, [90, 91, 92], RULES._replace(may_copy=False)) == [90, 91, 92]
    assert propose(counts, [1, 2, 3, 1], [90, 91, 92]) == [90, 91, 92]
    assert propose(counts, [1, 2, 3, 1], []) == [2, 3, 1, 2, 3, 1]  # past the context's end, it starts over


def test_a_lookup_ends_before_an_id_that_is_no_token(counts):
    assert propose(counts, [*range(10, 32), 100, 33, *range(10, 30)], []) == [30, 31]


@pytest.mark.parametrize(
    ("right", "expected"), [([2, 3, 4, 5], [2, 3, 4, 5, 1, 2]), ([90, 91, 92, 9], [90, 91, 92])]
)
def test_the_worth_of_a_match_is_learnt_from_what_is_committed_whichever_was_proposed(
    counts, right, expected
):
    row = [1, 2, 3, 4, 5, 1] if right[0] == 2 else [*range(10, 40), *range(10, 30)]
    first_choice = propose(counts, row, [90, 91, 92])
    for _ in range(30):
        propose(counts, row, [90, 91, 92])
        tally.grade(counts, contexts_of([row + right], committed=[4]))
    assert first_choice != propose(counts, row, [90, 91, 92]) == expected


def test_grading_counts_each_position_up_to_the_first_wrong_guess(counts):
    row = [*range(10, 40), *range(10, 30)]
    propose(counts, row, [30, 91, 32])
    verdicts = tally.grade(counts, contexts_of([[*row, 30, 31, 32, 77]], committed=[4]))
    assert verdicts.tolist() == [[LOOKUP, 1]]
    totals = counts.by_kind.sum(0)
    assert totals[DRAFTER, TRIALS].tolist() == [1, 1, 0, 0, 0, 0]
    assert totals[DRAFTER, HITS].tolist() == [1, 0, 0, 0, 0, 0]
    assert totals[LOOKUP, TRIALS].tolist() == [1, 1, 1, 1, 0, 0]
    assert totals[LOOKUP, HITS].tolist() == [1, 1, 1, 0, 0, 0]


def test_a_new_request_is_not_graded_on_the_guesses_that_its_slot_still_holds(counts):
    propose(counts, [*range(10, 40), *range(10, 30)], [30])
    verdicts = tally.grade(counts, contexts_of([[1, 2, 3, 30]], prefill=3))
    assert (verdicts.tolist(), int(counts.by_kind.sum())) == ([[DRAFTER, EMPTY]], 0)


def test_a_confidence_comes_to_stand_for_how_often_such_drafts_are_right(counts):
    offer = Offer(torch.tensor([[50]]), 1, torch.tensor([[0.9]]))
    contexts = contexts_of([[1, 2, 3]])
    for trial in range(200):
        merged = merge.merge(counts, contexts, lookup.find_matches(contexts), offer, RULES)
        tally.grade(counts, contexts_of([[1, 2, 3, 50 if trial % 4 == 0 else 51]]))
    assert merged.chances[0, 0] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("has_confidences", "may_copy"), [(True, True), (False, True), (True, False)])
def test_triton_gives_the_references_results_round_after_round(has_confidences, may_copy):
    """Few distinct tokens make matches of many lengths. One request outgrows the longest context."""
    room = 60
    rows = [torch.randint(3, (length,)).tolist() for length in (2, 20, 50)] + [[1, 2, 200] * 9]
    expected_tally = Tally.empty(len(rows), WIDTH, torch.device("cpu"))
    actual_tally = Tally(
        **{name: copy.deepcopy(part).to(DEVICE) for name, part in vars(expected_tally).items()}
    )
    for step in range(8):
        committed = torch.randint(0, 4, (len(rows),)).tolist()
        for row, count in zip(rows, committed, strict=True):
            row += torch.randint(3, (count,)).tolist()
        contexts = contexts_of(rows, committed, prefill=3, room=room)
        drafts = torch.randint(3, (len(rows), 5))
        drafts[0, step % 5 :] = EMPTY
        confidences = torch.rand(len(rows) + 2, 5) * 1.3 - 0.2
        confidences[1, 1] = torch.nan
        offer = Offer(drafts, min(step, 4), confidences if has_confidences else None)
        rules = Rules(WIDTH - step % 3, vocabulary=100, may_copy=may_copy, head_start=step % 2 / 2)

        matches = lookup.find_matches_reference(contexts)
        verdicts = tally.grade_reference(expected_tally, contexts)
        expected = merge.merge_reference(expected_tally, contexts, matches, offer, rules)
        on_device = moved(contexts, DEVICE)
        assert torch.equal(find_with_triton(contexts), matches)
        assert torch.equal(tally.grade_on_device(actual_tally, on_device).cpu(), verdicts)
        actual = merge.merge_on_device(
            actual_tally, on_device, matches.to(DEVICE), moved(offer, DEVICE), rules
        )
        torch.testing.assert_close(tuple(moved(actual, "cpu")), tuple(expected))
        for name, part in vars(expected_tally).items():
            assert torch.equal(getattr(actual_tally, name).cpu(), part), name
    assert expected_tally.by_kind.sum() > 20
