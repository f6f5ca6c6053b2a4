"""Pairs that the review of headers accepts. Those that it refuses are in `tests/unit/cli/test_check.py`."""

import pytest

from foredraft.drafters.checkpoints.review import review
from tests.support.pair_copy import FOLDERS, PairCopy


@pytest.mark.parametrize("method", FOLDERS)
def test_a_matching_pair_passes_with_nothing_skipped(tmp_path, method):
    pair = PairCopy(tmp_path, method).set_args(target={"tensor_parallel_size": 2})
    if method != "gemma4_mtp":
        pair.set_args(placement="disaggregated")
    findings = review(pair.open())
    assert findings.problems == []
    assert findings.skipped == {}
    assert findings.advice == []


def test_a_target_with_eagle_in_its_name_is_no_drafter(tmp_path):
    pair = PairCopy(tmp_path, "draft_model")
    pair.edit_config("target", architectures=["Eagle2_5_VLForConditionalGeneration"])
    assert review(pair.open()).problems == []


def test_a_short_drafter_that_cuts_no_request_is_only_noted(tmp_path):
    pair = PairCopy(tmp_path, "draft_model").edit_config(max_position_embeddings=256)
    findings = review(pair.open())
    assert findings.problems == []
    assert "context of 256 tokens is less than the target's 1,024" in findings.advice[0]


def test_an_option_of_vllm_that_cannot_take_effect_is_only_noted(tmp_path):
    pair = PairCopy(tmp_path, "draft_model").set_args(target={"engine_args": {"ssl_certfile": "a.pem"}})
    findings = review(pair.open())
    assert findings.problems == []
    assert "set `http_options.ssl_certfile`" in findings.advice[0]
