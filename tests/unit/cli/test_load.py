"""The load generator and its figures, over a stand-in for a sender."""

import asyncio

import pytest

from foredraft.cli.load import Measurement, Sample, ServerError, choose_prompts, interleave, measure
from foredraft.results import Acceptance


def sample(text="", tokens=2, first=0.1, last=0.2, acceptance=None):
    return Sample(text, tokens, first, last, acceptance or Acceptance())


class StandInSender:
    """Echoes a prompt, which is a number, after yielding to the event loop that many times."""

    def __init__(self):
        self.in_flight = 0
        self.in_flight_at_each_send = []

    async def send(self, prompt):
        if isinstance(prompt, Exception):
            raise prompt
        self.in_flight += 1
        self.in_flight_at_each_send.append(self.in_flight)
        for _ in range(prompt):
            await asyncio.sleep(0)
        self.in_flight -= 1
        return sample(text=str(prompt))


def test_a_request_is_sent_as_soon_as_another_ends_and_samples_keep_the_prompts_order():
    sender = StandInSender()
    measurement = asyncio.run(measure(sender, [50, 1, 40, 2, 3, 4], concurrency=3))
    assert sender.in_flight_at_each_send == [1, 2, 3, 3, 3, 3]
    assert [each.text for each in measurement.samples] == ["50", "1", "40", "2", "3", "4"]


def test_a_failed_request_is_counted_and_the_run_goes_on():
    ended = []
    prompts = [1, ServerError("busy"), ServerError("busy"), 2]
    measurement = asyncio.run(measure(StandInSender(), prompts, 1, on_reply=lambda: ended.append(True)))
    figures = measurement.summary()
    assert (figures.requests, figures.failed, figures.errors) == (2, 2, ["busy"])
    assert len(ended) == 4


def test_any_other_error_ends_the_run():
    with pytest.raises(ConnectionError):
        asyncio.run(measure(StandInSender(), [1, ConnectionError(), 2], concurrency=1))


def test_the_figures_follow_their_definitions():
    samples = [
        sample(tokens=11, first=0.2, last=1.2, acceptance=Acceptance(rounds=4, proposed=12, accepted=6)),
        sample(tokens=21, first=0.4, last=4.4, acceptance=Acceptance(rounds=16, proposed=48, accepted=4)),
    ]
    figures = Measurement(concurrency=2, seconds=4.0, samples=samples).summary()
    assert figures.output_tokens_per_second == 8
    assert figures.ttft_ms.mean == pytest.approx(300)
    assert figures.tpot_ms.mean == pytest.approx(150)
    assert figures.mean_accepted_length == pytest.approx(1.5)
    assert figures.acceptance_rate == pytest.approx(1 / 6)


def test_a_figure_that_nothing_measured_is_none():
    figures = Measurement(concurrency=1, seconds=1.0, samples=[sample(tokens=1)]).summary()
    assert figures.tpot_ms is None
    assert figures.mean_accepted_length is None
    assert figures.acceptance_rate is None


def test_histograms_of_different_lengths_add_up():
    samples = [sample(acceptance=Acceptance(histogram=counts)) for counts in [(1, 2), (), (10, 20, 30)]]
    assert Measurement(concurrency=1, seconds=1.0, samples=samples).acceptance.histogram == (11, 22, 30)


@pytest.mark.parametrize(
    ("concurrency", "requests", "expected"), [(1, None, "abc"), (2, None, "abca"), (8, 2, "ab")]
)
def test_a_run_has_every_prompt_and_two_for_each_client_unless_told(concurrency, requests, expected):
    assert choose_prompts(list("abc"), concurrency, requests) == list(expected)


def test_workloads_are_mixed_one_prompt_at_a_time():
    assert interleave([list("abc"), list("1"), list("xy")]) == list("a1xbyc")
