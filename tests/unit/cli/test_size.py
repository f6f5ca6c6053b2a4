"""`foredraft size`, on costs whose answer can be worked out by hand."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app
from tests.support.models import TRAINED
from tests.support.released import FIRST_RELEASE
from tests.unit.cli.loopback import stand_in_server

pytestmark = pytest.mark.simulation

MODEL = TRAINED["eagle3"].target
CONFIG = {
    "model": MODEL,
    "speculation": {"method": "eagle3", "model": TRAINED["eagle3"].drafter},
    "target": {"engine_args": {"max_num_seqs": 10}},
    "slo": {"ttft_ms": 20_000, "tpot_ms": 50},
}
# A replica takes 10 ms a token plainly and 5 ms with drafts, at any batch size. With replies of 100 tokens,
# its ten places serve 10 and 20 requests a second.
HEADER = "model,method,gpu,gpus,placement,concurrency,n,baseline_tok_s,tok_s,per_position\n"
TRAFFIC = ["--prompt-tokens", 1, "--output-tokens", 100]


def rows(gpu="mi300x", gpus=2, placement="colocated", speed=1, speed_up=2):
    return "".join(
        f"{MODEL},eagle3,{gpu},{gpus},{placement},{batch},1,{100 * batch * speed},"
        f"{100 * batch * speed * speed_up},1\n"
        for batch in (1, 10)
    )


@pytest.fixture
def size(tmp_path):
    def invoke(*words, sweeps=None, **changes):
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump(CONFIG | changes))
        if sweeps is not None:
            (tmp_path / "sweeps.csv").write_text(HEADER + sweeps)
            words = (*words, "--sweeps", tmp_path)
        return CliRunner().invoke(app, ["size", str(config), *map(str, words)])

    return invoke


def answer(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def gpus_by_way(result):
    return {(way["hardware"], way["placement"]): way["gpus"] for way in result["options"]}


def test_a_rate_takes_the_replicas_that_arithmetic_says_and_a_pool_does_not_pay(size):
    result = answer(size("--rate", 95, *TRAFFIC, "--price", 2.5, "--json", sweeps=rows()))
    assert gpus_by_way(result) == {
        ("mi300x", "plain"): 2 * 10,
        ("mi300x", "colocated"): 2 * 5,
        ("mi300x", "disaggregated"): 2 * 5 + 1,
    }
    assert (result["gpus"], result["replicas"], result["placement"]) == (10, 5, "colocated")
    assert result["cost_per_hour"] == 25
    assert result["cost_per_million_output_tokens"] == pytest.approx(25 / (95 * 100 * 3600 / 1e6))
    assert result["extrapolates"] is False
    findings = " ".join(result["findings"])
    assert "a drafter pool does not pay" in findings
    assert "no costs for mi355x" in findings


def test_a_fleet_of_thousands_is_sized_from_one_cell(size):
    result = answer(size("--rate", 40_000, *TRAFFIC, "--json", sweeps=rows()))
    assert result["replicas"] == pytest.approx(2000, rel=0.03)


@pytest.mark.parametrize(("prices", "hardware"), [((2, 3), "mi355x"), ((2, 6), "mi300x")])
def test_prices_decide_between_kinds_of_hardware(size, prices, hardware):
    words = ["--price", f"mi300x={prices[0]}", "--price", f"MI355X={prices[1]}", "--json"]
    result = answer(size("--rate", 115, *TRAFFIC, *words, sweeps=rows() + rows("MI355X", speed=2)))
    assert gpus_by_way(result)["mi355x", "colocated"] == 2 * 3
    assert result["hardware"] == hardware


def test_a_measured_pool_pays_when_it_saves_more_than_its_drafters_take(size):
    sweeps = rows(gpus=8) + rows(gpus=8, placement="disaggregated", speed_up=4)
    result = answer(size("--rate", 75, *TRAFFIC, "--json", sweeps=sweeps))
    assert (result["placement"], result["gpus"], result["drafters"]) == ("disaggregated", 2 * 8 + 2, 2)
    assert "a drafter pool pays" in " ".join(result["findings"])


def test_a_trace_is_sized_for_its_burst_and_not_for_its_mean(size, tmp_path):
    times = [second / 50 for second in range(3000)] + [3600]  # 50 a second for a minute, and then nothing
    trace = tmp_path / "trace.csv"
    trace.write_text("seconds,prompt_tokens,output_tokens\n" + "".join(f"{time},1,100\n" for time in times))
    result = answer(size("--arrivals", trace, "--json", sweeps=rows(), slo={"ttft_ms": 1000}))
    assert result["replicas"] == 3


@pytest.mark.parametrize("hour", [3, 17])
def test_a_short_peak_in_a_long_trace_is_found_wherever_it_is(size, tmp_path, hour):
    times = sorted([*range(86_400), *(3600 * hour + step / 50 for step in range(15_000))])
    trace = tmp_path / "trace.csv"
    trace.write_text("seconds,prompt_tokens,output_tokens\n" + "".join(f"{time},1,100\n" for time in times))
    assert answer(size("--arrivals", trace, "--json", sweeps=rows(), slo={"ttft_ms": 1000}))["replicas"] == 3


@pytest.mark.parametrize("order", [1, -1])
def test_sweeps_in_several_files_count_as_one_in_any_order(size, tmp_path, order):
    words = []
    for number, row in enumerate(rows().splitlines()[::order]):
        (tmp_path / f"{number}.csv").write_text(HEADER + row)
        words += ["--sweeps", tmp_path / f"{number}.csv"]
    result = answer(size("--rate", 95, *TRAFFIC, *words, "--json"))
    assert (result["replicas"], result["extrapolates"]) == (5, False)


def test_the_verdict_says_if_the_costs_are_of_other_hardware_or_another_model(size):
    result = answer(size("--rate", 1, "--like", "qwen3-8b", "--json", hardware="mi355x"))
    assert result["verdict"].startswith("There are no costs for the config's mi355x.")
    assert "is as fast as Qwen/Qwen3-8B" in result["verdict"]


def test_it_says_when_it_extrapolates_and_its_range_then_widens(size):
    target = {"engine_args": {"max_num_seqs": 40}}
    result = answer(size("--rate", 230, *TRAFFIC, "--json", sweeps=rows(), target=target))
    assert result["extrapolates"] is True
    assert result["replicas"] == 3
    assert result["replicas_range"][1] == 12  # if a replica can do no more than was measured


def test_prompts_that_are_too_long_for_any_fleet_are_named_and_buy_nothing(size):
    words = ["--rate", 1, "--prompt-tokens", 1000, "--prefill-rate", 1000, "--json"]
    result = answer(size(*words, sweeps=rows(), slo={"ttft_ms": 2000, "attainment": 0.99, "tpot_ms": 500}))
    assert result["meets_slo"] is False
    assert result["replicas"] < 10
    assert "of the prompts take longer than `slo.ttft_ms`" in " ".join(result["findings"])


@pytest.mark.parametrize("slo", [{"tpot_ms": 2}, {"ttft_ms": 1}])
def test_no_fleet_is_recommended_if_a_lone_request_is_too_slow(size, slo):
    result = size("--rate", 1, "--json", sweeps=rows(), slo=slo)
    assert result.exit_code == 1
    assert json.loads(result.stdout)["gpus"] is None


def test_costs_come_from_a_released_status_a_live_one_and_a_released_sweep(size):
    slo = {"ttft_ms": 60_000, "tpot_ms": 1000}
    words = ["--rate", 2, "--prompt-tokens", 20, "--output-tokens", 50, "--json"]
    status = FIRST_RELEASE / "status.json"
    stored = answer(size(*words, "--status", status, slo=slo))
    with stand_in_server() as server:
        server.answer_json("/foredraft/status", json.loads(status.read_text()))
        live = answer(size(*words, "--address", server.url, slo=slo))
    swept = answer(size(*words, "--sweeps", FIRST_RELEASE / "sweep", slo=slo))
    assert [way["replicas"] for way in stored["options"]] == [way["replicas"] for way in live["options"]]
    for result in (stored, swept):
        assert (result["gpus"], result["hardware"], result["costs"]) == (0, "cpu", "measured")
        assert result["replicas"] >= 1


def test_published_figures_are_credited_and_another_checkpoint_is_shown_but_not_recommended(size, tmp_path):
    page = tmp_path / "page.html"
    words = ["--rate", 5, "--like", "moonshotai/Kimi-K2.5", "--html", page, "--json"]
    result = answer(size(*words))
    ways = gpus_by_way(result)
    assert ways["mi355x", "colocated"] < ways["mi300x", "colocated"] == result["gpus"]
    assert result["costs"] == "published"
    assert "ROCm blog" in " ".join(result["assumptions"])
    assert page.read_text("utf-8").count('Plotly.newPlot("f') == 2


def test_the_text_has_the_answer_a_plot_and_the_assumptions(size):
    shown = " ".join(size("--rate", 95, *TRAFFIC, sweeps=rows()).stdout.split())
    assert shown.startswith("10 GPUs, as 5 replicas: eagle3 colocated on mi300x.")
    assert "o plain on mi300x" in shown
    assert "Simulated, not measured." in shown


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give either --rate"),
        (["--rate", 1], "nothing is known of how fast"),
        (["--rate", "nan", "--like", "qwen3-8b"], "--rate takes requests a second"),
        (["--rate", 0, "--like", "qwen3-8b"], "--rate takes requests a second"),
        (["--rate", 1, "--price", "mi300=2"], "mi300x"),
        (["--rate", 1, "--price", "cheap"], "--price takes"),
        (["--arrivals", "a.csv", "--prompt-tokens", 5], "a trace has its own"),
    ],
)
def test_bad_input_is_refused_with_its_cause(size, words, cause):
    result = size(*words)
    assert result.exit_code == 1
    assert cause in " ".join(result.output.split())
