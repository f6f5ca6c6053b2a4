"""The benchmarks that reach into private parts still run, since a change to those breaks nothing else."""

import subprocess
import sys

import pytest

from benchmarks.__main__ import last_document
from tests.support.drafting import ON_GPU
from tests.support.source import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="they measure the CPU platform")]


def results_of(benchmark):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert finished.returncode == 0, finished.stderr
    assert "Traceback" not in finished.stderr
    return last_document(finished.stdout)


def test_the_step_loop_is_timed_live_and_replayed_at_each_batch_size():
    results = results_of("step_loop")
    assert [result["batch"] for result in results] == [6, 64, 64]
    assert all(result["live_us"]["runs"] and result["isolated_us"]["runs"] for result in results)


def test_scaling_decisions_are_timed_without_a_logged_failure():
    assert results_of("scaling")["decision_ms"]["runs"] == 50
