"""How `foredraft apply` orders a change on a real Serve with two GPUs, where the targets are stand-ins."""

import sys
from dataclasses import replace

import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema
from typer.testing import CliRunner

from foredraft.cli.apply.printed import printed_text
from foredraft.cli.inputs.configs import read_config_file
from foredraft.cli.main import app as command
from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.rollout import Rollout
from foredraft.deployments.autoscaling import last_decision
from foredraft.deployments.changing.applying import apply_plan
from foredraft.deployments.changing.building import Build, WantedApplication
from foredraft.deployments.changing.planning import plan_change
from foredraft.deployments.changing.replaced import remember_replaced
from foredraft.deployments.changing.running import read_application, read_details
from foredraft.deployments.changing.versions import deploy, unmet_demands
from foredraft.deployments.gateway.access import key_digest
from foredraft.deployments.startup.nodes import running_cluster
from tests.support.changing import kill_controller
from tests.support.raycluster import ray_cluster
from tests.support.serving import wait_for
from tests.support.stand_in_app import with_stand_ins

pytestmark = [pytest.mark.engine, pytest.mark.alone]

ONE_TARGET = {"model": "a/model", "hardware": "mi300x"}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster([{"num_gpus": 2, "labels": {"foredraft/hardware": "mi300x"}}]) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        serve.start(proxy_location="Disabled")
        with with_stand_ins(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Build, "check", lambda build, nodes, needs_hub: None)  # there is no such model
            yield cluster


@pytest.fixture
def apply(cluster, tmp_path):
    """Apply these changes to `ONE_TARGET`, and return what was printed. The exit code must be `exits`."""

    def run(changes, *options, exits=0):
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(ONE_TARGET | changes))
        words = [
            "apply",
            str(path),
            "--app",
            "llm",
            "--address",
            cluster.address,
            "--patience",
            "2",
            *options,
        ]
        result = CliRunner().invoke(command, words, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result.output

    return run


def replicas(pool="Target", app="llm"):
    return {
        each.replica_id for each in read_details(app).deployment(pool).replicas if each.state == "RUNNING"
    }


def plan_for(changes, **options):
    entry = ServeApplicationSchema(name="llm", import_path="foredraft:build", **options)
    request = WantedApplication(parse_config(ONE_TARGET | changes), entry)
    return plan_change(request, read_application("llm"), running_cluster())


def squat(**options):
    """Start an actor that is not Foredraft's, and takes a GPU."""
    return ray.remote(num_gpus=1, num_cpus=0, **options)(type("Squatter", (), {})).remote()


def leave_unfinished(changes):
    """Do what `apply` has done if it is interrupted while a new target waits for a node."""
    plan = plan_for(changes)
    for step in plan.steps:
        remember_replaced("llm", plan.fallback[step.name], step.deployment)
    deploy(plan.entry, "Gateway", [step.deployment for step in plan.steps])
    wait_for(lambda: len(read_details("llm").deployment("Target").replicas) == 2)


def test_a_first_config_starts_the_application_and_the_same_again_changes_nothing(apply, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "the-key")
    assert "Target starts." in apply({})
    assert len(replicas()) == 1
    assert apply({}) == "llm: nothing changes.\n"


def test_a_shell_without_the_api_key_does_not_open_the_api(apply):
    digest = read_application("llm").api_key_digest
    printed = apply({"slo": {"ttft_ms": 700}})
    assert "in place: slo.ttft_ms: 1000 -> 700" in printed
    assert "outdated" not in printed
    assert digest is not None
    assert read_application("llm").api_key_digest == digest


def test_a_target_that_started_in_a_fixed_pool_reports_to_the_policy_once_the_pool_scales(apply):
    def reason():
        decision = last_decision("llm", "Target")
        return decision and decision.reason

    before = replicas()
    apply({"target": {"max_replicas": 2}})
    wait_for(lambda: reason() == "idle", what="the target's report", pause=0.2)
    assert replicas() == before


def test_a_change_whose_replicas_cannot_start_is_undone(apply):
    before = replicas()
    printed = apply({"target": {"env": {"FAILS": "a secret"}}}, exits=1)
    assert "the change was undone, since Target could not start: the stand-in was told to fail" in printed
    assert "a secret" not in printed
    assert replicas() == before
    assert serve.status().applications["llm"].deployments["Target"].status != "DEPLOY_FAILED"


def test_no_target_is_stopped_for_hardware_that_no_node_has(apply):
    before = replicas()
    printed = apply({"hardware": "mi355x"}, exits=1)
    assert "Target restarts if a node with room for it joins" in printed
    assert "for 1 GPU on one mi355x node, and stopping an old replica would not make room" in printed
    assert replicas() == before


def test_going_back_from_a_change_that_was_left_unfinished_keeps_the_old_target(apply):
    before = replicas()
    leave_unfinished({"hardware": "mi355x"})
    assert "this undoes an unfinished change" in apply({})
    assert replicas() == before


def test_a_change_that_is_followed_again_is_undone_if_it_fails(apply):
    before = replicas()
    leave_unfinished({"hardware": "mi355x"})
    assert "the change was undone" in apply({"hardware": "mi355x"}, exits=1)
    assert read_application("llm").specs[0].hardware.name == "mi300x"
    assert replicas() == before


def test_no_pool_is_removed_until_one_that_takes_its_place_serves(apply):
    before = replicas()
    printed = apply({"hardware": ["mi355x", "cuda"]}, exits=1)
    assert "no target of the new hardware has a node" in printed
    assert replicas() == before
    # A replica that still waited would have an autoscaler bring a node for a pool that is gone.
    wait_for(lambda: not unmet_demands(), 20, "the removed pools to ask for no node", pause=0.2)


def test_the_running_config_takes_the_place_of_one_that_serve_refused(apply):
    before = replicas()
    refused = {"name": "llm", "import_path": "foredraft:build", "args": {"modle": 1}}
    _get_global_client().deploy_apps(ServeDeploySchema(applications=[refused]))
    wait_for(lambda: read_details("llm").status == "DEPLOY_FAILED", pause=0.2)
    assert "takes the place of a config that Serve refused" in apply({})
    wait_for(lambda: read_details("llm").status == "RUNNING", pause=0.2)
    assert replicas() == before


def test_a_pool_of_other_hardware_is_added_beside_the_running_one(apply):
    before = replicas()
    printed = apply({"hardware": ["mi300x", "mi355x"]})
    assert "Target-mi355x has waited 2 s for 1 GPU on one mi355x node" in printed
    assert "Target-mi355x is removed." in apply({})
    assert replicas() == before


def test_the_room_that_a_change_gives_to_drafters_or_takes_from_them_counts_for_the_targets(apply):
    remote = {"placement": "disaggregated", "speculation": {"model": "a/drafter"}, "drafter": {"gpus": 1}}
    assert "Service will pause" in apply(remote, "--dry-run")
    assert "has waited" not in apply(remote)
    printed = apply({}, "--patience", "60")
    assert "Target restarts, a new replica first" in printed
    assert "Target: 0 of 1 up to date, 1 outdated" in printed
    wait_for(lambda: len(read_details("llm").deployment("Target").replicas) == 1, pause=0.2)


def test_a_replica_that_has_room_stops_no_old_one_however_long_its_process_takes_to_start():
    elsewhere = squat(label_selector={"foredraft/hardware": "mi355x"})  # which waits for as many GPUs
    wait_for(unmet_demands)
    plan = plan_for({}, runtime_env={"env_vars": {"FOREDRAFT_API_KEY": "another-key"}})
    assert {step.name: step.reasons for step in plan.steps} == {
        "Target": ["runtime_env.env_vars.FOREDRAFT_API_KEY changes"],
        "Gateway": ["the API key changes"],
    }
    said = []
    apply_plan(plan, patience_seconds=0.1, say=said.append)
    ray.kill(elsewhere)
    assert not [line for line in said if "has waited" in line]
    assert "Target: 0 of 1 up to date, 1 outdated, 1 pending" in said
    assert read_application("llm").api_key_digest == key_digest("another-key")


def test_old_replicas_stop_first_if_the_room_is_taken_after_all():
    wait_for(lambda: ray.available_resources().get("GPU") == 1)
    before = replicas()
    plan = plan_for({"target": {"engine_args": {"max_num_seqs": 1}}})
    assert not plan.pauses_service
    squatter = squat()
    ray.get(squatter.__ray_ready__.remote())
    said = []
    apply_plan(plan, patience_seconds=3, say=said.append)
    ray.kill(squatter)
    assert "Target has waited 3 s for 1 GPU on one mi300x node, so an old replica stops first." in said
    assert "It is the only target, so service pauses until the new one has loaded." in said
    assert len(replicas() - before) == 1


def test_settings_reach_the_running_targets_though_the_new_minimum_has_no_room(apply):
    target = {"min_replicas": 5, "engine_args": {"max_num_seqs": 1}}
    before = replicas()
    assert "Serve starts its other replicas when there is room" in apply(
        {"target": target, "slo": {"ttft_ms": 9}}
    )
    answers = serve.get_deployment_handle("Target", "llm").broadcast("ttft_ms").results()
    assert sorted(answers) == [(9, 9), (1000, 9)]
    assert len(unmet_demands()) == 3
    assert before < replicas()


def test_a_full_cluster_rolls_old_replicas_first_and_one_at_a_time(apply):
    before = replicas()
    printed = apply({"target": {"min_replicas": 2}})
    assert "Target restarts, old replicas first" in printed
    assert "Service will pause" not in printed
    assert "Target: 0 of 2 up to date, 1 outdated" in printed
    assert len(replicas() - before) == 2


def test_as_many_old_replicas_stop_as_a_larger_one_needs(apply):
    printed = apply({"target": {"min_replicas": 2, "tensor_parallel_size": 2}})
    assert "Service will pause" in printed
    assert len(replicas()) == 1
    assert read_application("llm").specs[0].gpus == 2


def test_a_dry_run_says_that_a_lone_target_without_room_pauses_service(apply):
    lone = {"tensor_parallel_size": 2}
    apply({"target": lone})
    before = replicas()
    printed = apply({"target": lone | {"engine_args": {"max_num_seqs": 2}}}, "--dry-run")
    assert "Service will pause until a new target has loaded." in printed
    assert apply({"target": lone}) == "llm: nothing changes.\n"
    assert replicas() == before


def test_printed_configs_change_in_place_and_outlive_a_change_to_their_neighbour(apply, tmp_path):
    def deploy_printed(args):
        path = tmp_path / "args.yaml"
        path.write_text(yaml.safe_dump({"model": "a/model", "hardware": "cpu", **args}))
        file = read_config_file(path)
        (entry,) = yaml.safe_load(printed_text(file, {"default": file.config("default")}, "git"))[
            "applications"
        ]
        entry |= {"import_path": "tests.support.stand_in_app:build", "route_prefix": "/git"}
        neighbour = {"name": "llm", "import_path": entry["import_path"], "args": ONE_TARGET}
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[entry, neighbour]), _blocking=True)

    def ttft_ms(app):
        return sorted(serve.get_deployment_handle("Target", app).broadcast("ttft_ms").results())

    deploy_printed({"slo": {"ttft_ms": 5}})
    before = replicas(app="git")
    deploy_printed(
        {"slo": {"ttft_ms": 6, "attainment": 0.5}, "target": {"min_replicas": 2, "max_replicas": 4}}
    )
    wait_for(lambda: ttft_ms("git") == [(5, 6), (6, 6)], pause=0.5)
    assert before < replicas(app="git")

    before = replicas(app="git") | replicas()
    apply({"slo": {"ttft_ms": 7}})
    kill_controller()
    wait_for(lambda: replicas(app="git") | replicas() == before, pause=0.5)
    assert apply({"slo": {"ttft_ms": 7}}, "--dry-run") == "llm: nothing changes.\n"
    stored = _get_global_client().get_serve_details()["applications"]
    assert stored["git"]["deployed_app_config"]
    assert not stored["llm"].get("deployed_app_config")


# Each test from here on starts its own targets, and waits while Serve spends all of its tries or patience.


@pytest.fixture
def afresh():
    for name in serve.status().applications:
        serve.delete(name)


@pytest.mark.long
@pytest.mark.usefixtures("afresh")
def test_a_limit_on_the_replicas_of_a_node_leaves_no_room_there():
    def plan_capped(sequences):
        changes = {"target": {"engine_args": {"max_num_seqs": sequences}}}
        return plan_for(changes, deployments=[{"name": "Target", "max_replicas_per_node": 1}])

    apply_plan(plan_capped(1), patience_seconds=2, say=print)
    before = replicas()
    plan = plan_capped(2)
    assert plan.pauses_service  # though the node has a free GPU

    surge = Rollout(surge_percent=100)
    mistaken = [replace(step, deployment=step.deployment.with_rollout(surge)) for step in plan.steps]
    said = []
    apply_plan(replace(plan, steps=mistaken), patience_seconds=2, say=said.append)
    assert "Target has waited 2 s for 1 GPU on one mi300x node, so an old replica stops first." in said
    assert len(replicas() - before) == 1


@pytest.mark.long
@pytest.mark.usefixtures("afresh")
def test_a_replica_whose_process_starts_slowly_is_waited_for_though_another_has_no_room(apply, tmp_path):
    slow_python = tmp_path / "python"
    slow_python.write_text(f'#!/bin/sh\nsleep 6\nexec {sys.executable} "$@"\n')
    slow_python.chmod(0o755)
    apply({"target": {"min_replicas": 2}})
    larger = {"target": {"min_replicas": 2, "tensor_parallel_size": 2}}
    plan = plan_for(larger, runtime_env={"py_executable": str(slow_python)})
    apply_plan(plan, patience_seconds=2, say=print)
    assert len(replicas()) == 1
    assert read_application("llm").specs[0].gpus == 2


@pytest.mark.long
@pytest.mark.usefixtures("afresh")
def test_a_change_is_undone_if_a_new_replica_dies_and_the_rest_cannot_start(apply, tmp_path):
    fault = tmp_path / "fault"
    apply({"target": {"min_replicas": 2}})
    old = replicas()

    def kill_the_first_new_replica(line):
        if line.startswith("Target: 1 of 2 up to date") and not fault.exists():
            fault.touch()
            running = read_details("llm").deployment("Target").running
            (first,) = [replica for replica in running if replica.replica_id not in old]
            psutil.Process(first.pid).kill()

    plan = plan_for({"target": {"min_replicas": 2, "env": {"FAILS_IF": str(fault)}}})
    with pytest.raises(DeployError, match="the change was undone, since Target could not start"):
        apply_plan(plan, patience_seconds=60, say=kill_the_first_new_replica)
    assert len(replicas()) == 2


@pytest.mark.long
@pytest.mark.usefixtures("afresh")
def test_giving_up_a_further_replica_that_cannot_start_keeps_the_one_that_serves(apply, tmp_path):
    fault = tmp_path / "fault"
    target = {"env": {"FAILS_IF": str(fault)}}
    apply({"target": target})
    before = replicas()
    fault.touch()
    leave_unfinished({"target": target | {"min_replicas": 2}})
    wait_for(lambda: read_details("llm").deployment("Target").failed_to_start, 180, pause=1)

    assert "Target keeps running" in apply({"target": target})
    assert replicas() == before
    wait_for(lambda: read_details("llm").status == "RUNNING", pause=0.2)
