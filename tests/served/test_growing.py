"""One model grows into several behind a door, on a cluster that outlives Serve. The tests run in order."""

import contextlib
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.changing import applied, apply
from tests.support.models import TRAINED
from tests.support.raycluster import ray_cluster
from tests.support.serving import free_port, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

API_KEY = "the-first-models-key"


def model(name, route, **engine_args):
    engine_args |= {"served_model_name": name, "kv_cache_memory_bytes": "8M"}
    args = {
        "model": TRAINED["eagle3"].target,
        "speculation": "none",
        "target": {"engine_args": engine_args},
        "tracing": {"directory": None},
    }
    return {"name": name, "import_path": "foredraft:build", "route_prefix": route, "args": args}


def door(*behind):
    return {"name": "door", "import_path": "foredraft:gateway", "args": {"applications": list(behind)}}


@dataclass
class Site:
    address: str
    client_address: str
    port: int
    folder: Path

    def config(self, *applications):
        options = {"host": "127.0.0.1", "port": self.port}
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump({"http_options": options, "applications": list(applications)}))
        return path

    def get(self, path, key=API_KEY):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", headers=headers, timeout=60)

    @contextlib.contextmanager
    def watching(self):
        """Ask for the models again and again, and yield the list of the times at which that failed."""
        failed_at = []
        is_done = threading.Event()

        def watch():
            while not is_done.wait(0.1):
                try:
                    self.get("/v1/models").raise_for_status()
                except httpx.HTTPError:
                    failed_at.append(time.monotonic())

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield failed_at
        finally:
            is_done.set()
            thread.join()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    client_port = free_port()
    with ray_cluster([], ray_client_server_port=client_port) as cluster:
        site = Site(
            cluster.address, f"ray://127.0.0.1:{client_port}", free_port(), tmp_path_factory.mktemp("a")
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FOREDRAFT_API_KEY", API_KEY)  # which only this one shell has
            applied(site.config(model("first", "/")), site.address)
        yield site


BROKEN = model("broken", None, middleware="no_such_module.Middleware")


def test_a_door_takes_over_a_models_route_and_key_though_another_model_fails(site):
    config = site.config(model("first", None), BROKEN, door("first", "broken"))
    with site.watching() as failed_at:
        result = apply(config, site.address)
    said = result.stdout + result.stderr
    assert result.returncode == 1, said
    assert "broken: Target could not start" in said
    assert "it asks for the API key of first" in said
    assert said.index("door is applied") < said.index("door now has the route /")
    assert not failed_at or failed_at[-1] - failed_at[0] < 3  # less than a door takes to start

    wait_for(lambda: site.get("/foredraft/status").is_success, what="the route")
    assert site.get("/foredraft/status").json()["app"] == "door"
    assert [card["id"] for card in site.get("/v1/models").json()["data"]] == ["first"]
    assert site.get("/v1/models", key="another").status_code == 401


def test_a_door_keeps_its_model_if_the_one_that_would_replace_it_fails(site):
    result = apply(site.config(model("first", None), BROKEN, door("broken")), site.address)
    assert "door: it would stop serving first, though broken failed" in result.stdout + result.stderr
    assert [card["id"] for card in site.get("/v1/models").json()["data"]] == ["first"]


def test_the_status_warns_of_a_model_that_can_be_reached_without_the_doors_key(site):
    unguarded = model("unguarded", "/unguarded")
    unguarded["args"]["target"]["min_replicas"] = 0
    applied(site.config(model("first", None), unguarded, door("first", "unguarded")), site.address)
    assert site.get("/unguarded/v1/models", key="another").is_success
    warnings = wait_for(lambda: site.get("/foredraft/status").json()["warnings"], what="the warning")
    assert warnings == ["unguarded needs no API key, and can be reached without this door"]


def test_the_model_can_take_its_route_back(site):
    applied(site.config(model("first", "/"), door("first") | {"route_prefix": None}), site.address)
    wait_for(lambda: site.get("/foredraft/status").is_success, what="the route")
    assert site.get("/foredraft/status").json()["app"] == "first"


def test_clients_over_ray_find_their_application_after_serve_is_started_anew(site, monkeypatch):
    program = f"""
import foredraft
addresses = {[site.address, site.client_address]}
clients = [foredraft.Client(address, "first", timeout=60) for address in addresses]
for _ in range(2):
    print([client.generate("Aab", max_tokens=2).completion_tokens for client in clients], flush=True)
    input()
"""
    with monkeypatch.context() as patch:
        patch.setenv("RAY_SERVE_THROUGHPUT_OPTIMIZED", "1")  # which would tie a handle to an event loop
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", program], text=True, **pipes)
    with process:
        try:
            assert process.stdout.readline() == "[2, 2]\n"
            shut_down = f"import ray, ray.serve; ray.init({site.address!r}); ray.serve.shutdown()"
            subprocess.run([sys.executable, "-c", shut_down], check=True, timeout=120)
            applied(site.config(model("first", "/")), site.address)
            assert process.communicate("\n\n", timeout=120)[0] == "[2, 2]\n"
        finally:
            process.kill()
