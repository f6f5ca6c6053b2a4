"""What can be checked of infra/ without a container engine or Kubernetes."""

import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from foredraft.cli.inputs.configs import read_config
from foredraft.cluster.config import Limits, parse_config
from foredraft.cluster.placement.hardware import ACCELERATOR_LABEL, Node, identify
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place
from tests.support.kuberay import ARGUMENTS, CLUSTER, GROUPS, OBJECTS, SERVICE
from tests.support.source import ROOT

INFRA = ROOT / "infra"
SCHEMA = INFRA.parent.parent / "shared/data/rayservice-v1.schema.json"
HEAD = CLUSTER["headGroupSpec"]["template"]["spec"]
WORKERS = [group["template"]["spec"] for group in GROUPS.values()]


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
    jsonschema.validate(SERVICE, closed(json.loads(SCHEMA.read_text())["properties"]["spec"]))


def test_its_serve_config_is_ours_and_fits_its_worker_groups(tmp_path):
    (tmp_path / "serve.yaml").write_text(SERVICE["serveConfigV2"])
    nodes = []
    for group in GROUPS.values():
        pod = group["template"]["spec"]
        gpus = pod["containers"][0]["resources"]["limits"]["amd.com/gpu"]
        assert group["rayStartParams"]["num-gpus"] == str(gpus)
        hardware = identify({"GPU": gpus}, group["labels"])
        assert identify({"GPU": gpus}, pod["nodeSelector"]) == hardware
        assert group["labels"][ACCELERATOR_LABEL] in hardware.accelerator_types
        nodes += [
            Node(f"{hardware.name}{index}", "", hardware, gpus, 96) for index in range(group["maxReplicas"])
        ]
    placement = place(deployment_specs(read_config(tmp_path / "serve.yaml"), nodes), nodes)
    assert placement.room == {"Drafter": 2, "Target-mi300x": 31, "Target-mi355x": 31}
    assert read_config(INFRA / "acceptance.yaml").speculation.method == "draft_model"


def variables(pod):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in pod["containers"][0]["env"]}


def test_nothing_in_kubernetes_cuts_a_drain_short():
    drain_s = parse_config(ARGUMENTS).limits.drain_s
    for pod in WORKERS:
        # Serve stops a replica `drain_s` before its node's time is up, so a replacement needs more than that.
        node_seconds = float(variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain_s < node_seconds < pod["terminationGracePeriodSeconds"]
    assert HEAD["terminationGracePeriodSeconds"] > drain_s
    assert SERVICE["rayClusterDeletionDelaySeconds"] > drain_s
    _, hook = HEAD["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert (ROOT / hook.removeprefix("/opt/foredraft/")).is_file()


def is_on_the_node(pod, container, path):
    on_node = {volume["name"] for volume in pod["volumes"] if "hostPath" in volume}
    mounts = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in on_node]
    return any(Path(path).is_relative_to(mount) for mount in mounts)


@pytest.mark.parametrize("pod", WORKERS)
def test_what_a_worker_compiles_outlives_its_pod(pod):
    (worker,) = pod["containers"]
    caches = dict(re.findall(r"(\w+)_CACHE_DIR=(\S+)", (INFRA / "Dockerfile").read_text()))
    assert caches.keys() == {"TRITON", "TORCHINDUCTOR", "NUMBA"}
    assert all(is_on_the_node(pod, worker, path) for path in [*caches.values(), "/root/.cache/vllm"])

    (init,) = pod["initContainers"]
    _, script, kept, jit_dir = init["command"]
    assert (ROOT / script.removeprefix("/opt/foredraft/")).is_file()
    assert init["image"] == worker["image"]
    assert all(mount in worker["volumeMounts"] for mount in init["volumeMounts"])
    assert is_on_the_node(pod, init, kept)
    assert jit_dir == variables(pod)["AITER_JIT_DIR"]
    assert str(Path(jit_dir).parent) in [mount["mountPath"] for mount in init["volumeMounts"]]
    assert not is_on_the_node(pod, init, jit_dir)  # two images may run on a node during an upgrade


def test_a_pod_finds_aiters_modules_of_its_own_image_and_none_of_another(tmp_path, monkeypatch):
    prepare = runpy.run_path(str(INFRA / "keep_aiter_builds.py"))["prepare"]
    package = tmp_path / "image/aiter"
    (package / "jit").mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError('no GPU')")
    (package / "jit/shipped.so").write_text("old")
    monkeypatch.syspath_prepend(package.parent)

    def modules_of(pod):
        prepare(tmp_path / "node", tmp_path / pod)
        return {path.name: path.read_text() for path in (tmp_path / pod).glob("*.so")}

    assert modules_of("first") == {"shipped.so": "old"}
    (tmp_path / "first/built.so").write_text("built")
    assert modules_of("second") == {"shipped.so": "old", "built.so": "built"}
    assert not (tmp_path / "second/build").resolve().is_relative_to(tmp_path / "node")  # where the locks are

    (package / "jit/shipped.so").write_text("newer")
    assert modules_of("upgraded") == {"shipped.so": "newer"}


def test_the_head_keeps_its_state_in_the_redis_of_the_same_file():
    service = OBJECTS["Service"]
    redis = OBJECTS["StatefulSet"]["spec"]["template"]
    options = CLUSTER["gcsFaultToleranceOptions"]
    assert options["redisAddress"] == f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert service["spec"]["selector"] == redis["metadata"]["labels"]
    assert options["redisPassword"]["valueFrom"] == variables(redis["spec"])["REDIS_PASSWORD"]


def test_an_upgrade_adds_one_pod_of_each_group_at_a_time():
    assert SERVICE["upgradeStrategy"]["type"] == "NewClusterWithIncrementalUpgrade"
    assert CLUSTER["enableInTreeAutoscaling"]  # KubeRay refuses that strategy without it
    surge = SERVICE["upgradeStrategy"]["clusterUpgradeOptions"]["maxSurgePercent"] / 100
    for group in GROUPS.values():
        assert group["maxReplicas"] * surge == 1
        assert group["minReplicas"] == 0  # or else both clusters hold that many throughout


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


def test_the_collector_takes_both_protocols_and_it_and_the_store_have_bounded_memory():
    stack = INFRA / "observability"
    services = yaml.safe_load((stack / "compose.yaml").read_text())["services"]
    collector = yaml.safe_load((stack / "collector.yaml").read_text())
    assert collector["receivers"]["otlp"]["protocols"].keys() == {"grpc", "http"}
    refuses_from_mib = collector["processors"]["memory_limiter"]["limit_mib"]
    assert refuses_from_mib < int(services["collector"]["mem_limit"].removesuffix("m"))
    assert "memory.max_traces=" in services["jaeger"]["command"][0]
    assert services["jaeger"]["mem_limit"]


@pytest.mark.parametrize(("words", "token"), [("head mi300", "x"), ("worker cpu", "x"), ("head cpu", "")])
def test_the_launch_script_refuses_to_start_without_what_it_needs(words, token):
    env = os.environ | {"RAY_AUTH_TOKEN": token}
    result = subprocess.run([INFRA / "launch.sh", *words.split()], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")


def environment_of_ray(folder, words, **exported):
    """Run the launch script with a stand-in for `ray`, and return the variables that this was given."""
    stand_in = folder / "ray"
    stand_in.write_text("#!/bin/sh\nenv")
    stand_in.chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "RAY_AUTH_TOKEN": "x", **exported}
    output = subprocess.check_output([INFRA / "launch.sh", *words.split()], env=env, text=True)
    return dict(line.split("=", 1) for line in output.splitlines())


def test_a_bare_node_drains_and_waits_for_its_head_as_a_pod_does(tmp_path):
    drain = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    patience = "RAY_gcs_rpc_server_reconnect_timeout_s"
    worker = environment_of_ray(tmp_path, "worker cpu 127.0.0.1:1", RAY_REDIS_ADDRESS="127.0.0.1:2")
    assert float(worker[drain]) > Limits().drain_s
    assert worker[drain] == variables(WORKERS[0])[drain]
    assert worker[patience] == variables(WORKERS[0])[patience]
    assert environment_of_ray(tmp_path, "head cpu")[drain] == variables(HEAD)[drain]

    without_redis = environment_of_ray(tmp_path, "worker cpu 127.0.0.1:1", **{drain: "5"})
    assert without_redis[drain] == "5"
    assert patience not in without_redis
