"""Step reports on their way from the engine's processes to the replica."""

import threading

import pytest

from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader, StepWriter
from foredraft.telemetry.records import Interval, StepCounts, StepTimes
from tests.support.serving import wait_for

FIRST_VERIFY = Interval(1, 2)
SECOND_VERIFY = Interval(3, 4)
# With a megabyte in each, this many reports overflow the socket's buffer.
LARGE_REPORTS = 12


@pytest.fixture
def open_channel(tmp_path, monkeypatch):
    def open_channel(on_step):
        reader = RoundReader(tmp_path, on_step)
        monkeypatch.setenv(ADDRESS_VARIABLE, reader.address)
        return StepWriter(), reader

    return open_channel


def send_step(writer, number, request="a"):
    writer.send(StepCounts(number, requests=[request], proposed=[0], sampled=[1], had=[0], has=[1]))
    writer.send(StepTimes(number, FIRST_VERIFY, draft=None))


def send_large_steps(writer):
    """Send them from a thread, so that a send that blocks fails the test and does not hang it."""

    def send_all():
        for number in range(LARGE_REPORTS):
            send_step(writer, number, request="a" * 2**20)
        sent.set()

    sent = threading.Event()
    threading.Thread(target=send_all, daemon=True).start()
    assert sent.wait(timeout=20)


def test_counts_and_times_are_joined_in_either_order(open_channel):
    records = []
    writer, reader = open_channel(lambda step: records.extend(step.rounds))
    writer.send(StepTimes(0, FIRST_VERIFY, draft=None))
    writer.send(StepCounts(0, requests=["a"], proposed=[0], sampled=[1], had=[0], has=[1]))
    writer.send(StepCounts(1, requests=["a", "b"], proposed=[2, 0], sampled=[2, 0], had=[1, 0], has=[3, 0]))
    writer.send(StepTimes(1, SECOND_VERIFY, draft=None))
    wait_for(lambda: len(records) == 3)
    reader.close()

    assert [(record.request, record.batch_size, record.verify) for record in records] == [
        ("a", 1, FIRST_VERIFY),
        ("a", 2, SECOND_VERIFY),
        ("b", 2, SECOND_VERIFY),
    ]


def test_a_stalled_reader_blocks_no_step_and_later_gets_every_one(open_channel):
    released = threading.Event()
    numbers = []

    def on_step(step):
        released.wait()
        numbers.append(step.number)

    writer, reader = open_channel(on_step)
    send_large_steps(writer)
    released.set()

    def all_have_arrived():
        # What the socket did not take goes only with a later report.
        writer.send(StepTimes(LARGE_REPORTS, FIRST_VERIFY, draft=None))
        return len(numbers) == LARGE_REPORTS

    wait_for(all_have_arrived)
    reader.close()
    assert numbers == list(range(LARGE_REPORTS))


def test_a_reader_that_has_gone_neither_blocks_nor_fails_a_step(open_channel):
    writer, reader = open_channel(lambda step: None)
    reader.close()
    send_large_steps(writer)
