"""The cost model for sizing, against published measurements and against arithmetic."""

from dataclasses import replace

import pytest

from foredraft.cli.inputs.published import published_curves
from foredraft.cli.size.sources import speeds_of_curve
from foredraft.cluster.simulation.replica import Request, closed_loop_throughput
from foredraft.cluster.simulation.speeds import HOPEFUL, WARY, Speeds


@pytest.mark.parametrize("curve", published_curves(), ids=lambda curve: curve.model)
@pytest.mark.parametrize("concurrency", [8, 16, 32])
def test_fitted_on_4_and_64_it_predicts_the_published_throughputs_between_within_15_percent(
    curve, concurrency
):
    ends = replace(
        curve,
        plain={batch: curve.plain[batch] for batch in (4, 64)},
        drafting={batch: curve.drafting[batch] for batch in (4, 64)},
    )
    for speeds, published in zip(speeds_of_curve(ends), (curve.plain, curve.drafting), strict=True):
        costs, _ = speeds.costs(max_batch=64)
        requests = [Request(0, 1000, 1000, rounds=999) for _ in range(2 * concurrency)]
        predicted = closed_loop_throughput(costs, concurrency, requests)
        assert predicted == pytest.approx(published[concurrency], rel=0.15)


# A request's token takes 10 ms at a batch of 1, and 20 ms at 11: 9 ms and 1 ms more for each request.
TWO_POINTS = Speeds({1: 100, 11: 550}, prefill_token_seconds=0)


def test_beyond_the_measurements_the_last_slope_goes_on():
    assert TWO_POINTS.pace(31)[-1] == pytest.approx(0.040)
    assert TWO_POINTS.pace(31, HOPEFUL)[-1] == pytest.approx(0.030)


def test_the_wary_guess_lets_no_throughput_pass_what_was_measured():
    assert 44 / TWO_POINTS.pace(44, WARY)[-1] == pytest.approx(550)
    estimate = Speeds({1: 100, 11: 550, 44: 2000}, prefill_token_seconds=0, is_estimate=True, largest_run=11)
    assert 44 / estimate.pace(44)[-1] == pytest.approx(2000)
    assert 44 / estimate.pace(44, WARY)[-1] == pytest.approx(550)
