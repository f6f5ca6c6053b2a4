"""`make soak`: mixed requests on tiny models, while targets, engines and drafters are killed at random."""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  # keeps Ray on loopback
from tests.elastic.app import ENV, Elastic
from tests.support.serving import ServeRun, free_port, wait_for, write_config

MOST_GROWTH = 1.1


def one_request(app):
    """Raises if its reply is wrong."""
    kind, topic = (
        random.choices(["stream", "whole", "bad", "left"], [70, 10, 10, 10])[0],
        random.choice("ABCD"),
    )
    if kind == "stream":
        app.stream(topic, random.randint(1, 40))
    elif kind == "whole":
        app.complete("A")
    elif kind == "bad":
        assert app.http.post("/v1/completions", json={"prompt": [999]}).status_code == 400
    else:
        body = {"prompt": "Dab", "max_tokens": 900, "stream": True}
        with app.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_bytes())
    return kind


def kill(app, kind, spared):
    pool = "drafters" if kind == "drafter" else "targets"
    if not (others := [each["pid"] for each in app.running(pool) if each["pid"] != spared[pool].pid]):
        return None
    replica = psutil.Process(others[0])
    for process in replica.children(recursive=True) if kind == "engine" else [replica]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return kind


def at_rest(app, spared):
    """Their resident megabytes, once the cluster is whole again and holds no request."""

    def held(status):
        counts = (status["ongoing_requests"], *(t["ongoing_requests"] for t in status["targets"]))
        return sum(counts) + sum(d["requests"] + d["kv_blocks_used"] for d in status["drafters"])

    wait_for(lambda: not held(app.wait_for_pairs(2, 2)), 60, "every request's state to be freed", pause=1)
    return {name: round(process.memory_info().rss / 1e6) for name, process in spared.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=1800, help="fail after this long")
    options, port = parser.parse_args(), free_port()
    pools = {"min_replicas": 2, "max_replicas": 2, "engine_args": {"kv_cache_memory_bytes": "8M"}}
    args = Elastic.ARGS | {"target": pools, "drafter": pools}
    with (
        tempfile.TemporaryDirectory() as name,
        ServeRun(Path(name), [write_config(Path(name), port, {"llm": args})], port, ENV) as run,
    ):
        run.wait_until_ready("/llm")
        (app := Elastic(run)).wait_for_pairs(2, 2)
        with app.traffic(lambda: one_request(app), clients=8) as warm_up:
            wait_for(lambda: len(warm_up) > 100, 300)
        spared = {pool: psutil.Process(app.running(pool)[0]["pid"]) for pool in ("targets", "drafters")}
        spared["engine"] = max(spared["targets"].children(recursive=True), key=psutil.Process.num_threads)
        family = psutil.Process(run.process.pid).children(recursive=True)
        spared["gateway"] = next(each for each in family if ":Gateway" in "".join(each.cmdline()))
        before, kills, deadline = at_rest(app, spared), Counter(), time.monotonic() + options.seconds
        with app.traffic(lambda: one_request(app), clients=16) as sent:
            for kind in itertools.cycle(random.sample(["target", "engine", "drafter"], 3)):
                time.sleep(random.uniform(3, 10))
                if len(sent) >= options.requests and len(+kills) == 3:
                    break
                assert time.monotonic() < deadline, "out of time"
                kills[kind] += bool(kill(app, kind, spared))
        after = at_rest(app, spared)
    kinds = Counter(request.result() for request in sent)
    print(json.dumps({"requests": kinds, "kills": kills, "megabytes": [before, after]}, indent=2))
    assert all(after[name] < MOST_GROWTH * before[name] for name in spared), "memory did not return"


if __name__ == "__main__":
    main()
