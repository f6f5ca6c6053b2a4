"""Several gateways and several models behind one endpoint. The tests run in this order, on one cluster."""

import json
import os
import subprocess
import sys
from collections import Counter

import httpx
import psutil
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from typer.testing import CliRunner

import foredraft
from foredraft.cli.main import app as command
from foredraft.cli.trace.sources import ClusterSource
from foredraft.deployments.changing.running import read_details
from foredraft.telemetry.analysis.search import Search
from tests.served.door.conftest import API_KEY, ORIGIN, ROOM
from tests.support import language
from tests.support.processes import frozen
from tests.support.serving import BIN, read_events, read_gateway_spans, read_trace, streamed_text, wait_for
from tests.support.source import ROOT
from tests.support.statuses import answered_status

pytestmark = [pytest.mark.engine, pytest.mark.alone]

OWN = "/own/letters"
TEXT = language.continued("Aab", 8).removeprefix("Aab")


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["text"]


def pids(app, deployment="Gateway"):
    return {replica.pid for replica in read_details(app).deployment(deployment).running}


def test_the_gateways_are_on_different_nodes(door):
    assert len({replica.node_id for replica in read_details("door").deployment("Gateway").running}) == 2


def test_listing_the_models_and_scraping_wake_nothing(door):
    cards = door.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [
        ("letters", 1024),
        ("alphabet", 1024),
        ("asleep", None),
    ]
    door.http.get("/own/asleep/v1/models").raise_for_status()
    door.http.get("/metrics").raise_for_status()
    assert door.complete("/own/asleep", model="another").status_code == 404
    assert door.status("asleep")["targets"] == []


def test_a_request_goes_to_its_model_through_no_second_gateway(door):
    assert text_of(door.complete()) == TEXT
    assert streamed_text(read_events(door.complete(model="alphabet", stream=True).content)) == TEXT

    def routed():
        counts = Counter()
        for gateway in door.status("letters")["gateways"]:
            counts[gateway["app"]] += sum(gateway["requests_by_reason"].values())
        return counts

    wait_for(lambda: routed()["door"] == 2, what="both gateways' reports")
    assert routed()["letters"] == 0


@pytest.mark.parametrize(("model", "status"), [("letter", 404), (None, 400)])
def test_an_unknown_or_missing_model_is_told_the_others(door, model, status):
    response = door.complete(model=model)
    assert response.status_code == status
    assert "letters, alphabet, asleep" in response.json()["error"]["message"]


def test_a_route_without_a_body_names_its_model_in_the_query(door):
    assert "tokenizer_class" in door.http.get("/tokenizer_info?model=letters").json()
    assert door.http.get("/tokenizer_info").status_code == 400


def test_only_the_health_routes_need_no_key(door):
    def status(path, **headers):
        return httpx.get(door.url + path, headers=headers).status_code

    assert [status(path) for path in ("/health", "/ping")] == [200, 200]
    assert {status(path) for path in ("/v1/models", "/version", "/metrics", "/foredraft/status")} == {401}
    assert status("/version", **{"x-api-key": API_KEY}) == 200
    assert status("/version", **{"x-api-key": "another"}) == 401
    refusal = httpx.post(f"{door.url}/v1/messages", json={}).json()
    assert refusal["error"]["type"] == "authentication_error"  # in Anthropic's shape


@pytest.mark.parametrize("path", ["/sleep", "/collective_rpc", "/v1/load_lora_adapter", "/invocations"])
def test_administrative_routes_are_closed(door, path):
    assert door.http.post(path, json={"model": "letters"}).status_code == 404


@pytest.mark.parametrize("prefix", ["", OWN])
def test_a_browser_may_call_only_from_an_allowed_origin(door, prefix):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return httpx.options(f"{door.url}{prefix}/v1/completions", headers=headers)

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert preflight("http://other.example").status_code == 400
    response = door.complete(prefix, {"origin": ORIGIN})
    assert response.headers.get_list("access-control-allow-origin") == [ORIGIN]


def test_the_request_id_comes_back_once(door):
    response = door.complete(headers={"x-request-id": "mine"})
    assert response.headers.get_list("x-request-id") == ["mine"]
    assert response.json()["id"] == "cmpl-mine"


def test_a_reply_may_be_larger_than_serves_limit_on_a_grpc_message(door):
    prompt = language.continued("Aab", 1000)
    response = door.complete(OWN, prompt=[prompt] * 4, max_tokens=1, prompt_logprobs=20)
    assert len(response.raise_for_status().json()["choices"]) == 4
    assert len(response.content) > 4 << 20


def test_the_metrics_have_vllms_own_for_each_target(door):
    def scrape():
        families = list(text_string_to_metric_families(door.http.get("/metrics").text))
        assert len({family.name for family in families}) == len(families)
        return [sample for family in families for sample in family.samples]

    def total(samples, name):
        return sum(sample.value for sample in samples if sample.name == name)

    before = scrape()
    door.complete(max_tokens=20).raise_for_status()

    def has_counted():
        after = scrape()
        names = ("vllm:generation_tokens_total", "foredraft_committed_tokens_total")
        return all(
            20 <= total(after, name) - total(before, name) <= 23 for name in names
        )  # with spare drafts

    wait_for(has_counted, what="the counters")
    running = [sample.labels for sample in before if sample.name == "vllm:num_requests_running"]
    assert {labels["replica"] for labels in running} == {
        each["id"] for each in door.status("letters")["targets"]
    }
    assert {labels["model_name"] for labels in running} == {"letters"}


@pytest.mark.parametrize("prefixes", [["", OWN] * ROOM, [""] * 2 * ROOM], ids=["split", "at one gateway"])
def test_a_burst_fills_the_queue_exactly_whichever_gateways_it_comes_through(door, prefixes):
    refused_before = door.status("letters")["rejected_requests"]
    with door.holding(*prefixes) as responses:
        wait_for(lambda: sum(response.done() for response in responses) >= ROOM, what="the refusals")
        wait_for(lambda: door.on_targets() == ROOM, what="the others to reach the targets")
        wait_for(
            lambda: door.status("letters")["rejected_requests"] == refused_before + ROOM, what="the count"
        )
        assert door.status("letters")["ongoing_requests"] == ROOM
    assert Counter(response.result().status_code for response in responses) == {200: ROOM, 429: ROOM}
    wait_for(lambda: door.status("letters")["ongoing_requests"] == 0, what="an empty queue")


def test_a_prompt_finds_its_cache_through_another_gateway(door):
    prompts = [language.continued(f"{topic}a{letter}", 100) for topic in "ABCD" for letter in "cdefg"]
    for prompt in prompts:
        door.complete(prompt=prompt, max_tokens=1).raise_for_status()
    wait_for(lambda: door.status("letters")["ongoing_requests"] == 0, what="the door's reports")
    assert door.on_targets() == 0  # which makes the other gateway report too

    usages = [door.complete(OWN, prompt=prompt, max_tokens=1).json()["usage"] for prompt in prompts]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert sum(hits) >= 16  # of 20: a target that has lately seemed much slower is passed over


def test_the_client_and_the_status_command_find_the_door(door):
    client = foredraft.Client()
    assert client.app == "door"
    assert client.generate("Aab", model="letters", max_tokens=8, temperature=0).text == TEXT

    command = [BIN / "foredraft", "status", "--address", door.url, "--api-key", API_KEY]
    printed = " ".join(subprocess.check_output(command, text=True).split())
    assert "The door door is ready. Its applications are: letters, asleep." in printed
    assert "WARNING: target.engine_args.ssl_ciphers" in printed
    assert json.loads(subprocess.check_output([*command, "--json"]))["absent"] == {}


def trace_command(door, *words, prefix="", key=API_KEY):
    words = ["trace", "--address", door.url + prefix, "--api-key", key, "--json", *words]
    return CliRunner().invoke(command, words, catch_exceptions=False)


def test_traces_are_read_from_every_node_behind_the_key_and_counted_once(door):
    """The two nodes share a disk, so each finds every request."""
    with foredraft.Client(door.url, api_key=API_KEY, model="alphabet", tags={"run": "search"}) as client:
        replies = [client.generate("Aab", max_tokens=8, tags={"team": team}) for team in "aab"]
    refused = door.complete(headers={"baggage": "run=search,team=b"}, model="another")
    for reply in replies:
        read_trace(door.folder / "traces", reply.trace_id)
    read_gateway_spans(door.folder / "traces", refused.headers["x-trace-id"])

    summary = json.loads(trace_command(door, "--since", "10m", "--tag", "run=search", "--by", "team").stdout)
    assert {group["value"]: group["requests"] for group in summary["groups"]} == {"a": 2, "b": 2}
    assert (summary["requests"], summary["unanswered"], summary["notes"]) == (3, 1, [])
    answers = door.http.post("/foredraft/traces", json={"tags": {"run": "search"}}).text.splitlines()
    assert {json.loads(answer)["node"] for answer in answers} == {node["NodeID"] for node in ray.nodes()}

    found = json.loads(trace_command(door, "--id", replies[2].raw["id"]).stdout)
    ((request,), (passage,)) = found["requests"], found["gateways"]
    assert (request["trace_id"], request["model"]) == (replies[2].trace_id, "alphabet")
    assert sum(step["committed"] for step in request["steps"]) == 8
    assert passage["steps"][1]["attributes"]["foredraft.replica"] == request["replica"]
    assert {each["model"] for each in summary["slowest"]} == {"letters", "another"}  # what served it, if any

    assert "API key" in trace_command(door, key="wrong").stderr
    assert (
        "no request of trace" in trace_command(door, "--id", request["trace_id"], prefix="/own/asleep").stderr
    )
    assert door.http.post("/foredraft/traces", json={"directory": "/"}).status_code == 400


def test_a_clusters_requests_are_followed_as_they_end(door):
    source = ClusterSource(door.url, API_KEY)
    search = Search(last_seconds=0)
    assert source.more_requests(search) == []
    for _ in range(2):
        trace_id = door.complete().headers["x-trace-id"]
        read_trace(door.folder / "traces", trace_id)
        assert {request.trace_id for request in source.more_requests(search)} == {trace_id}
    assert not source.notes


def test_the_death_of_the_lead_breaks_only_its_own_connections_and_frees_their_requests(door):
    targets = pids("letters", "Target")
    with door.holding("", OWN, OWN) as (through_the_door, *through_the_lead):
        wait_for(lambda: door.on_targets() == 3, what="the requests")
        (lead,) = pids("letters")
        psutil.Process(lead).kill()
        for response in through_the_lead:  # Serve's proxy answers for it, while HAProxy just hangs up
            assert response.exception() or response.result().is_server_error
        assert text_of(door.complete()) == TEXT

        def left_on_targets():
            status = answered_status(lambda: door.status("letters"))
            return sum(target["ongoing_requests"] for target in status["targets"])

        wait_for(lambda: left_on_targets() == 1, what="the targets to drop the lead's requests")
    assert text_of(through_the_door.result()) == TEXT
    assert pids("letters", "Target") == targets


@pytest.mark.long
def test_the_gateways_find_each_other_again_under_a_new_lead(door):
    def is_whole():
        status = door.status("letters")
        return len(status["gateways"]) == 3 and not status["stale"]

    wait_for(is_whole, 90, "a new lead", pause=0.5)


@pytest.mark.long
def test_a_new_gateway_of_the_door_serves_a_model_whose_own_gateway_is_frozen(door):
    (lead,) = pids("letters")
    killed = pids("door")
    with frozen(psutil.Process(lead)):
        for pid in killed:
            psutil.Process(pid).kill()
        wait_for(lambda: len(pids("door") - killed) == 2, 80, "new gateways", pause=0.5)
        wait_for(door.names, what="the proxy to learn of them", pause=0.2)
        assert text_of(door.complete()) == TEXT


@pytest.mark.long
def test_a_request_through_the_door_wakes_its_pool(door):
    assert text_of(door.complete(model="asleep")) == TEXT


@pytest.mark.long
def test_taking_out_losing_and_adding_a_model_leave_the_others_alone(door):
    processes = pids("door") | pids("letters", "Target")
    with door.holding("") as (held,):
        assert "applications: letters, asleep -> letters" in door.apply("--app", "door", behind=["letters"])
        assert door.names() == ["letters", "alphabet"]
        door.apply("--app", "door")
        wait_for(lambda: "asleep" in door.names(), what="the door to find the model", pause=0.2)

        serve.delete("asleep")
        wait_for(lambda: "asleep" not in door.names(), what="the door to notice", pause=0.2)
        assert "not running: asleep" in door.complete(model="asleep").json()["error"]["message"]
        assert "asleep" in door.status()["absent"]
        assert "nothing changes" in door.apply()
        wait_for(lambda: "asleep" in door.names(), what="the model's return", pause=0.2)
    assert text_of(held.result()) == TEXT
    assert text_of(door.complete(model="asleep")) == TEXT
    assert pids("door") | pids("letters", "Target") == processes


@pytest.mark.long
def test_gateways_scale_on_their_own_load(door):
    scaling = {"target_requests": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    door.apply("--app", "door", gateway={"min_replicas": 2, "max_replicas": 3, **scaling})
    with door.holding(*[""] * 4) as responses:
        wait_for(lambda: len(pids("door")) == 3, 90, "a third gateway", pause=0.5)
    assert [text_of(response.result()) for response in responses] == [TEXT] * 4
    wait_for(lambda: len(pids("door")) == 2, 90, "it to stop", pause=0.5)


@pytest.mark.long
def test_draining_the_head_waits_for_its_proxys_requests_to_gateways_elsewhere(door):
    environment = os.environ | {"RAY_ADDRESS": door.cluster.address}
    head = ray.get_runtime_context().get_node_id()
    hook = subprocess.Popen([sys.executable, ROOT / "infra/drain_head.py"], env=environment)

    def has_moved():
        nodes = {replica.node_id for replica in read_details("door").deployment("Gateway").replicas}
        return head not in nodes and door.http.get("/-/healthz").status_code == 503

    wait_for(has_moved, 90, "the head's gateways to stop", pause=0.5)
    with door.holding("") as (held,), pytest.raises(subprocess.TimeoutExpired):
        hook.wait(40)
    assert text_of(held.result()) == TEXT
    assert hook.wait(60) == 0
