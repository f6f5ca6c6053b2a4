"""`make soak`: mixed requests on tiny models, while targets, engines and drafters are killed at random.

Every reply must be right. One process of each kind is never killed, and when the traffic is over its memory
must be back near where it began.
"""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  # keeps Ray on loopback
from tests.elastic.app import ARGS, EASY_TOPIC, ENV, Elastic
from tests.support.serving import ServeRun, free_port, wait_for, write_config

MOST_GROWTH = 1.1  # of a spared process's resident memory
REQUEST_WEIGHTS = {"stream": 70, "whole": 10, "bad": 10, "left": 10}
VICTIMS = ("target", "engine", "drafter")
POOL = {"min_replicas": 2, "max_replicas": 2, "engine_args": {"kv_cache_memory_bytes": "8M"}}


def send_one_request(app):
    """Send a request of a random kind, and return the kind. Raises if the reply is wrong."""
    (kind,) = random.choices(list(REQUEST_WEIGHTS), list(REQUEST_WEIGHTS.values()))
    if kind == "stream":
        app.stream(random.choice("ABCD"), tokens=random.randint(1, 40))
    elif kind == "whole":
        app.complete(EASY_TOPIC)
    elif kind == "bad":
        assert app.http.post("/v1/completions", json={"prompt": [999]}).status_code == 400
    else:  # the client leaves after the first piece
        body = {"prompt": "Dab", "max_tokens": 900, "stream": True}
        with app.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_bytes())
    return kind


def choose_spared(app):
    """The processes that are never killed, by name."""
    target = psutil.Process(app.running("targets")[0]["pid"])
    return {
        "targets": target,
        "drafters": psutil.Process(app.running("drafters")[0]["pid"]),
        "engine": max(target.children(recursive=True), key=psutil.Process.num_threads),
        "gateway": app.processes_named(":Gateway")[0],
    }


def kill(app, victim, spared):
    """Kill a target, a target's engine or a drafter. Returns False if only the spared one is running."""
    pool = "drafters" if victim == "drafter" else "targets"
    pids = [replica["pid"] for replica in app.running(pool) if replica["pid"] != spared[pool].pid]
    if not pids:
        return False
    replica = psutil.Process(pids[0])
    processes = replica.children(recursive=True) if victim == "engine" else [replica]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return True


def kill_under_traffic(app, spared, requests, seconds):
    """Go on until `requests` are sent and every kind of victim has died. Returns the counts of both."""
    deadline = time.monotonic() + seconds
    kills = Counter()
    with app.traffic(partial(send_one_request, app), clients=16) as sent:
        for victim in itertools.cycle(random.sample(VICTIMS, len(VICTIMS))):
            time.sleep(random.uniform(3, 10))
            if len(sent) >= requests and len(kills) == len(VICTIMS):
                break
            assert time.monotonic() < deadline, "out of time"
            if kill(app, victim, spared):
                kills[victim] += 1
    return Counter(request.result() for request in sent), kills


def idle_megabytes(app, spared):
    """The resident memory of each spared process, once the cluster is whole again and holds no request."""

    def holds_nothing():
        status = app.wait_for_pairs(targets=2, drafters=2)
        in_targets = any(target["ongoing_requests"] for target in status["targets"])
        in_drafters = any(drafter["requests"] or drafter["kv_blocks_used"] for drafter in status["drafters"])
        return not (status["ongoing_requests"] or in_targets or in_drafters)

    wait_for(holds_nothing, 60, "every request's state to be freed", pause=1)
    return {name: round(process.memory_info().rss / 1e6) for name, process in spared.items()}


@contextlib.contextmanager
def two_pairs():
    """The application, with two targets and two drafters."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_config(folder, port, {"llm": ARGS | {"target": POOL, "drafter": POOL}})
        with ServeRun(folder, [config], port, ENV) as run:
            run.wait_until_ready("/llm")
            app = Elastic(run)
            app.wait_for_pairs(targets=2, drafters=2)
            yield app


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=1800, help="fail after this long")
    options = parser.parse_args()

    with two_pairs() as app:
        with app.traffic(partial(send_one_request, app), clients=8) as warm_up:
            wait_for(lambda: len(warm_up) > 100, 300)
        spared = choose_spared(app)
        before = idle_megabytes(app, spared)
        requests, kills = kill_under_traffic(app, spared, options.requests, options.seconds)
        after = idle_megabytes(app, spared)

    print(json.dumps({"requests": requests, "kills": kills, "megabytes": [before, after]}, indent=2))
    assert all(after[name] < MOST_GROWTH * before[name] for name in spared), "memory did not return"


if __name__ == "__main__":
    main()
