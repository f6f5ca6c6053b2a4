"""Which of a drafter's long passes count as hung."""

import threading

import pytest

from foredraft.deployments.drafter_health import LONGEST_COMPILATION_SECONDS, HangDetector


@pytest.fixture
def waiting_in():
    """Makes a thread that waits inside a stand-in for a function of the named module."""
    done = threading.Event()

    def start(module):
        inside = threading.Event()
        names = {"__name__": module, "inside": inside, "done": done}
        thread = threading.Thread(target=exec, args=("inside.set(); done.wait()", names))
        thread.start()
        inside.wait()
        return thread

    yield start
    done.set()


def test_a_pass_is_hung_after_twice_the_stall_limit(waiting_in):
    detector = HangDetector(waiting_in("torch.cuda"))
    assert not detector.is_hung(119, stall_s=60)
    assert detector.is_hung(121, stall_s=60)
    assert not detector.is_hung(121, stall_s=90)


def test_a_compilation_gets_far_longer_but_not_for_ever(waiting_in):
    thread = waiting_in("triton.compiler.compiler")
    assert not HangDetector(thread).is_hung(600, stall_s=60)
    assert HangDetector(thread).is_hung(LONGEST_COMPILATION_SECONDS + 1, stall_s=60)
