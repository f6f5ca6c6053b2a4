"""The simulator, against closed forms, and `foredraft simulate` on small files."""

import json
import random

import pytest
from typer.testing import CliRunner

from foredraft.cli.inputs.measurements import read_arrivals, read_sweeps
from foredraft.cli.inputs.tables import FileError
from foredraft.cli.main import app
from foredraft.cluster.simulation.replica import Costs, Request, closed_loop_throughput

HEADER = "model,method,workload,gpu,n,baseline_tok_s,tok_s,per_position"
SWEEPS = f"""{HEADER}
<b>m,eagle3,easy,g,1,400,600,0.9
<b>m,eagle3,easy,g,3,400,1000,0.9 0.8 0.7
<b>m,eagle3,hard,g,1,400,360,0.3
<b>m,eagle3,hard,g,3,400,300,0.3 0.1 0.05
"""


def simulate(*words):
    result = CliRunner().invoke(app, ["simulate", *map(str, words)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout


@pytest.fixture
def sweeps(tmp_path):
    (path := tmp_path / "sweeps.csv").write_text(SWEEPS)
    return path


def test_a_simulated_replica_takes_the_time_that_arithmetic_says():
    costs = Costs(lambda batch: 0.01 + 0.001 * batch, 0.001, 4)
    for concurrency, seconds in (
        (1, 8 * (0.1 + 25 * 0.011)),
        (4, 2 * (0.4 + 25 * 0.014)),
        (8, 2 * (0.4 + 25 * 0.014)),
    ):
        requests = [Request(0, 100, 51, 25) for _ in range(8)]
        assert closed_loop_throughput(costs, concurrency, requests) == pytest.approx(
            8 * 51 / seconds, rel=0.04
        )


def test_length_finds_each_sweeps_best_plain_decoding_among_them(sweeps, tmp_path):
    result = simulate("length", sweeps, "--rounds", 1000, "--json", "--html", tmp_path / "page.html")
    assert [(each["best_length"], each["most_used_length"]) for each in result["sweeps"]] == [(3, 3), (0, 0)]
    assert 0.98 < result["worst_share_of_best"] <= result["mean_share_of_best"] < 1
    assert "<b>m" not in (tmp_path / "page.html").read_text()
    assert "Simulated, not measured" in simulate("length", sweeps, "--rounds", 10)


def test_fleet_compares_both_policies_on_the_same_requests(sweeps, tmp_path):
    rng = random.Random(0)
    rows = [f"{rng.uniform(0, 300):.2f},{rng.randint(50, 400)},{rng.randint(100, 400)}" for _ in range(300)]
    (arrivals := tmp_path / "arrivals.csv").write_text(
        "\n".join(["seconds,prompt_tokens,output_tokens", *rows])
    )
    options = ("--replicas", 3, "--startup", 10, "--mix-period", 300, "--tpot-ms", 50, "--sweep", "easy")
    result = simulate(
        "fleet", arrivals, "--sweeps", sweeps, *options, "--json", "--html", tmp_path / "page.html"
    )
    for policy in ("acceptance_aware", "request_count"):
        assert result[policy]["slo_attainment"] > 0.85
        assert 2 < result[policy]["gpu_hours"] * 3600 / 300 < 9  # replicas, on average


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy sweeps\r\n\r\n" + SWEEPS.replace("\n", "\r\n\r\n"),
        SWEEPS.replace(",", ";").replace(".", ","),
        SWEEPS.replace(",1000,", ',"1,000",').replace("0.9\n", "90%\n").replace("tok_s", "Tok S"),
    ],
)
def test_sweeps_read_the_same_however_they_were_saved(sweeps, tmp_path, text):
    (other := tmp_path / "other.csv").write_bytes(text.encode())
    assert read_sweeps(other) == read_sweeps(sweeps)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_sweeps, "n,tok_s\n1,2", "no column named `baseline_tok_s` or `per_position`"),
        (read_sweeps, f"{HEADER}\nm,x,w,g,2,400,500,0.9", "line 2: per_position should be 2 falling shares"),
        (read_sweeps, f"{HEADER}\nm,x,w,g,1,400,fast,0.9", "line 2: tok_s is 'fast'"),
        (read_sweeps, SWEEPS.replace(",", ";").replace("1000", "1.000"), "a decimal or a thousands mark"),
        (read_arrivals, "timestamp,ContextTokens,GeneratedTokens\n01/02/2024,1,1", "line 2: timestamp is"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, read, text, message):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(FileError, match=message):
        read(path)
