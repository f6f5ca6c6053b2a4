"""What users stored with the first release still opens. Expected values are that release's own results."""

import json
import shutil
from pkgutil import resolve_name

import pytest
import yaml
from ray.serve.request_router import RequestRouter
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from foredraft.cli.inputs.configs import read_config
from foredraft.cli.main import app
from foredraft.cluster.config import DEFAULT_TARGET
from foredraft.cluster.status import Status, TargetStatus
from tests.support.released import FIRST_RELEASE
from tests.support.source import ROOT

# What the first release gave each row of its stored sweep, for the config and the prompts in the test below.
FINGERPRINTS = ["92aa5937044a93a7", "74d027aa6363c986", "a2ea30c537b20641", "0e2944fef2f561b9"]


def run_json(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def built_deployments(name):
    document = yaml.safe_load((FIRST_RELEASE / name).read_bytes())
    ServeDeploySchema.model_validate(document)
    (application,) = document["applications"]
    return {deployment["name"]: deployment for deployment in application["deployments"]}


@pytest.mark.parametrize("name", ["built-default.yaml", "built-scaling.yaml"])
def test_a_built_config_names_a_router_that_is_still_there(name):
    path = built_deployments(name)["Target"]["request_router_config"]["request_router_class"]
    router = resolve_name(path)
    assert issubclass(router, RequestRouter)
    assert f"{router.__module__}.{router.__name__}" == path


def test_a_built_config_names_a_scaling_policy_that_takes_its_arguments():
    named = built_deployments("built-scaling.yaml")["Target"]["autoscaling_config"]["policy"]
    policy = resolve_name(named["policy_function"])
    assert f"{policy.__module__}.{policy.__name__}" == named["policy_function"]
    assert callable(policy(**named["policy_kwargs"]))


def test_the_commands_read_a_built_config():
    assert read_config(FIRST_RELEASE / "built-default.yaml").model == DEFAULT_TARGET


def test_traces_give_the_same_summary_and_every_round():
    summary = run_json("trace", FIRST_RELEASE / "traces")
    assert (summary["requests"], summary["rounds"], summary["notes"]) == (2, 24, [])
    assert summary["mean_accepted_length"] == pytest.approx(3.0833333)
    assert summary["replicas"][0]["seconds"]["verify"] == pytest.approx(6.855207322)

    (request,) = run_json("trace", FIRST_RELEASE / "traces", "--id", "a67cfb6c")["requests"]
    assert request["output_tokens"] == 64
    assert [step["kind"] for step in request["steps"]] == ["prefill"] + ["round"] * 21


def test_a_status_keeps_every_key_and_value():
    stored = (FIRST_RELEASE / "status.json").read_bytes()
    status = Status.model_validate_json(stored)
    assert isinstance(status.targets[0], TargetStatus)
    written = json.dumps(status.model_dump(mode="json", exclude_unset=True), sort_keys=True)
    assert written == json.dumps(json.loads(stored), sort_keys=True)


def test_a_status_still_feeds_the_simulator():
    result = run_json("simulate", "replica", FIRST_RELEASE / "status.json")
    assert result["output_tokens_per_second"] == pytest.approx(10.5576, rel=0.01)


def test_a_sweeps_table_still_feeds_the_simulator():
    result = run_json("simulate", "length", FIRST_RELEASE / "sweep/sweeps.csv", "--rounds", 300)
    assert [sweep["best_length"] for sweep in result["sweeps"]] == [3, 3]


def test_a_sweep_resumes_without_measuring_again(tmp_path, monkeypatch):
    """The stored rows came without their prompts, so they get the fingerprints of two that are known."""
    monkeypatch.chdir(ROOT)
    folder = shutil.copytree(FIRST_RELEASE / "sweep", tmp_path / "sweep")
    measurements = folder / "measurements.jsonl"
    rows = [json.loads(line) for line in measurements.read_text().splitlines()]
    lines = [json.dumps(row | {"fingerprint": mark}) for row, mark in zip(rows, FINGERPRINTS, strict=True)]
    measurements.write_text("\n".join(lines) + "\n")
    speculation = {"method": "eagle3", "model": "tests/checkpoints/eagle3"}
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({"model": "tests/checkpoints/target", "speculation": speculation}))
    (tmp_path / "easy.txt").write_text("A")
    (tmp_path / "hard.txt").write_text("D")
    (folder / "sweeps.csv").unlink()

    workloads = ["-p", tmp_path / "easy.txt", "-p", tmp_path / "hard.txt"]
    run_json("sweep", config, *workloads, "-l", 3, "-c", 1, "--max-tokens", 32, "-o", folder)

    assert measurements.read_text().splitlines() == lines
    assert (folder / "sweeps.csv").read_text() == (FIRST_RELEASE / "sweep/sweeps.csv").read_text()
