"""The thread of a GPU's clock, with stand-ins for the device's events."""

import threading

import pytest
import torch

from foredraft.engine.worker import timing
from foredraft.telemetry.records import StepTimes
from tests.support.serving import wait_for


@pytest.fixture
def reports(monkeypatch):
    reports: list[StepTimes] = []

    class StandInWriter:
        send = reports.append

    monkeypatch.setattr(timing, "StepWriter", StandInWriter)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    return reports


def time_step(timer, number, synchronize):
    class StandInEvent:
        def __init__(self, **options):
            self.synchronize = synchronize

        def record(self):
            pass

        def elapsed_time(self, later):
            return 1.0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Event", StandInEvent)
        timer.begin_step(number)
        timer.end_step(remote=None)


def test_an_event_that_fails_costs_one_steps_times(reports):
    timer = timing.StepTimer(torch.device("cuda"), capture_text=False)
    time_step(timer, 0, synchronize=lambda: 1 / 0)
    time_step(timer, 1, synchronize=lambda: None)
    wait_for(lambda: reports)
    assert [report.step for report in reports] == [1]


def test_a_thread_that_is_held_up_keeps_a_bounded_number_of_steps(reports, monkeypatch):
    monkeypatch.setattr(timing, "_MAX_UNREPORTED_STEPS", 2)
    entered = threading.Event()
    released = threading.Event()

    def hold():
        entered.set()
        released.wait()

    timer = timing.StepTimer(torch.device("cuda"), capture_text=False)
    time_step(timer, 0, hold)
    assert entered.wait(20)
    for number in range(1, 6):
        time_step(timer, number, hold)
    released.set()
    wait_for(lambda: len(reports) >= 3)
    time_step(timer, 6, hold)
    wait_for(lambda: reports[-1].step == 6)
    assert [report.step for report in reports] == [0, 1, 2, 6]
