"""What the gateway concludes from Serve's details."""

import pytest

from foredraft.deployments.gateway.serve_details import ApplicationDetails, HttpDetails
from foredraft.deployments.gateway.status import describe_failures


@pytest.mark.parametrize(
    ("options", "is_exposed", "url"),
    [
        ({}, False, "http://127.0.0.1:8000"),
        ({"host": None}, False, "http://127.0.0.1:8000"),
        ({"host": "127.0.0.1", "port": 9}, False, "http://127.0.0.1:9"),
        ({"host": "::1"}, False, "http://[::1]:8000"),
        ({"host": "0.0.0.0"}, True, "http://127.0.0.1:8000"),
        ({"host": "10.0.0.1"}, True, "http://10.0.0.1:8000"),
    ],
)
def test_only_a_host_that_others_can_reach_counts_as_exposed(options, is_exposed, url):
    http = HttpDetails.model_validate(options)
    assert (http.listens_beyond_loopback, http.url) == (is_exposed, url)


@pytest.mark.parametrize(
    ("name", "states", "can_serve"),
    [
        ("Target", ["STARTING", "RUNNING"], True),
        ("Target", ["STARTING", "PENDING_MIGRATION"], True),
        ("Target", ["UPDATING"], True),
        ("Target", ["STARTING", "STOPPING"], False),
        ("Target-cpu", [], True),  # scaled to zero
        ("Drafter", ["RUNNING"], False),
    ],
)
def test_an_application_can_serve_with_a_running_target_or_a_pool_to_wake(name, states, can_serve):
    replicas = [{"replica_id": state, "state": state} for state in states]
    deployment = {"target_num_replicas": len(states), "replicas": replicas}
    assert ApplicationDetails(deployments={name: deployment}).can_serve is can_serve


def test_a_failure_is_its_cause_without_serves_traceback():
    deployments = {
        "Target": {
            "status": "DEPLOY_FAILED",
            "message": "Traceback:\n  ...\nx.DeployError: no room\nat all\n",
        },
        "Drafter": {"status": "UNHEALTHY", "message": "Traceback:\n  ...\nRuntimeError: it hangs"},
        "Gateway": {"status": "HEALTHY", "message": "fine"},
    }
    application = ApplicationDetails(status="DEPLOY_FAILED", message="see below", deployments=deployments)
    assert describe_failures(application) == ["Target: no room\nat all", "Drafter: RuntimeError: it hangs"]


def test_a_config_that_could_not_be_built_is_a_failure_of_the_application():
    application = ApplicationDetails(status="DEPLOY_FAILED", message="unknown option\n")
    assert describe_failures(application) == ["The latest config was not deployed: unknown option"]
