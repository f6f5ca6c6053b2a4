"""The simulator against closed forms, and `foredraft simulate` on small files."""

import json
import re
from statistics import fmean
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cluster.simulation.replica import Costs, Request, closed_loop_throughput

SWEEPS = """model,method,workload,gpu,n,baseline_tok_s,tok_s,per_position
<b>m,eagle3,easy,g,1,400,600,0.9
<b>m,eagle3,easy,g,3,400,1000,0.9 0.8 0.7
<b>m,eagle3,hard,g,1,400,360,0.3
<b>m,eagle3,hard,g,3,400,300,0.3 0.1 0.05
"""


def simulate(*words):
    result = CliRunner().invoke(app, ["simulate", *map(str, words)])
    assert result.exit_code == 0, result.output
    return result.stdout


def simulate_json(*words):
    return json.loads(simulate(*words, "--json"))


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweeps") / "sweeps.csv"
    path.write_text(SWEEPS)
    return path


# Eight requests each take 0.1 s to prefill and then 25 rounds. A batch holds four at most.
@pytest.mark.parametrize(
    ("concurrency", "seconds"),
    [(1, 8 * (0.1 + 25 * 0.011)), (4, 2 * (0.4 + 25 * 0.014)), (8, 2 * (0.4 + 25 * 0.014))],
)
def test_a_simulated_replica_takes_the_time_that_arithmetic_says(concurrency, seconds):
    costs = Costs(round_seconds=lambda batch: 0.01 + 0.001 * batch, prefill_token_seconds=0.001, max_batch=4)
    requests = [Request(arrived=0, prompt_tokens=100, output_tokens=51, rounds=25) for _ in range(8)]
    assert closed_loop_throughput(costs, concurrency, requests) == pytest.approx(8 * 51 / seconds, rel=0.04)


# Every draft is accepted, so the 60 tokens after the first take 20 rounds at length 2, and 60 at length 0.
@pytest.mark.parametrize(
    ("concurrency", "tokens_per_second"), [(1, 61 / (0.1 + 20 * 0.02)), (4, 4 * 61 / (0.4 + 60 * 0.03))]
)
def test_replica_uses_the_length_that_the_target_chose_for_the_batch(
    tmp_path, concurrency, tokens_per_second
):
    costs = {
        "batches": [1, 4],
        "lengths": [0, 2],
        "chosen": [2, 0],
        "round_seconds": [[0.01, 0.02], [0.03, 0.04]],
        "survival": [1, 1],
        "prefill_token_seconds": 0.001,
    }
    status = tmp_path / "status.json"
    status.write_text(json.dumps({"targets": [{"costs": costs}]}))
    result = simulate_json("replica", status, "--concurrency", concurrency, "--output-tokens", 61)
    assert result["output_tokens_per_second"] == pytest.approx(tokens_per_second, rel=0.01)


def test_replica_takes_the_chosen_model_from_a_doors_status(tmp_path):
    def status_of(round_seconds):
        costs = {"batches": [1], "lengths": [0], "chosen": [0], "round_seconds": [[round_seconds]]}
        return {"targets": [{"costs": costs | {"survival": [], "prefill_token_seconds": 0}}]}

    status = tmp_path / "status.json"
    status.write_text(json.dumps({"applications": {"fast": status_of(0.01), "slow": status_of(0.1)}}))
    result = simulate_json("replica", status, "--app", "slow", "--output-tokens", 1000)
    assert result["output_tokens_per_second"] == pytest.approx(10, rel=0.01)
    unclear = CliRunner().invoke(app, ["simulate", "replica", str(status)])
    assert unclear.exit_code == 1
    assert "--app, one of fast, slow" in " ".join(unclear.output.split())


@pytest.mark.parametrize(
    ("seconds", "cause"),
    [(None, "targets.0.costs.round_seconds.0.0 is wrong"), (float("inf"), "a finite time")],
)
def test_replica_names_what_is_wrong_with_a_time(tmp_path, seconds, cause):
    costs = {"batches": [1], "lengths": [0], "chosen": [0], "round_seconds": [[seconds]]}
    status = tmp_path / "status.json"
    status.write_text(
        json.dumps({"targets": [{"costs": costs | {"survival": [], "prefill_token_seconds": 0}}]})
    )
    result = CliRunner().invoke(app, ["simulate", "replica", str(status)])
    assert result.exit_code == 1
    assert cause in " ".join(result.output.split())


def test_length_finds_each_sweeps_best_plain_decoding_among_them(sweeps, tmp_path):
    page = tmp_path / "page.html"
    result = simulate_json("length", sweeps, "--rounds", 1000, "--html", page)
    assert [sweep["best_length"] for sweep in result["sweeps"]] == [3, 0]
    assert [sweep["most_used_length"] for sweep in result["sweeps"]] == [3, 0]
    assert 0.98 < result["worst_share_of_best"] <= result["mean_share_of_best"] < 1
    assert "<b>m" not in page.read_text("utf-8")


def test_a_report_says_that_it_is_simulated(sweeps):
    assert "Simulated, not measured" in simulate("length", sweeps, "--rounds", 10)


# The fleet gets steady arrivals of one size. Its mix goes from easy to hard and back once, so only
# acceptance changes what the traffic costs.
SECONDS = 600
PROMPT_TOKENS = 100
OUTPUT_TOKENS = 400
TPOT_SECONDS = 0.05
GOAL = 0.95
REPLICAS = 3
GPUS = 100  # so many that the page's GPU-hours, to two places, tell all the runs apart
# From SWEEPS at length 3, with the command's defaults: a batch of 16, 70% of whose round is fixed, and a
# prefill ten times as fast as plain decoding.
EASY_TOKENS_A_ROUND = 1 + 0.9 + 0.8 + 0.7
HARD_TOKENS_A_ROUND = 1 + 0.3 + 0.1 + 0.05
SWEEP_ROUND_SECONDS = 16 * EASY_TOKENS_A_ROUND / 1000
PREFILL_SECONDS = PROMPT_TOKENS / 4000


def requests_per_second(tokens_a_round):
    """What one replica can serve within the TPOT, worked out without the simulator.

    At that limit a request stays for `OUTPUT_TOKENS * TPOT_SECONDS`, which times the rate is the batch size.
    Each second must hold the rounds at that batch size, and the prefills.
    """
    rounds_a_second = 1 / (TPOT_SECONDS * tokens_a_round)
    fixed_seconds = rounds_a_second * 0.7 * SWEEP_ROUND_SECONDS
    decoding_seconds_a_request = OUTPUT_TOKENS / tokens_a_round * 0.3 * SWEEP_ROUND_SECONDS / 16
    return (1 - fixed_seconds) / (decoding_seconds_a_request + PREFILL_SECONDS)


class Setting(NamedTuple):
    """One row of the page's table of the settings that were tried for Serve's policy."""

    target_ongoing_requests: float
    gpu_hours: float
    attainment: float


class Comparison(NamedTuple):
    """What one run of `simulate fleet` printed and put on its page."""

    result: dict  # what `--json` printed
    replicas: dict  # for each policy, the plotted number of replicas by second
    settings: list[Setting]


@pytest.fixture(scope="module")
def comparison(sweeps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    rows = [f"{second},{PROMPT_TOKENS},{OUTPUT_TOKENS}\n" for second in range(SECONDS + 1)]
    (folder / "arrivals.csv").write_text("seconds,prompt_tokens,output_tokens\n" + "".join(rows))
    page = folder / "page.html"
    options = ["--sweeps", sweeps, "--sweep", "easy", "--mix-period", SECONDS, "--html", page]
    options += ["--replicas", REPLICAS, "--gpus", GPUS]
    options += ["--tpot-ms", 1000 * TPOT_SECONDS, "--attainment", GOAL]
    options += ["--startup", 4, "--upscale-delay", 0, "--downscale-delay", 10]
    result = simulate_json("fleet", folder / "arrivals.csv", *options)

    _, _, body = page.read_text("utf-8").rpartition("<body>")
    return Comparison(result, plotted_replicas(body), listed_settings(body))


def plotted_replicas(body):
    first_figure = re.search(r"Plotly\.newPlot\(\S+, \.\.\.(.*?)\)</script>", body)
    curves, _layout, _config = json.loads(first_figure[1])
    replicas = {}
    for curve in curves:
        seconds = [round(60 * minute) for minute in curve["x"]]
        replicas[curve["name"]] = dict(zip(seconds, curve["y"], strict=True))
    return replicas


def listed_settings(body):
    rows = re.findall(r"<tr><td>(.*?)</td><td>(.*?)</td><td>(.*?)%</td></tr>", body)
    return [Setting(float(setting), float(hours), float(percent) / 100) for setting, hours, percent in rows]


def mean_replicas(by_second, start, end):
    return fmean(count for second, count in by_second.items() if start <= second <= end)


def request_rate(result):
    """The requests a second that were simulated, from the count with which the assumptions begin."""
    count, _, _ = result["assumptions"][0].partition(" requests")
    return int(count.replace(",", "")) / SECONDS


@pytest.mark.simulation
def test_fleet_scales_the_arrivals_to_fill_the_replicas_that_were_asked_for(comparison):
    easy_seconds = 1 / requests_per_second(EASY_TOKENS_A_ROUND)
    hard_seconds = 1 / requests_per_second(HARD_TOKENS_A_ROUND)
    busy_replicas = request_rate(comparison.result) * fmean([easy_seconds, hard_seconds])
    assert 0.75 * REPLICAS < busy_replicas <= REPLICAS  # the arithmetic leaves no room for bursts


@pytest.mark.simulation
def test_fleet_gives_foredrafts_policy_the_replicas_that_acceptance_calls_for(comparison):
    replicas = comparison.replicas["acceptance_aware"]
    needed_when_hard = request_rate(comparison.result) / requests_per_second(HARD_TOKENS_A_ROUND)
    assert mean_replicas(replicas, 270, 330) >= needed_when_hard
    assert mean_replicas(replicas, 540, 600) < 0.75 * needed_when_hard  # it is easy again
    assert comparison.result["acceptance_aware"]["slo_attainment"] >= GOAL


@pytest.mark.simulation
def test_fleet_gives_serves_policy_its_cheapest_setting_that_attains_the_goal(comparison):
    attaining = [setting for setting in comparison.settings if setting.attainment >= GOAL]
    cheapest = min(attaining, key=lambda setting: setting.gpu_hours)
    assert comparison.result["request_count"] == {
        "target_ongoing_requests": cheapest.target_ongoing_requests,
        "gpu_hours": pytest.approx(cheapest.gpu_hours, abs=0.005),
        "slo_attainment": pytest.approx(cheapest.attainment, abs=0.00005),
    }

    # The search went as far as it could: a slightly larger setting misses the goal.
    missing = [setting for setting in comparison.settings if setting.attainment < GOAL]
    nearest = min(setting.target_ongoing_requests for setting in missing)
    assert 1 < nearest / cheapest.target_ongoing_requests < 1.1


@pytest.mark.simulation
def test_fleet_charges_each_policy_for_its_own_replicas_and_compares_the_two(comparison):
    gpu_hours = {}
    for policy, replicas in comparison.replicas.items():
        gpu_hours[policy] = GPUS * fmean(replicas.values()) * max(replicas) / 3600
        assert comparison.result[policy]["gpu_hours"] == pytest.approx(gpu_hours[policy])

    assert comparison.replicas["acceptance_aware"] != comparison.replicas["request_count"]
    saved = gpu_hours["request_count"] - gpu_hours["acceptance_aware"]
    assert comparison.result["gpu_hours_saved"] == pytest.approx(saved / gpu_hours["request_count"])


@pytest.mark.simulation
def test_fleet_gives_the_fixed_fleet_the_replicas_that_hard_traffic_takes_and_no_more(comparison):
    result = comparison.result
    needed_when_hard = request_rate(result) / requests_per_second(HARD_TOKENS_A_ROUND)
    assert needed_when_hard <= result["fixed_at_goal"]["replicas"] < needed_when_hard + 2
    assert result["fixed_at_goal"]["slo_attainment"] >= GOAL
    assert result["fixed"]["slo_attainment"] >= result["acceptance_aware"]["slo_attainment"]
    assert set(comparison.replicas["fixed"].values()) == {result["fixed"]["replicas"]}


@pytest.mark.simulation
@pytest.mark.parametrize(
    "words",
    [
        ["length", "--rounds", 20],
        ["replica"],
        ["fleet", "--scenario", "Fall", "--replicas", 1, "--sweep", "kimi", "--tpot-ms", 30],
    ],
    ids=lambda words: words[0],
)
def test_each_simulation_runs_without_a_file_and_says_where_its_inputs_are_from(words):
    assumptions = " ".join(simulate_json(*words)["assumptions"])
    assert "AMD and Embedded LLM" in assumptions or "is an example" in assumptions


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--scenario", "burst"], "bursts"),
        (["--scenario", "day", "--replicas", 500], "at most 10,000,000 are simulated"),
        (["arrivals.csv", "--scenario", "day"], "not both"),
    ],
)
def test_fleet_refuses_what_it_cannot_simulate(words, cause):
    result = CliRunner().invoke(app, ["simulate", "fleet", *map(str, words)])
    assert result.exit_code == 1
    assert cause in " ".join(result.output.split())
