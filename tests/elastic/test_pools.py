"""The life of both pools: they grow, have replicas freeze and die, are overloaded, and shrink again.

Each test brings the pools to the size that it needs, so any order works. This order starts the fewest
replicas.
"""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app as command
from tests.elastic.app import (
    API_KEY,
    EASY_TOPIC,
    ENV,
    HARD_TOPIC,
    SECRET_IN_THE_CONFIG,
    SECRET_OF_THE_NODE,
    TOKENS,
)
from tests.support.processes import frozen
from tests.support.serving import BIN, read_events, wait_for
from tests.support.statuses import answered_status

pytestmark = [pytest.mark.engine, pytest.mark.alone]


@pytest.fixture(scope="module", autouse=True)
def rate(elastic):
    """Requests a second that take a third of one target on easy traffic.

    It is measured before any test here runs, since hard traffic lowers a target's estimate of its capacity.
    """
    with elastic.traffic(partial(elastic.complete, EASY_TOPIC), clients=2) as calibration:
        wait_for(lambda: len(calibration) > 8, 120)
    tokens_per_second = elastic.reports("targets")[0]["capacity"]["tokens_per_second"]
    return 0.33 * tokens_per_second / TOKENS


@pytest.mark.usefixtures("one_pair")
def test_one_request_rate_needs_more_replicas_when_acceptance_falls(elastic, rate):
    easy = partial(elastic.complete, EASY_TOPIC)
    hard = partial(elastic.complete, HARD_TOPIC)

    elastic.let_scale()
    with elastic.traffic(easy, rate):
        time.sleep(8)
        wait_for(lambda: elastic.wanted("Target") == 1, 60, "one replica to be enough", pause=1)
        assert len(elastic.ids("targets")) == 1

    with elastic.traffic(hard, rate):
        wait_for(lambda: len(elastic.ids("targets")) == 2, 60, "a second target", pause=1)

    with elastic.traffic(hard, clients=3):
        elastic.wait_for_pairs(targets=2, drafters=2)
        wait_for(lambda: all(drafter["passes"] for drafter in elastic.reports("drafters")), pause=1)
        command = [BIN / "foredraft", "status", "--address", elastic.url]
        printed = subprocess.check_output(command, text=True, env=os.environ | ENV)
    shown = " ".join(printed.split())  # however its lines were wrapped
    assert "proposes 4 drafts a round. Reason: set by" in shown
    assert "Target wants 2 replicas. Reason: demand is" in shown
    assert "Drafter wants" in shown
    assert 'by the rule "shortest wait"' in shown


def drafter_of_each_target(status):
    return {target["id"]: target["drafter"] for target in status["targets"]}


@pytest.mark.usefixtures("two_pairs")
def test_the_gateway_routes_around_a_frozen_target_and_pairs_hold_even_without_the_controller(elastic):
    (controller,) = elastic.processes_named("ServeController")
    with frozen(controller):
        before = answered_status(elastic.status)
        pairs = drafter_of_each_target(before)
        with frozen(psutil.Process(before["drafters"][0]["pid"])):
            for _ in range(3):  # each waits for the drafter for as long as a target's poll does
                assert drafter_of_each_target(elastic.status()) == pairs

        target = before["targets"][0]
        alarms = [f"{target['id']}: it has stopped answering the gateway"]
        with (
            elastic.traffic(partial(elastic.stream, EASY_TOPIC), clients=2),
            frozen(psutil.Process(target["pid"])),
        ):
            wait_for(lambda: elastic.status()["alarms"] == alarms, 60, "the gateway to notice")
            for _ in range(4):
                elastic.stream(EASY_TOPIC, tokens=10)

        assert httpx.get(f"{elastic.url}/health").status_code == 200
        wait_for(lambda: not elastic.status()["alarms"], what="the gateway's next poll", pause=0.5)
        after = answered_status(elastic.status)
        assert "Serve's controller" in after["stale"][0]
        assert (after["ready"], drafter_of_each_target(after)) == (True, pairs)
    wait_for(lambda: not elastic.status()["stale"], what="the controller's answer", pause=0.5)


def kill_a_drafter_under_streams(elastic):
    killed, survivor = elastic.running("drafters")

    def drafters_in_use():
        return {target.get("drafter") for target in elastic.running("targets")}

    with elastic.traffic(partial(elastic.stream, HARD_TOPIC), clients=4):
        wait_for(lambda: all(drafter["requests"] for drafter in elastic.reports("drafters")), pause=0.2)
        os.kill(killed["pid"], signal.SIGKILL)
        wait_for(lambda: drafters_in_use() == {survivor["id"]}, 60, "the targets to move", pause=1)
        old_ids = {killed["id"], survivor["id"]}
        wait_for(lambda: elastic.ids("drafters") - old_ids, 60, "a new drafter", pause=1)


def kill_an_engine_under_streams(elastic):
    """Returns the events of a stream of two choices, which no other target can continue."""
    old_ids = elastic.ids("targets")
    two_choices = {"prompt": "Dab", "max_tokens": 900, "n": 2, "stream": True}

    def ongoing_requests():
        return sum(target["ongoing_requests"] for target in elastic.reports("targets"))

    with elastic.http.stream("POST", "/v1/completions", json=two_choices) as response:
        pieces = response.iter_bytes()
        first_piece = next(pieces)
        its_target = max(elastic.reports("targets"), key=lambda target: target["ongoing_requests"])
        with elastic.traffic(partial(elastic.stream, EASY_TOPIC), clients=4):
            wait_for(lambda: ongoing_requests() > 3, pause=0.2)
            for process in psutil.Process(its_target["pid"]).children(recursive=True):
                process.kill()
            events = read_events(first_piece + b"".join(pieces))
            wait_for(lambda: elastic.ids("targets") - old_ids, 60, "a new target", pause=1)
    return events


@pytest.mark.usefixtures("two_pairs")
def test_streams_outlive_a_killed_drafter_and_a_killed_engine_and_serve_replaces_both(elastic):
    kill_a_drafter_under_streams(elastic)
    assert elastic.complete(EASY_TOPIC) > TOKENS / 2  # drafts are back

    events = kill_an_engine_under_streams(elastic)
    assert "only a stream of one plain text" in events[-1]["error"]["message"]

    def trace(*words):
        result = CliRunner().invoke(command, ["trace", str(elastic.run.folder / "traces"), "--json", *words])
        return json.loads(result.stdout)

    (broken,) = [each for each in trace("--slowest", "100000")["slowest"] if each["status"] == 503]
    assert (broken["unanswered"], broken["slo"]) == (1, "failed")
    found = trace("--id", broken["trace_id"])
    ((attempt,), (passage,)) = found["requests"], found["gateways"]
    assert (attempt["error"], attempt["slo"]) == ("ConnectionError", "")  # the refusal is judged in its place
    assert "round" in {step["kind"] for step in attempt["steps"]}
    assert [step["kind"] for step in passage["steps"]] == ["queue", "route", "refusal"]


@pytest.mark.parametrize("name", ["ServeController", ":Gateway"])
def test_neither_the_controller_nor_the_gateway_loads_pytorch(elastic, name):
    processes = elastic.processes_named(name)
    assert processes
    for process in processes:
        assert not any("libtorch" in region.path for region in process.memory_maps())


@pytest.mark.long
def test_a_burst_gets_quick_refusals(elastic):
    burst = 200
    body = {"prompt": "Dab", "max_tokens": 30, "temperature": 0}
    with ThreadPoolExecutor(burst) as pool:
        requests = [pool.submit(elastic.http.post, "/v1/completions", json=body) for _ in range(burst)]
    responses = [request.result() for request in requests]
    refused = [response for response in responses if response.status_code == 429]
    served = [response for response in responses if response.status_code == 200]

    assert len(refused) + len(served) == burst
    assert len({response.json()["choices"][0]["text"] for response in served}) == 1
    for response in refused:
        assert int(response.headers["retry-after"]) > 0
        assert response.json()["error"]["code"] == 429
    slowest_refusal = max(response.elapsed for response in refused)
    slowest_reply = max(response.elapsed for response in served)
    assert slowest_refusal < slowest_reply  # the refused waited in no queue


@pytest.mark.usefixtures("two_pairs")
def test_silence_brings_the_pools_back_to_their_minimum_and_the_shrinking_costs_no_request(elastic, rate):
    def holds_no_request():
        status = answered_status(elastic.status)
        return status["ongoing_requests"] == 0 and status["drafters"][0]["requests"] == 0

    wait_for(lambda: elastic.status()["scaling"]["Target"]["reason"] == "idle", 120, pause=1)
    assert elastic.wanted("Target") == 1
    assert len(elastic.running("targets")) == 2  # so one of them stops under the traffic below
    with elastic.traffic(partial(elastic.stream, EASY_TOPIC), rate / 4):
        elastic.let_scale()
        elastic.wait_for_pairs(targets=1, drafters=1)
    wait_for(holds_no_request)


@pytest.mark.usefixtures("one_pair")
def test_a_full_disk_costs_spans_and_no_request(elastic):
    (target,) = elastic.reports("targets")

    def dropped_spans():
        by_id = {each["id"]: each for each in elastic.reports("targets")}
        return by_id[target["id"]]["dropped_spans"]

    replica = psutil.Process(target["pid"])
    soft_limit, hard_limit = replica.rlimit(psutil.RLIMIT_FSIZE)
    replica.rlimit(psutil.RLIMIT_FSIZE, (1, hard_limit))  # every write to a file now fails
    try:
        with elastic.traffic(partial(elastic.stream, EASY_TOPIC)):
            wait_for(lambda: dropped_spans() > target["dropped_spans"], pause=0.5)
    finally:
        replica.rlimit(psutil.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_the_key_guards_every_route_but_health(elastic):
    assert httpx.get(f"{elastic.url}/v1/models").status_code == 401
    assert httpx.get(f"{elastic.url}/foredraft/status").status_code == 401
    assert httpx.get(f"{elastic.url}/health").status_code == 200


@pytest.mark.parametrize(
    "path",
    ["sleep", "collective_rpc", "reset_prefix_cache", "invocations", "v1/load_lora_adapter", "v1/../pause"],
)
def test_vllms_other_routes_are_closed_even_with_the_key(elastic, path):
    assert elastic.http.post(f"/{path}").status_code == 404


def text_of(paths):
    return "".join(path.read_text(errors="replace") for path in paths)


@pytest.mark.usefixtures("one_pair")
def test_no_secret_is_written_down_but_where_serve_logs_the_arguments(elastic):
    def traces():
        return text_of(elastic.run.folder.glob("traces/*"))

    elastic.complete(EASY_TOPIC)
    wait_for(lambda: "foredraft.round" in traces(), what="a trace", pause=0.5)
    replica = psutil.Process(elastic.running("targets")[0]["pid"])
    logs = Path(replica.open_files()[0].path).parent
    assert "Loading" in text_of(logs.glob("serve/replica*"))  # these are the replicas' logs

    ray_logs = text_of([*logs.glob("*.out"), *logs.glob("*.err"), *logs.glob("serve/*")])
    written = elastic.run.log + str(elastic.status()) + traces() + ray_logs
    assert "OTHER_TOKEN looks like a secret" in written
    assert API_KEY not in written
    assert SECRET_OF_THE_NODE not in written
    for line in written.splitlines():
        if SECRET_IN_THE_CONFIG in line:
            assert "Importing application 'llm' with arguments" in line
