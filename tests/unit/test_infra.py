"""What can be checked of infra/ without a container engine or Kubernetes."""

import json
import os
import shutil
import subprocess

import jsonschema
import pytest
import yaml

from foredraft.cli.inputs.configs import read_config
from foredraft.cluster.placement.hardware import Node, identify
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place
from tests.support.source import ROOT

INFRA = ROOT / "infra"
SCHEMA = INFRA.parent.parent / "shared/data/rayservice-v1.schema.json"
SERVICE = yaml.safe_load((INFRA / "rayservice.yaml").read_text())


def closed(schema):
    """Kubernetes drops a misspelt field without a word, so refuse any that the schema lacks."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False, **schema}
        if schema.get("type") == "object" and "properties" in schema
        else schema
    )


@pytest.mark.skipif(not SCHEMA.exists(), reason="KubeRay's schema is not at hand")
def test_the_rayservice_fits_kuberays_schema():
    jsonschema.validate(SERVICE["spec"], closed(json.loads(SCHEMA.read_text())["properties"]["spec"]))


def test_its_serve_config_is_ours_and_fits_its_worker_groups(tmp_path):
    (tmp_path / "serve.yaml").write_text(SERVICE["spec"]["serveConfigV2"])
    nodes = []
    for group in SERVICE["spec"]["rayClusterConfig"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        gpus = pod["containers"][0]["resources"]["limits"]["amd.com/gpu"]
        assert (pod["nodeSelector"], group["rayStartParams"]["num-gpus"]) == (group["labels"], str(gpus))
        nodes.append(Node(group["groupName"], "", identify({"GPU": gpus}, group["labels"]), gpus, 96))
    placement = place(deployment_specs(read_config(tmp_path / "serve.yaml"), nodes), nodes)
    assert placement.room == {"Drafter": 2, "Target-mi300x": 7, "Target-mi355x": 7}
    assert read_config(INFRA / "acceptance.yaml").speculation.method == "draft_model"


@pytest.mark.skipif(not shutil.which("promtool"), reason="it needs promtool")
@pytest.mark.parametrize(
    "words", ["test rules alerts_test.yaml", "check config --syntax-only prometheus.yaml"]
)
def test_promtool_accepts_the_alerts_and_the_config(words):
    result = subprocess.run(
        ["promtool", *words.split()], cwd=INFRA / "observability", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_file_that_compose_mounts_is_there():
    stack = INFRA / "observability"
    services = yaml.safe_load((stack / "compose.yaml").read_text())["services"].values()
    files = [
        v.split(":")[0]
        for service in services
        for v in service.get("volumes", ())
        if v.startswith("./") and v.endswith(":ro")
    ]
    assert len(files) == 6
    assert all(yaml.safe_load((stack / name).read_text()) for name in files)


@pytest.mark.parametrize(("words", "token"), [("head mi300", "x"), ("worker cpu", "x"), ("head cpu", "")])
def test_the_launch_script_refuses_to_start_without_what_it_needs(words, token):
    env = os.environ | {"RAY_AUTH_TOKEN": token}
    result = subprocess.run([INFRA / "launch.sh", *words.split()], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")
