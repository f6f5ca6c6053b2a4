"""How a target tells vLLM which proposal lengths will occur."""

from hypothesis import given
from hypothesis import strategies as st

from foredraft.cluster.ladder import ladder
from foredraft.engine.launch.lengths import declaring_schedule


@given(longest=st.integers(1, 15), max_batch=st.integers(1, 300))
def test_the_declared_schedule_gives_every_length_nearly_every_batch_size(longest, max_batch):
    lengths = ladder(longest)
    covered = []
    near_the_largest_batch = set()
    for first_batch, last_batch, length in declaring_schedule(lengths, max_batch):
        covered += range(first_batch, last_batch + 1)
        if last_batch > max_batch - len(lengths):
            near_the_largest_batch.add(length)

    assert covered == list(range(1, max_batch + 1))
    if max_batch >= len(lengths):
        assert near_the_largest_batch == set(lengths)
