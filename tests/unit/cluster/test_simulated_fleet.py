"""The simulated gateway, the search for a fixed fleet, and the synthetic scenarios."""

from dataclasses import replace

import numpy as np
import pytest

from foredraft.cli.simulate.fleet_setup import FleetOptions, set_up
from foredraft.cluster.config import Limits, Slo
from foredraft.cluster.simulation.fleet import Scenario, simulate_fleet
from foredraft.cluster.simulation.replay import Offered, replay
from foredraft.cluster.simulation.replica import Costs, Request
from foredraft.cluster.simulation.rivals import fewest_replicas
from foredraft.cluster.simulation.scenarios import SCENARIOS
from foredraft.cluster.simulation.sweeps import Point

ACCEPTANCE = Point(0, (0.5,))
SCENARIO = Scenario(
    costs=Costs(round_seconds=lambda batch: 0.01, prefill_token_seconds=1e-5, max_batch=4),
    workloads=(ACCEPTANCE, ACCEPTANCE),
    slo=Slo(ttft_ms=10_000),
    first_replicas=1,
    max_replicas=2,
    gpus=1,
    startup_seconds=20,
    upscale_delay=0,
    downscale_delay=0,
    noise=0,
    seed=0,
    limits=Limits(max_queued_requests=6),
)


def requests_at(*times):
    return [Request(time, prompt_tokens=10, output_tokens=16, rounds=10) for time in times]


@pytest.mark.parametrize(("replicas", "taken"), [(1, 4 + 6), (2, 8 + 6)])
def test_the_gateway_refuses_what_the_batches_and_its_queue_cannot_hold_and_those_miss(replicas, taken):
    run = simulate_fleet(SCENARIO.fixed_at(replicas), requests_at(*[1] * 20))
    assert run.refused == 20 - taken
    assert run.slo_attainment == pytest.approx(taken / 20)


def test_a_pool_at_zero_costs_nothing_and_its_next_request_waits_for_a_start():
    requests = requests_at(1, 301)
    run = simulate_fleet(replace(SCENARIO, min_replicas=0), requests)
    assert {sample.replicas for sample in run.timeline if 200 < sample.seconds <= 300} == {0}
    assert requests[1].first_token - 301 == pytest.approx(20, abs=2)
    assert run.slo_attainment == 0.5


@pytest.mark.parametrize("guess", [0, 1, 17, 40, 999])
def test_the_search_finds_the_fewest_replicas_from_any_guess(guess):
    for needed in range(1, 45):
        assert fewest_replicas(needed.__le__, guess, most=40) == min(needed, 40)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_depends_on_its_seed_alone(name):
    pattern = SCENARIOS[name]
    first, again, other = (pattern.arrivals(seed, count=2000) for seed in (1, 1, 2))
    assert np.array_equal(first.seconds, again.seconds)
    assert not np.array_equal(first.seconds[:100], other.seconds[:100])
    assert len(first.seconds) == pytest.approx(2000, rel=0.1)
    assert first.prompt_tokens.mean() == pytest.approx(pattern.sizes.prompt_tokens, rel=0.12)


def replay_of(scenario, requests, replicas):
    costs = scenario.costs
    work = Offered(
        arrived=np.array([request.arrived for request in requests]),
        prefill_seconds=np.array([request.prompt_tokens for request in requests])
        * costs.prefill_token_seconds,
        rounds=np.array([request.rounds for request in requests]),
    )
    round_seconds = np.array([costs.round_seconds(batch) for batch in range(costs.max_batch + 1)])
    return replay(work, round_seconds, replicas, scenario.limits.room(replicas * costs.max_batch))


@pytest.mark.simulation
def test_the_compiled_replay_serves_and_refuses_just_as_one_simulated_replica_does():
    rng = np.random.default_rng(0)
    requests = []
    for arrived in rng.exponential(1 / 9, 3000).cumsum().tolist():
        rounds = int(rng.integers(60))
        requests.append(Request(arrived, int(rng.integers(1, 2000)), rounds + 1, rounds, finished=np.inf))
    costs = Costs(lambda batch: 0.01 + 0.001 * batch, prefill_token_seconds=3e-5, max_batch=8)
    scenario = replace(SCENARIO, costs=costs)

    assert simulate_fleet(scenario.fixed_at(1), requests).refused > 0
    assert replay_of(scenario, requests, 1).finished == pytest.approx([each.finished for each in requests])


@pytest.mark.simulation
@pytest.mark.parametrize("replicas", [7, 9])
def test_the_compiled_replay_attains_what_a_simulated_fleet_does_with_the_gateways_router(replicas):
    setup = set_up(FleetOptions(scenario="prompts"))
    requests = setup.requests[:15_000]
    simulated = simulate_fleet(setup.scenario.fixed_at(replicas), requests).slo_attainment

    served = replay_of(setup.scenario, requests, replicas)
    for request, first_token, finished in zip(requests, *served, strict=True):
        request.first_token = first_token
        request.finished = finished
    assert np.mean([request.meets(setup.scenario.slo) for request in requests]) == pytest.approx(
        simulated, abs=0.02
    )
