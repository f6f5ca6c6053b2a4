"""A door of two gateways on two nodes, in front of two tiny models. `foredraft apply` deploys it.

`letters` has two targets and a short queue. `asleep` has scaled to zero. Each also has a route of its own,
which leads to its own gateway, so a test can choose between gateways.
"""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest
import ray
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app as command
from foredraft.deployments.changing.building import Build
from tests.support import holding
from tests.support.changing import applied
from tests.support.models import TRAINED
from tests.support.raycluster import ray_cluster
from tests.support.serving import free_port, wait_for

API_KEY = "the-doors-key"
ORIGIN = "http://pages.example"
ROOM = 2 * 2 + 2  # of `letters`: two batches of two, and a queue of two

LETTERS = {
    "model": TRAINED["eagle3"].target,
    "speculation": {"method": "ngram", "num_speculative_tokens": 3},
    "target": {
        "min_replicas": 2,
        "engine_args": {
            "served_model_name": ["letters", "alphabet"],
            "kv_cache_memory_bytes": "8M",
            "max_num_seqs": 2,
            "middleware": "holding.Holding",
            "allowed_origins": [ORIGIN],
            "enable_request_id_headers": True,
            "enable_tokenizer_info_endpoint": True,
            "ssl_ciphers": "HIGH",
        },
    },
    "limits": {"max_queued_requests": 2},
}
ASLEEP = {
    "model": TRAINED["mtp"].target,
    "speculation": {"method": "none"},
    "target": {
        "min_replicas": 0,
        "downscale_delay_s": 600,
        "engine_args": {"served_model_name": "asleep", "kv_cache_memory_bytes": "8M"},
    },
}


class Door:
    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, headers={"authorization": f"Bearer {API_KEY}"}, timeout=120
        )
        (folder / "site").mkdir()
        shutil.copy(holding.__file__, folder / "site")

    def write_config(self, behind=("letters", "asleep"), gateway=None):
        env = {"env_vars": {"FOREDRAFT_API_KEY": API_KEY, "PYTHONPATH": str(self.folder / "site")}}
        tracing = {"tracing": {"directory": str(self.folder / "traces")}}
        door = {"applications": list(behind), "gateway": gateway or {"min_replicas": 2, "max_replicas": 2}}
        applications = [
            {"name": "door", "import_path": "foredraft:gateway", "args": door, "runtime_env": env}
        ]
        for name, args in {"letters": LETTERS, "asleep": ASLEEP}.items():
            entry = {"name": name, "import_path": "foredraft:build", "route_prefix": f"/own/{name}"}
            applications.append(entry | {"args": args | tracing, "runtime_env": env})
        config = {
            "proxy_location": "HeadOnly",
            "http_options": {"host": "127.0.0.1", "port": self.port},
            "applications": applications,
        }
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        return path

    def apply(self, *options, **changes):
        return applied(self.write_config(**changes), self.cluster.address, *options)

    def status(self, app=None):
        status = self.http.get("/foredraft/status").raise_for_status().json()
        return status if app is None else status["applications"][app]

    def names(self):
        """What `/v1/models` lists, which is nothing while no gateway answers."""
        response = self.http.get("/v1/models")
        return [card["id"] for card in response.json()["data"]] if response.is_success else []

    def complete(self, prefix="", headers=None, **fields):
        body = {"model": "letters", "prompt": "Aab", "max_tokens": 8, "temperature": 0} | fields
        return self.http.post(f"{prefix}/v1/completions", json=body, headers=headers)

    def on_targets(self):
        """How many requests the targets of `letters` say that they have."""
        status = self.http.get("/own/letters/foredraft/status").raise_for_status().json()
        return sum(target.get("ongoing_requests", 0) for target in status["targets"])

    @contextlib.contextmanager
    def holding(self, *prefixes):
        """Keep a request at each prefix on its target during the block, and yield the responses' futures."""
        flag = self.folder / "hold"
        flag.touch()
        with ThreadPoolExecutor(len(prefixes)) as pool:
            try:
                yield [pool.submit(self.complete, prefix, {holding.HEADER: str(flag)}) for prefix in prefixes]
            finally:
                flag.unlink()


@pytest.fixture(scope="package")
def door(tmp_path_factory):
    with ray_cluster([{}]) as cluster:
        door = Door(cluster, tmp_path_factory.mktemp("door"))
        ray.init(cluster.address, log_to_driver=False)
        words = ["apply", str(door.write_config()), "--address", cluster.address]
        with mock.patch.object(Build, "check"):  # which takes long, and has tests of its own
            result = CliRunner().invoke(command, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        wait_for(lambda: len(door.names()) == 3, what="both models", pause=0.2)
        yield door
