"""Calls that programs written against an earlier release make."""

from foredraft.cluster.memory import ModelSize, cache_budget
from foredraft.drafters.review import Review

GIB = 1 << 30


def test_memory_is_calculated_without_what_a_drafters_reserve_needs():
    assert cache_budget(100 * GIB, 7 * GIB, 0.5) == 40 * GIB
    assert ModelSize(GIB, 2, 4, 32, 4, 1024).token_bytes(ranks=1) == 256
    without_width = {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    assert ModelSize.from_config(without_width, GIB).token_bytes(ranks=1) == 256


def test_a_reviews_fields_keep_their_places():
    review = Review([], {}, ["a problem"], ["some advice"])
    assert (review.problems, review.advice) == (["a problem"], ["some advice"])
