"""The life of both pools, in order: they grow, lose replicas, are overloaded, and shrink again."""

import contextlib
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

from tests.elastic.app import ENV, SECRETS, TOKENS
from tests.support.serving import BIN, read_events, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]


@pytest.fixture(scope="module")
def rate(elastic):
    """Requests a second that take a third of one target on easy traffic."""
    with elastic.traffic(partial(elastic.complete, "A"), clients=2) as calibration:
        wait_for(lambda: len(calibration) > 8, 120)
    return 0.33 * elastic.status()["targets"][0]["capacity"]["tokens_per_second"] / TOKENS


def test_one_request_rate_needs_more_replicas_when_acceptance_falls(elastic, rate):
    easy, hard = partial(elastic.complete, "A"), partial(elastic.complete, "D")
    with elastic.traffic(easy, rate):
        time.sleep(8)
        wait_for(lambda: elastic.wanted("Target") == 1, 60, "one replica to be enough", pause=1)
        assert len(elastic.status()["targets"]) == 1
    with elastic.traffic(hard, rate):
        wait_for(lambda: len(elastic.status()["targets"]) == 2, 60, "a second target", pause=1)
    with elastic.traffic(hard, clients=3):
        elastic.wait_for_pairs(targets=2, drafters=2)
        wait_for(lambda: all(drafter["passes"] for drafter in elastic.status()["drafters"]), pause=1)
        command = [BIN / "foredraft", "status", "--address", elastic.url]
        picture = subprocess.check_output(command, text=True, env=os.environ | ENV)
    for decision in (
        "proposes 4: set by",
        "Target wants 2 replicas: demand is",
        "Drafter wants",
        "by shortest wait",
    ):
        assert decision in picture


def test_streams_outlive_a_killed_drafter_and_a_killed_engine_and_serve_replaces_both(elastic):
    def ids(pool):
        return {replica["id"] for replica in elastic.status()[pool]}

    drafter, other = elastic.running("drafters")
    with elastic.traffic(partial(elastic.stream, "D"), clients=4):
        wait_for(lambda: all(each["requests"] for each in elastic.running("drafters")), pause=0.2)
        os.kill(drafter["pid"], signal.SIGKILL)
        wait_for(lambda: {t.get("drafter") for t in elastic.running("targets")} == {other["id"]}, 60, pause=1)
        wait_for(lambda: ids("drafters") - {drafter["id"], other["id"]}, 60, "a new drafter", pause=1)
    assert elastic.complete("A") > TOKENS / 2  # drafts are back

    before, body = ids("targets"), {"prompt": "Dab", "max_tokens": 900, "n": 2, "stream": True}
    with elastic.http.stream("POST", "/v1/completions", json=body) as response:
        data = next(pieces := response.iter_bytes())
        busy = max(elastic.running("targets"), key=lambda target: target["ongoing_requests"])
        with elastic.traffic(partial(elastic.stream, "A"), clients=4):
            wait_for(lambda: sum(t["ongoing_requests"] for t in elastic.running("targets")) > 3, pause=0.2)
            for process in psutil.Process(busy["pid"]).children(recursive=True):
                process.kill()
            events = read_events(data + b"".join(pieces))
            wait_for(lambda: ids("targets") - before, 60, "a new target", pause=1)
    assert "only a stream of one plain text" in events[-1]["error"]["message"]
    for process in psutil.Process(elastic.run.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(name in "".join(process.cmdline()) for name in ("ServeController", ":Gateway")):
                assert not any("libtorch" in region.path for region in process.memory_maps())


def test_a_burst_gets_quick_refusals_and_silence_brings_the_pools_back_to_their_minimum(elastic, rate):
    def send(_):
        return elastic.http.post(
            "/v1/completions", json={"prompt": "Dab", "max_tokens": 30, "temperature": 0}
        )

    with ThreadPoolExecutor(200) as pool:
        responses = list(pool.map(send, range(200)))
    refused, served = ([r for r in responses if r.status_code == code] for code in (429, 200))
    assert len(refused) + len(served) == 200
    assert len({response.json()["choices"][0]["text"] for response in served}) == 1
    assert all(int(r.headers["retry-after"]) > 0 and r.json()["error"]["code"] == 429 for r in refused)
    assert max(r.elapsed for r in refused) < max(r.elapsed for r in served)  # they waited in no queue

    wait_for(lambda: elastic.status()["scaling"]["Target"]["reason"] == "idle", 120, pause=1)
    with elastic.traffic(partial(elastic.stream, "A"), rate / 4):
        elastic.wait_for_pairs(targets=1, drafters=1)
    wait_for(
        lambda: (status := elastic.status())["ongoing_requests"] + status["drafters"][0]["requests"] == 0
    )


def test_a_full_disk_costs_spans_and_no_request(elastic):
    (target,) = elastic.running("targets")
    replica = psutil.Process(target["pid"])
    limit = replica.rlimit(psutil.RLIMIT_FSIZE)
    replica.rlimit(psutil.RLIMIT_FSIZE, (1, limit[1]))  # every write to a file now fails
    try:
        with elastic.traffic(partial(elastic.stream, "A")):
            wait_for(
                lambda: elastic.running("targets")[0]["dropped_spans"] > target["dropped_spans"], pause=0.5
            )
    finally:
        replica.rlimit(psutil.RLIMIT_FSIZE, limit)


def test_the_key_guards_every_route_but_health_and_no_secret_is_written_down(elastic):
    for path in ("v1/models", "foredraft/status"):
        assert httpx.get(f"{elastic.url}/{path}").status_code == 401
    for path in (
        "sleep",
        "collective_rpc",
        "reset_prefix_cache",
        "tokenize",
        "v1/load_lora_adapter",
        "v1/../metrics",
    ):
        assert elastic.http.post(f"/{path}").status_code == 404
    logs = Path(psutil.Process(elastic.running("targets")[0]["pid"]).open_files()[0].path).parent
    files = [
        *elastic.run.folder.glob("traces/*"),
        *logs.glob("*.out"),
        *logs.glob("*.err"),
        *logs.glob("serve/*"),
    ]
    written = (
        elastic.run.log + str(elastic.status()) + "".join(path.read_text(errors="replace") for path in files)
    )
    assert "foredraft.round" in written
    assert "Loading" in "".join(path.read_text() for path in logs.glob("serve/replica*"))
    assert "OTHER_TOKEN looks like a secret" in written
    (*unwritten, configured), lines = SECRETS, written.splitlines()
    assert [secret for secret in unwritten if secret in written] == []
    assert all("Importing application 'llm' with arguments" in line for line in lines if configured in line)
