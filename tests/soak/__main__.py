"""`make soak`: mixed requests on tiny models, while processes are killed and frozen and configs are applied.

Every reply must be right. The changes that restart a whole pool come first. After those, one process of each
kind is spared, and its memory must stay flat.
"""

import argparse
import contextlib
import json
import random
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  # keeps Ray on loopback
from foredraft.deployments.connecting import join_cluster
from tests.elastic.app import ARGS, EASY_TOPIC, ENV, Elastic
from tests.soak.faults import STALL_SECONDS, Faults
from tests.support.serving import ServeRun, free_port, wait_for, write_config
from tests.support.statuses import has_answered

MOST_GROWTH = 1.1  # of a spared process's resident memory
REQUEST_WEIGHTS = {"stream": 75, "whole": 3, "bad": 12, "left": 10}
BAD_BODIES = [
    {"prompt": [999]},
    {"prompt": "Aab", "allowed_token_ids": [1] * 1025},
    {"prompt": "Aab", "top_k": 2**70},
    {"prompt": "Aab", "vllm_xargs": {"kv_transfer_params": "x"}},
]
ONCE = ["apply_new_targets", "apply_new_drafters"]
REPEATED = [
    "kill_target",
    "kill_engine",
    "kill_drafter",
    "kill_controller",
    "freeze_target",
    "freeze_engine",
    "freeze_drafter",
    "freeze_engine_for_good",
    "apply_in_place",
]
POOL = {"min_replicas": 2, "max_replicas": 2, "engine_args": {"kv_cache_memory_bytes": "8M"}}
SOAKED_ARGS = ARGS | {"target": POOL, "drafter": POOL, "limits.stall_s": STALL_SECONDS}


def send_one_request(app):
    """Send a request of a random kind, and return the kind. Raises if the reply is wrong."""
    (kind,) = random.choices(list(REQUEST_WEIGHTS), list(REQUEST_WEIGHTS.values()))
    if kind == "stream":
        app.stream(random.choice("ABCD"), tokens=random.randint(1, 30))
    elif kind == "whole":
        app.complete(EASY_TOPIC)
    elif kind == "bad":
        assert app.http.post("/v1/completions", json=random.choice(BAD_BODIES)).status_code == 400
    else:  # the client leaves after the first piece
        body = {"prompt": "Dab", "max_tokens": 900, "stream": True}
        with app.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.raise_for_status().iter_bytes())
    return kind


class Soak:
    """The application under traffic, with the counts of what has been sent and done to it."""

    def __init__(self, app, faults, seconds):
        self.app = app
        self.faults = faults
        self.requests = Counter()
        self.done = Counter()  # the faults
        self._began = time.monotonic()
        self._seconds = seconds
        self._due = []

    @contextlib.contextmanager
    def traffic(self):
        with self.app.traffic(partial(send_one_request, self.app), clients=16) as sent:
            yield sent
        self.requests.update(request.result() for request in sent)

    def inflict(self, name, sent):
        """Try one fault, and return whether it had a victim. Raises if a reply has been wrong."""
        assert time.monotonic() - self._began < self._seconds, "out of time"
        for request in list(sent):
            if request.done():
                request.result()
        had_victim = getattr(self.faults, name)()
        if had_victim:
            self.done[name] += 1
            elapsed = time.monotonic() - self._began
            print(f"{elapsed:5.0f} s, {self.requests.total() + len(sent):6} requests: {name}", flush=True)
        return had_victim

    def run_until(self, requests, faults):
        """Inflict every kind of fault in turn, in a random order, until both counts are reached."""
        with self.traffic() as sent:
            while self.requests.total() + len(sent) < requests or self.done.total() < faults:
                self._due = self._due or random.sample(REPEATED, len(REPEATED))
                time.sleep(random.uniform(2, 5))
                for name in self._due:
                    if self.inflict(name, sent):
                        self._due.remove(name)
                        break

    def choose_spared(self):
        """Return the processes that no fault will touch, by name."""
        target = psutil.Process(self.app.running("targets")[0]["pid"])
        drafter = psutil.Process(self.app.running("drafters")[0]["pid"])
        self.faults.spared = {target.pid, drafter.pid}
        return {
            "target": target,
            "engine": max(target.children(recursive=True), key=psutil.Process.num_threads),
            "drafter": drafter,
            "gateway": self.app.processes_named(":Gateway")[0],
        }

    def idle_megabytes(self, spared):
        """The resident memory of each spared process, once the cluster is whole and holds no request."""

        def holds_nothing():
            status = self.app.wait_for_pairs(targets=2, drafters=2)
            if not all(map(has_answered, status["targets"] + status["drafters"])):
                return False
            in_targets = any(target["ongoing_requests"] or target["stalled"] for target in status["targets"])
            in_drafters = any(each["requests"] or each["kv_blocks_used"] for each in status["drafters"])
            return not (status["ongoing_requests"] or in_targets or in_drafters)

        wait_for(holds_nothing, 300, "every request's state to be freed", pause=1)
        return {name: round(process.memory_info().rss / 1e6) for name, process in spared.items()}


@contextlib.contextmanager
def soaked_application(seconds):
    """The application, with two targets and two drafters."""
    port = free_port()
    args = dict(SOAKED_ARGS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ServeRun(folder, [write_config(folder, port, {"llm": args})], port, ENV) as run:
            run.wait_until_ready("/llm")
            app = Elastic(run)
            app.wait_for_pairs(targets=2, drafters=2)
            with join_cluster(run.ray_address):
                yield Soak(app, Faults(app, args, port), seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seconds", type=int, default=3600, help="fail after this long")
    options = parser.parse_args()

    with soaked_application(options.seconds) as soak:
        with soak.traffic() as sent:
            for name in ONCE:
                soak.inflict(name, sent)
        soak.app.wait_for_pairs(targets=2, drafters=2)
        spared = soak.choose_spared()
        megabytes = [soak.idle_megabytes(spared)]
        for share in (0.6, 1):
            soak.run_until(options.requests * share, options.faults * share)
            megabytes.append(soak.idle_megabytes(spared))
            print(f"Megabytes at first: {megabytes[0]}, and now: {megabytes[-1]}", flush=True)
        soak.faults.check_nothing_is_left_frozen()

    print(json.dumps({"requests": soak.requests, "faults": soak.done, "megabytes": megabytes}, indent=2))
    assert all(megabytes[-1][name] < MOST_GROWTH * megabytes[0][name] for name in spared), "memory has grown"


if __name__ == "__main__":
    main()
