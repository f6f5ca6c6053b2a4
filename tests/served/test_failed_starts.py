"""Starts that fail, on a Ray cluster of two nodes, with a stand-in for the hub."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
import ray
from ray import serve

import foredraft
from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.launch import Launch
from foredraft.deployments.start_records import StartRecords
from foredraft.deployments.startup.serve_options import pool_deployment
from tests.support import language
from tests.support.hub import NAME, StandInHub, stand_in_hub
from tests.support.models import CHECKPOINTS
from tests.support.processes import is_alive
from tests.support.raycluster import ray_cluster
from tests.support.serving import free_port, wait_for
from tests.support.source import ROOT
from tests.support.stand_in_replica import StandInReplica

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

FOLDER = CHECKPOINTS / "target"
PLAIN = {"speculation": "none", "hardware": "cpu", "tracing": {"directory": None}}
SMALL = {"engine_args": {"kv_cache_memory_bytes": "8M"}}


@dataclass
class Site:
    hub: StandInHub
    port: int
    nodes: list[str]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with stand_in_hub(FOLDER, tmp_path_factory.mktemp("hub")) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        with ray_cluster([{}]) as cluster:
            ray.init(cluster.address)
            port = free_port()
            serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
            yield Site(hub, port, [node["NodeID"] for node in ray.nodes()])
            serve.shutdown()


def deploy(name, application):
    target = serve.RunTarget(application, name=name, route_prefix=f"/{name}")
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def deploy_stand_ins(name, folder, replicas, **limits):
    """Deploy them with a pool's own options, one to a node, and with the same version each time."""
    target = SMALL | {"min_replicas": replicas}
    config = parse_config(PLAIN | {"model": str(FOLDER), "target": target, "limits": limits})
    (spec,) = deployment_specs(config, [])
    pool = pool_deployment(StandInReplica, config, spec, []).options(max_replicas_per_node=1)
    pool._version = "the same"
    deploy(name, pool.bind(Launch(config, spec, Path(), [spec], []), folder))


def pool_of(name):
    """Serve's details of an application's targets, or None before it has any."""
    details = ray.get(serve.context._get_global_client()._controller.get_serve_instance_details.remote())
    return details["applications"].get(name, {}).get("deployments", {}).get("Target")


def wait_for_pool(name, condition, seconds=120):
    return wait_for(lambda: (pool := pool_of(name)) and condition(pool), seconds, f"{name}'s pool", pause=0.3)


def delays(name, pool):
    records = StartRecords(name, "Target")
    return "".join(records.delay(each.get("node_id"), each["replica_id"]) for each in pool["replicas"])


def loads(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "loads").read_text().split()
    return []


@pytest.mark.long
def test_a_target_outlasts_an_absent_hub_a_broken_download_and_its_own_death(site):
    site.hub.status = 503
    deploy("llm", foredraft.build(PLAIN | {"model": NAME, "target": SMALL}))
    wait_for_pool("llm", lambda pool: "the Hugging Face hub answered 503" in delays("llm", pool))
    (first,) = pool_of("llm")["replicas"]

    site.hub.breaks_downloads = True
    site.hub.status = None
    wait_for_pool("llm", lambda pool: "the hub is unreachable" in delays("llm", pool))
    site.hub.breaks_downloads = False
    replica = psutil.Process(first["pid"])  # still the first, so none of Serve's tries is spent
    engine = wait_for(replica.children, 120, "the engine's first processes")
    replica.kill()

    wait_for_pool("llm", lambda pool: pool["status"] in ("HEALTHY", "DEPLOY_FAILED"), 300)
    assert pool_of("llm")["status"] == "HEALTHY"
    assert not any(map(is_alive, engine))
    url = f"http://127.0.0.1:{site.port}/llm/v1/completions"
    reply = httpx.post(url, json={"prompt": "Aab", "max_tokens": 5, "temperature": 0}, timeout=60).json()
    assert "Aab" + reply["choices"][0]["text"] == language.continued("Aab", 5)
    serve.delete("llm", _blocking=False)


def test_a_lasting_failure_loads_once_on_a_node_and_a_new_deploy_of_that_version_tries_afresh(site, tmp_path):
    for name in [*site.nodes, "go"]:
        (tmp_path / name).touch()
    deploy_stand_ins("broken", tmp_path, replicas=1)
    wait_for_pool("broken", lambda pool: pool["status"] == "DEPLOY_FAILED")
    message = pool_of("broken")["message"]
    assert "failed to start 3 times" in message
    assert message.strip().endswith("DeployError: the weights have the wrong shape")
    assert len(loads(tmp_path)) == len(set(loads(tmp_path)))

    for node in site.nodes:
        (tmp_path / node).unlink()
    deploy_stand_ins("broken", tmp_path, replicas=1, stall_s=61)  # Serve ignores one that changes nothing
    wait_for_pool("broken", lambda pool: pool["status"] == "HEALTHY", 60)


def test_one_bad_node_spends_no_tries_while_another_loads_and_is_tried_again(site, tmp_path):
    bad, good = site.nodes
    (tmp_path / bad).touch()
    deploy_stand_ins("half", tmp_path, replicas=2)
    wait_for_pool("half", lambda pool: "whether other nodes fail" in delays("half", pool))
    wait_for(lambda: good in loads(tmp_path))
    assert "Retrying 5 more time(s)" in pool_of("half")["message"]

    (tmp_path / bad).unlink()
    (tmp_path / "go").touch()
    wait_for_pool("half", lambda pool: pool["status"] == "HEALTHY")
    assert sorted(loads(tmp_path)) == sorted([bad, bad, good])
