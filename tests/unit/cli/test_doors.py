"""The commands that read a config, given one with a door."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app
from tests.support.models import TRAINED


def model(name, **args):
    args = {"model": TRAINED["eagle3"].target, "speculation": False, "hardware": "mi300x", **args}
    args.setdefault("target.engine_args.served_model_name", name)
    return {"name": name, "import_path": "foredraft:build", "route_prefix": None, "args": args}


@pytest.fixture
def run(tmp_path):
    def run(command, behind, *entries, options=()):
        door = {"name": "door", "import_path": "foredraft:gateway", "args": {"applications": behind}}
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump({"applications": [door, *entries]}))
        return CliRunner().invoke(app, [command, str(path), *options], catch_exceptions=False)

    return run


def test_check_goes_through_every_application_and_names_the_faulty_ones(run):
    result = run("check", ["a", "bb"], model("a", slo={"ttft": 1}), model("b", modle=1), options=["--json"])
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["ok"]) == (1, False)
    assert [problem.partition(":")[0] for problem in answer["problems"]] == ["a", "b"]
    assert "did you mean 'b'" in answer["applications"]["door"]["advice"][0]


@pytest.mark.parametrize("options", [[], ["--app", "a"]], ids=["the file", "one model"])
def test_apply_refuses_two_models_of_one_name_before_it_looks_for_a_cluster(run, options):
    twin = model("b", **{"target.engine_args.served_model_name": "a"})
    result = run("apply", ["a", "b"], model("a"), twin, options=options)
    assert result.exit_code == 1
    assert "a and b both serve `a`" in result.output


def test_check_of_one_model_minds_the_names_behind_its_door(run):
    missing = {"model": "./missing", "target.engine_args.served_model_name": "a"}
    result = run("check", ["a", "b"], model("a", **missing), model("b", **missing), options=["--app", "a"])
    assert "a and b both serve `a`" in result.output


def test_a_door_behind_a_door_is_refused(run):
    result = run("check", ["door"])
    assert result.exit_code == 1
    assert "door is a door" in result.output


@pytest.mark.parametrize(("replicas", "fits"), [(4, True), (5, False)])
def test_plan_counts_the_gpus_of_all_the_models_together(run, replicas, fits):
    models = [model(name, **{"target.min_replicas": replicas}) for name in "ab"]
    result = run("plan", ["a", "b"], *models, options=["--nodes", "mi300x", "--json"])
    assert (result.exit_code == 0, json.loads(result.stdout)["fits"]) == (fits, fits)


def test_a_model_that_is_left_on_the_doors_route_is_refused(run):
    routed = model("a")
    del routed["route_prefix"]
    result = run("apply", ["a"], routed)
    assert result.exit_code == 1
    assert "give a `route_prefix: null`" in " ".join(result.output.split())
