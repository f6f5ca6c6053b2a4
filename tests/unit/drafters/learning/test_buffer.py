import stat
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from foredraft.cluster.policies.gate import Replay
from foredraft.drafters.learning.buffer import BufferLimits, ExampleBuffer
from foredraft.drafters.learning.examples import Example, is_held_out
from foredraft.drafters.learning.scoring import replay_example
from tests.support.learning import example

BYTES = example().features.nbytes


def filled(limits, examples, **options):
    buffer = ExampleBuffer(limits, row_width=4, **options)
    for number, each in enumerate(examples):
        buffer.add(number, each.encode())
    return buffer


def names(examples):
    return [each.request for each in examples]


def test_an_example_comes_back_from_its_encoding():
    given = replace(example(), start=7, features=np.arange(32, dtype=np.int16).reshape(8, 4))
    decoded = Example.decode(given.encode())
    assert (decoded.start, decoded.tokens.tolist()) == (7, list(range(8)))
    assert decoded.features.tolist() == given.features.tolist()


def test_about_a_tenth_of_prompts_are_held_out():
    assert sum(is_held_out([1, 2, token]) for token in range(5000)) == pytest.approx(500, abs=60)


@pytest.mark.parametrize("on_disk", [False, True])
def test_it_keeps_the_latest_that_fit_and_never_draws_a_held_out_one(tmp_path, on_disk):
    limits = BufferLimits(20 * BYTES, most_held_out=2, directory=tmp_path / "buffer" if on_disk else None)
    buffer = filled(limits, [example(str(n), is_held_out=n % 10 == 0) for n in range(50)])
    assert names(buffer.held_out()) == ["30", "40"]
    assert sorted(names(buffer.draw(tokens=1000))) == [str(n) for n in range(31, 50) if n != 40]
    assert buffer.contents().bytes == 20 * BYTES
    files = list(tmp_path.rglob("*.*"))
    assert len(files) == (20 if on_disk else 0)
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)


def test_long_requests_leave_the_gate_as_many_as_it_needs():
    buffer = filled(BufferLimits(16 * BYTES, 64), [example(is_held_out=n % 10 == 0) for n in range(200)])
    assert (buffer.contents().held_out, buffer.contents().requests) == (8, 8)


def test_workers_share_out_a_directory_and_drop_a_damaged_file(tmp_path):
    limits = BufferLimits(1e9, 9, tmp_path)
    filled(limits, [example(str(n)) for n in range(6)])
    (tmp_path / "2.example").write_bytes(b"damaged")
    (tmp_path / "3.example").write_bytes(b"")
    shares = [names(filled(limits, [], rank=rank, workers=2).training()) for rank in range(2)]
    assert shares == [["0", "4"], ["1", "5"]]


@pytest.mark.parametrize("bits", [0x7F80, 0x7FC0, -0x0080])  # infinity, NaN, and minus infinity
def test_features_that_are_not_numbers_or_of_another_width_are_not_kept(bits):
    broken = example()
    broken.features[3, 1] = bits
    assert filled(BufferLimits(1e9, 9), [broken, example(width=8)]).contents().requests == 0


def test_new_examples_soon_catch_up_with_old_ones():
    buffer = filled(BufferLimits(1e9, 9), [example("old")] * 100)
    for _ in range(400):
        buffer.draw(tokens=8)
    for number in range(20):
        buffer.add(100 + number, example("new").encode())
    drawn = Counter(name for _ in range(40) for name in names(buffer.draw(tokens=8)))
    assert drawn["new"] > 2 * 40 / 6


def test_a_reply_is_replayed_from_its_first_token_until_a_draft_is_wrong():
    """The tokens are 0 to 9, and the reply begins at 3. After token n, the right proposal is n + 1 and on."""
    drafts = np.arange(1, 10) + np.array([[1], [2], [3]])
    drafts[1, 2] = 0  # the second draft after token 3, so the next round follows token 5
    assert replay_example(example(tokens=10, reply_start=3), drafts) == Replay(rounds=2, accepted=(2, 1, 1))
