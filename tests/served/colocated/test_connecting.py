"""What a process prints when it joins a running cluster."""

import os
import subprocess
import sys

import pytest

from tests.support.serving import BIN

pytestmark = [pytest.mark.engine, pytest.mark.alone]

GENERATE = "import foredraft; foredraft.Client(app='none').generate('Hi', max_tokens=1)"


def stderr_of(cluster, *command):
    environment = os.environ | {"RAY_ADDRESS": cluster.ray_address}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_the_client_prints_no_info_lines(cluster):
    assert "INFO" not in stderr_of(cluster, sys.executable, "-c", GENERATE)


def test_the_status_command_prints_no_info_lines(cluster):
    assert "INFO" not in stderr_of(cluster, BIN / "foredraft", "status", "--app", "none")


def refused_for_a_wrong_token(tmp_path, command, *options, **variables):
    config = tmp_path / "config.yaml"
    config.write_text("model: a/model")
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "not-this-clusters"} | variables
    arguments = [BIN / "foredraft", command, config, *options]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    return process


def test_apply_does_not_take_a_wrong_token_for_a_missing_cluster(cluster, tmp_path):
    process = refused_for_a_wrong_token(tmp_path, "apply", "--address", cluster.ray_address, "--dry-run")
    assert "Ray's token is missing or wrong" in process.stderr


def test_check_does_not_take_a_wrong_token_for_a_missing_cluster(cluster, tmp_path):
    process = refused_for_a_wrong_token(tmp_path, "check", "--offline", RAY_ADDRESS=cluster.ray_address)
    assert "Ray's token is missing or wrong" in process.stdout


def test_a_program_that_joined_by_itself_keeps_rays_and_serves_lines(cluster):
    printed = stderr_of(cluster, sys.executable, "-c", f"import ray; ray.init(); {GENERATE}")
    assert "Using address" in printed
    assert "Started <" in printed


def test_serve_logs_warnings_during_a_connection_and_everything_after_it(cluster):
    program = """
import logging
from foredraft.deployments.connecting import join_cluster

logger = logging.getLogger("ray.serve")
with join_cluster("auto"):
    import ray.serve
    logger.info("info while connected")
    logger.warning("warning while connected")
logger.info("info afterwards")
"""
    printed = stderr_of(cluster, sys.executable, "-c", program)
    assert "info while connected" not in printed
    assert "warning while connected" in printed
    assert "info afterwards" in printed
