"""A rehearsal on a Ray cluster of several nodes, which declare MI300X and MI355X GPUs in both ways.

The tests share one deployment and run in this order, since the last two take a node and then the config away.
"""

import asyncio
import contextlib
import json
import subprocess
import time
from collections import Counter

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve

import foredraft
from foredraft.cli.sweep.deploying import deploy_on_ray
from foredraft.cluster.config import parse_config
from foredraft.cluster.status import SILENT_ALARM
from tests.support import language
from tests.support.models import TRAINED
from tests.support.processes import frozen
from tests.support.raycluster import ray_cluster
from tests.support.serving import BIN, free_port, read_events, read_trace, streamed_text, wait_for
from tests.support.statuses import answered_status

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

NODES = [
    {"num_gpus": 2, "labels": {"foredraft/hardware": "mi300x"}},
    {"num_gpus": 3, "resources": {"accelerator_type:AMD-Instinct-MI300X-OAM": 1}},
    {"num_gpus": 2, "labels": {"ray.io/accelerator-type": "AMD-Instinct-MI355X-OAM"}},
]
SMALL = {"engine_args": {"kv_cache_memory_bytes": "8M"}}


class Fleet:
    """The application `llm` on the cluster: a target on each kind of GPU, and one drafter that they share."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.port = free_port()
        self.args = {
            "model": TRAINED["dspark"].target,
            "hardware": ["mi300x", "mi355x"],
            "placement": "disaggregated",
            "rehearsal": True,
            # Under `auto`, targets that share a few cores may rightly choose not to draft.
            "speculation": {"model": TRAINED["dspark"].drafter, "num_speculative_tokens": 3},
            "target": {"tensor_parallel_size": 2, **SMALL},
            "drafter": {"hardware": "mi300x", "gpus": 0.5, "deadline_ms": 20_000, **SMALL},
            "tracing": {"directory": str(folder)},
        }

    def deploy(self, changes=None, **others):
        """Deploy `llm` with these changes to its arguments, and any other applications beside it."""
        apps = {"llm": self.args | (changes or {}), **others}
        config = {
            "proxy_location": "HeadOnly",
            "http_options": {"host": "127.0.0.1", "port": self.port},
            "applications": [
                {"name": name, "import_path": "foredraft:build", "route_prefix": f"/{name}", "args": args}
                for name, args in apps.items()
            ],
        }
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config))
        dashboard = f"http://{self.cluster.webui_url}"
        subprocess.run([BIN / "serve", "deploy", self.folder / "config.yaml", "-a", dashboard], check=True)

    def url(self, app="llm"):
        return f"http://127.0.0.1:{self.port}/{app}"

    def status(self, app="llm"):
        """An application's status, which is empty while its gateway does not answer."""
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.url(app)}/foredraft/status", timeout=30).raise_for_status().json()
        return {"targets": [], "waiting": [], "failures": []}

    def target_on(self, hardware):
        (target,) = [target for target in self.status()["targets"] if target["hardware"] == hardware]
        return target

    def wait_for_pairs(self):
        """Wait until both targets use the one drafter, and return that status."""

        def paired():
            status = self.status()
            assert not status["failures"]
            used = {target.get("drafter") for target in status["targets"]}
            running = {drafter["id"] for drafter in status.get("drafters", ())}
            is_paired = len(status["targets"]) == 2 and len(used) == 1 and used == running
            return status if is_paired else None

        return wait_for(paired, 500, "the targets to pair with the drafters", pause=2)

    def command(self, *words):
        return subprocess.run(
            [BIN / "foredraft", *words, "--address", self.cluster.address], capture_output=True, text=True
        )

    def ask(self):
        """Send a burst of requests, check that each is right and was drafted for, and return the replies."""

        async def together():
            client = foredraft.AsyncClient(app="llm")
            return await asyncio.gather(
                *(client.generate("Aab", max_tokens=60, temperature=0) for _ in range(8))
            )

        replies = asyncio.run(together())
        assert {"Aab" + reply.text for reply in replies} == {language.continued("Aab", 60)}
        assert all(reply.acceptance.accepted for reply in replies)
        return replies


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ray_cluster(NODES) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        fleet = Fleet(cluster, tmp_path_factory.mktemp("fleet"))
        fleet.deploy()
        fleet.wait_for_pairs()
        yield fleet


def test_replicas_land_where_the_plan_says(fleet):
    plan = json.loads(fleet.command("plan", fleet.folder / "config.yaml", "--json").stdout)
    status = json.loads(fleet.command("status", "--json").stdout)
    landed = Counter(
        (replica["deployment"], replica["node"]) for replica in status["targets"] + status["drafters"]
    )
    assert landed == Counter((replica["deployment"], replica["node"]) for replica in plan["replicas"])
    declared = {node["NodeID"]: node for node in ray.nodes()}
    where = {name: declared[node] for name, node in landed}
    assert where["Drafter"]["Resources"]["GPU"] == 3  # the one GPU that no pair of ranks could use
    assert "MI355X" in where["Target-mi355x"]["Labels"]["ray.io/accelerator-type"]
    assert ray.available_resources()["GPU"] == 2.5


def test_two_targets_behind_one_gateway_share_one_drafter(fleet):
    def both_have_served():
        if all(target["accepted"] for target in answered_status(fleet.status)["targets"]):
            return True
        fleet.ask()
        return False

    spans = read_trace(fleet.folder, fleet.ask()[0].trace_id)
    wait_for(both_have_served, 60, "both to serve")
    status = answered_status(fleet.status)
    (drafter,) = status["drafters"]
    assert drafter["targets"].keys() == {target["id"] for target in status["targets"] if target["accepted"]}
    assert len(drafter["targets"]) == 2
    assert "drafter" in {span.name for span in spans}
    picture = fleet.command("status").stdout
    assert "rehearsed on the CPU" in picture
    assert picture.count(drafter["id"]) == 3


def test_a_sweep_does_not_wait_for_gpus_that_are_in_use(fleet):
    config = parse_config(fleet.args | {"hardware": "mi355x"})
    with pytest.raises(foredraft.DeployError, match="other applications hold"), deploy_on_ray(config):
        pass


def test_a_refused_deploy_leaves_the_replicas_serving_and_names_its_cause(fleet):
    def replicas():
        status = fleet.status()
        return {replica["id"] for replica in status["targets"] + status["drafters"]}

    def serves_and_is(state):
        """Check that a request is answered, and return whether Serve has the application in this state."""
        answer = httpx.post(f"{url}/v1/completions", json=body, timeout=30).raise_for_status().json()
        assert "Aab" + answer["choices"][0]["text"] == language.continued("Aab", 5)
        assert httpx.get(f"{url}/health").is_success
        states.append(serve.status().applications["llm"].status)
        return states[-1] == state

    url = fleet.url()
    body = {"prompt": "Aab", "max_tokens": 5, "temperature": 0}
    before = replicas()
    states = []
    fleet.deploy({"target": fleet.args["target"] | {"engine_args": {"max_modl_len": 512}}})
    wait_for(lambda: serves_and_is("DEPLOY_FAILED"), 120, "the refusal", pause=0.5)
    assert "DEPLOYING" in states
    cause = "target.engine_args: unknown option 'max_modl_len'; did you mean 'max_model_len'?"
    assert serve.status().applications["llm"].message.endswith(f"exception:\n{cause}")
    for _ in range(10):  # for longer than the gateway keeps what it last saw
        assert serves_and_is("DEPLOY_FAILED")
        time.sleep(0.5)
    assert replicas() == before
    assert cause in fleet.status()["failures"][0]

    fleet.deploy()
    wait_for(lambda: serves_and_is("RUNNING"), 120, "the running config to be back", pause=0.5)
    wait_for(lambda: not fleet.status()["failures"])
    assert replicas() == before


def test_unplaceable_or_unrehearsed_deploys_say_why(fleet, tiny):
    model = {
        "model": tiny.target,
        "hardware": "mi300x",
        "target": {"env": {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}},
    }
    fleet.deploy(
        huge=model | {"target": {"tensor_parallel_size": 2, "engine_args": {"data_parallel_size": 4}}},
        real=model,
    )
    assert wait_for(lambda: fleet.status("huge")["waiting"], 120, pause=1) == [
        "Target: 1 replica waiting for 8 GPUs on one mi300x node"
    ]
    assert httpx.get(fleet.url("huge") + "/v1/models").status_code == 503
    (failure,) = wait_for(lambda: fleet.status("real")["failures"], 120, pause=1)
    assert "set `rehearsal: true`" in failure


def test_streams_go_on_in_the_other_pool_when_a_node_dies(fleet):
    async def stream(client, prompt):
        chunks = []
        async for chunk in client.stream(prompt, max_tokens=150, temperature=0):
            chunks.append(chunk.text)
            begun.add(prompt)
        return prompt + "".join(chunks)

    def survivor_is_silent():
        return any(SILENT_ALARM in alarm for alarm in fleet.status()["alarms"])

    async def lose_the_node():
        client = foredraft.AsyncClient(app="llm")
        with frozen(survivor):  # or else the router may give it every stream, if it has seemed faster
            await asyncio.to_thread(wait_for, survivor_is_silent, 30, "the gateway to give it up")
            streams = asyncio.gather(*(stream(client, prompt) for prompt in prompts))
            await asyncio.to_thread(wait_for, lambda: len(begun) == len(prompts), pause=0.005)
            for process in family:
                process.kill()
        # The gateway still lists the lost target, and sends some of these to its empty pool.
        late = asyncio.gather(*(client.generate(prompt, max_tokens=5, temperature=0) for prompt in prompts))
        texts = [reply.text for reply in await asyncio.wait_for(late, 200)]
        assert texts == [language.continued(prompt, 5)[3:] for prompt in prompts]
        return await streams

    prompts = [f"D{a}{b}" for a in "abcd" for b in "abcd"]
    begun = set()
    survivor = psutil.Process(fleet.target_on("mi300x")["pid"])
    raylet = psutil.Process(fleet.target_on("mi355x")["pid"]).parent()
    family = [raylet, *raylet.children(recursive=True)]
    committed_before = fleet.target_on("mi300x")["committed"]
    assert asyncio.run(lose_the_node()) == [language.continued(prompt, 150) for prompt in prompts]
    committed_for_both = committed_before + 150 * len(prompts)  # the survivor finished the other's too
    wait_for(lambda: fleet.target_on("mi300x")["committed"] >= committed_for_both, what="the last records")
    wait_for(lambda: any("Target-mi355x" in line for line in fleet.status()["waiting"]), 90, pause=1)

    def trace(*words):
        words = [BIN / "foredraft", "trace", "--address", fleet.url(), "--json", *words]
        return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)

    streams = [each for each in trace("--slowest", "1000")["slowest"] if each["tokens"] == 150]
    moved = [each for each in streams if each["attempt"] > 1]
    assert len(streams) == len(moved) == len(prompts)
    found = trace("--id", moved[0]["response_id"])
    ((request,), (passage,)) = found["requests"], found["gateways"]
    _, route, continuation, *_ = passage["steps"]
    assert continuation["kind"] == "continuation"
    lost_replica = continuation["attributes"]["foredraft.lost_replica"]
    assert route["attributes"]["foredraft.replica"] == lost_replica != request["replica"]
    assert request["ttft_seconds"] == passage["attributes"]["foredraft.ttft_ns"] / 1e9


def test_a_redeploy_lets_a_stream_finish_that_could_not_continue_elsewhere(fleet):
    def stopping():
        pool = serve.status().applications["llm"].deployments.get("Target-mi300x")
        return pool is not None and "STOPPING" in pool.replica_states

    engine = psutil.Process(fleet.target_on("mi300x")["pid"]).children(recursive=True)
    body = {"prompt": "Dab", "max_tokens": 150, "temperature": 0, "logprobs": 0, "stream": True}
    with httpx.stream("POST", f"{fleet.url()}/v1/completions", json=body, timeout=120) as response:
        pieces = response.iter_bytes()
        first_piece = next(pieces)
        with frozen(*engine):  # so that the stream outlasts the deploy, on any machine
            fleet.args["slo"] = {"tpot_ms": 123}
            fleet.deploy()
            wait_for(stopping, 120, "the old target to drain", pause=0.5)
            time.sleep(5)
        events = read_events(first_piece + b"".join(pieces))
    assert "Dab" + streamed_text(events) == language.continued("Dab", 150)
