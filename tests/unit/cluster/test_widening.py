"""Steps that widen for lookups, as a planner and its controller shape them on a made-up GPU."""

import mmap

import numpy as np
import pytest

from foredraft.cluster.ladder import ladder
from foredraft.cluster.policies.costs import verifying_on_gpu
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting, RoundParts
from foredraft.engine.launch.planning import Planner, Planning
from foredraft.engine.length_table import UNSET, ZERO_LENGTHS, read_shape

pytestmark = pytest.mark.simulation

COPY_SURVIVAL = 0.97 ** np.arange(1, 16)


class MadeUpGpu:
    """It serves one request. A step takes 10 ms, a draft 1 ms, and a width's rows what `row_seconds` says."""

    def __init__(self, is_trimmed, row_seconds=lambda width: 0.0001 * width):
        drafting = Drafting(widths=ladder(15), looks_up=True, is_trimmed=is_trimmed)
        self.controller = LengthController(ladder(7), 8, guess=verifying_on_gpu, drafting=drafting)
        self._table = mmap.mmap(-1, 1 << 18)
        self._table.write(bytes([UNSET]) * len(self._table))
        self._planner = Planner(self.controller, self._table, Planning(looks_up=True))
        self._planner.write()
        self._row_seconds = row_seconds
        self._rng = np.random.default_rng(0)
        self.rounds_while_probing = 0

    def serve(self, rounds, is_copying, slowdown=1):
        """Return the width of each round."""
        return np.array([self._round(is_copying, slowdown) for _ in range(rounds)])

    def _round(self, is_copying, slowdown):
        width, length = read_shape(self._table, 1)
        length = 0 if length in ZERO_LENGTHS else length
        self.rounds_while_probing += self.controller.is_probing
        right_drafts = min(length, self._rng.geometric(0.3) - 1)
        drafting_seconds = 0.001 * max(length, 1)
        seconds = (0.01 + self._row_seconds(width) + drafting_seconds) * self._rng.lognormal(0, 0.03)
        if is_copying:
            accepted = []
            parts = RoundParts(width, 1 + width, [], length, drafting_seconds)
        else:
            accepted = [right_drafts]
            parts = RoundParts(width, 1 + right_drafts, [length], length, drafting_seconds)
        self._planner.prospects.observe(float(is_copying), is_copying * COPY_SURVIVAL)
        self.controller.observe(1, length, accepted, slowdown * seconds, parts=parts)
        self._planner.write_if_changed()
        return width


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_probes_take_few_rounds_from_lookups_that_serve_the_batch(is_trimmed):
    gpu = MadeUpGpu(is_trimmed)
    gpu.serve(100, is_copying=False)
    widths = gpu.serve(1700, is_copying=True)
    assert np.mean(widths[500:] == 15) > 0.98


@pytest.mark.parametrize(("rounds", "slowdown"), [(100, 3), (30, 10)])
def test_a_slow_spell_while_steps_first_widen_does_not_leave_them_narrow(rounds, slowdown):
    gpu = MadeUpGpu(is_trimmed=False)
    gpu.serve(100, is_copying=False)
    gpu.serve(rounds, is_copying=True, slowdown=slowdown)
    widths = gpu.serve(1700, is_copying=True)
    assert np.mean(widths[1200:] == 15) > 0.95


def test_a_width_that_is_truly_dear_is_retried_only_rarely():
    gpu = MadeUpGpu(is_trimmed=False, row_seconds=lambda width: 0.015 * (width > 7))
    gpu.serve(100, is_copying=False)
    widths = gpu.serve(2000, is_copying=True)
    assert 0 < np.mean(widths[1000:] > 7) < 0.02


def test_a_round_in_which_the_drafter_only_fills_its_cache_is_not_taken_for_a_probe_of_that_length():
    gpu = MadeUpGpu(is_trimmed=False)
    gpu.serve(100, is_copying=False)
    gpu.controller._probed_column = gpu.controller.lengths.index(1)  # as after a probe of length 1
    gpu.controller._credit = -1  # so that no other takes its place
    gpu.serve(100, is_copying=True)
    assert gpu.controller.probe_rounds <= gpu.rounds_while_probing


def test_no_step_is_widened_while_nothing_is_copied():
    assert MadeUpGpu(is_trimmed=False).serve(700, is_copying=False).max() <= 7
