"""A running application of the trained pair, and traffic for it whose right answers are known.

The pair speaks the language of tests/support/language.py. Drafts are nearly always accepted on topic A, and
nearly never on topic D, so the same requests cost a target several times as much on D. A lookup
would make up for that, so there is none.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil

from tests.support import language
from tests.support.changing import applied
from tests.support.models import TRAINED
from tests.support.serving import read_events, streamed_text, wait_for, write_config
from tests.support.statuses import answered_status

EASY_TOPIC = "A"
HARD_TOPIC = "D"
TOKENS = 140  # in a reply

API_KEY = "the-api-key"
SECRET_OF_THE_NODE = "a-token-of-the-node"
SECRET_IN_THE_CONFIG = "a-token-in-the-config"
ENV = {"FOREDRAFT_API_KEY": API_KEY, "STORE_TOKEN": SECRET_OF_THE_NODE}

_POOL = {"max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 8, "max_hold_s": 0}
ARGS = {
    "model": TRAINED["dflash"].target,
    "placement": "disaggregated",
    "speculation": {"model": TRAINED["dflash"].drafter, "num_speculative_tokens": 4, "lookup": False},
    "target": {
        **_POOL,
        "engine_args": {"kv_cache_memory_bytes": "8M", "max_num_seqs": 2},
        "env": {"OTHER_TOKEN": SECRET_IN_THE_CONFIG},
    },
    "drafter": {**_POOL, "utilisation": 0.1, "engine_args": {"kv_cache_memory_bytes": "8M"}},
    "limits": {"max_queued_requests": 100},
    "slo": {"ttft_ms": 600_000, "tpot_ms": 5000},  # so that a full batch is the limit, on any machine
}

# Changes to ARGS that keep the pools at their size, whatever a test's traffic makes the policy want.
NO_GROWTH = {"target.upscale_delay_s": 3600, "drafter.upscale_delay_s": 3600}
NO_SHRINKING = {"target.downscale_delay_s": 3600, "drafter.downscale_delay_s": 3600}

_SCALING_SECONDS = 400  # for replicas to start or stop


def _prompt(topic):
    """A prompt that keeps the rules. After a few that break them, the trained target itself strays."""
    return language.continued(topic + "".join(random.choices(language.LETTERS, k=2)), 3)


def has_pairs(status, targets, drafters):
    """Whether there are just so many replicas, with a drafter for each target and none left unused."""
    used = {target.get("drafter") for target in status["targets"]}
    present = {drafter["id"] for drafter in status["drafters"]}
    return len(status["targets"]) == targets and len(present) == drafters and used == present


class Elastic:
    """A client of the application. A `pool` is "targets" or "drafters", as the status names them."""

    def __init__(self, run):
        self.run = run
        self.url = f"{run.url}/llm"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {API_KEY}"},
            timeout=300,
            limits=httpx.Limits(max_connections=None),
        )
        self._changes = {}

    def configure(self, changes):
        """Run ARGS with just these changes. Returns what `foredraft apply` printed, if it was needed."""
        if changes == self._changes:
            return None
        self._changes = None  # unknown, should the command fail
        config = write_config(self.run.folder, httpx.URL(self.url).port, {"llm": ARGS | changes})
        printed = applied(config, self.run.ray_address)
        self._changes = changes
        return printed

    def let_scale(self):
        self.configure({})

    def status(self):
        return self.http.get("/foredraft/status").raise_for_status().json()

    def running(self, pool):
        return [replica for replica in self.status()[pool] if replica["state"] == "RUNNING"]

    def reports(self, pool):
        """The pool's running replicas, each with what it says of itself."""
        return [replica for replica in answered_status(self.status)[pool] if replica["state"] == "RUNNING"]

    def ids(self, pool):
        """The pool's replicas, with those that are starting or stopping."""
        return {replica["id"] for replica in self.status()[pool]}

    def wanted(self, deployment):
        """How many replicas the scaling policy last asked for."""
        return self.status()["scaling"].get(deployment, {}).get("replicas")

    def processes_named(self, name):
        """The cluster's processes that have `name` in their command line."""
        found = []
        for process in psutil.Process(self.run.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if name in "".join(process.cmdline()):
                    found.append(process)
        return found

    def wait_for_pairs(self, targets, drafters):
        """Returns the first status of which `has_pairs` holds."""

        def paired_status():
            status = self.status()
            return status if has_pairs(status, targets, drafters) else None

        return wait_for(paired_status, _SCALING_SECONDS, f"{targets} targets on {drafters} drafters", pause=1)

    def shrink_to_one_pair(self):
        """Send nothing until there is one target and one drafter, and no second target is on its way."""

        def has_shrunk():
            return self.wanted("Target") != 2 and has_pairs(self.status(), targets=1, drafters=1)

        wait_for(has_shrunk, _SCALING_SECONDS, "one target on one drafter", pause=1)

    def grow_to_two_pairs(self):
        """Send more than one target can take until both pools grow, and wait for the new replicas."""

        def has_two(replicas):
            return sum(replica["state"] != "STOPPING" for replica in replicas) == 2

        def has_grown():
            status = self.status()
            return has_two(status["targets"]) and has_two(status["drafters"])

        if not has_grown():
            with self.traffic(partial(self.complete, HARD_TOPIC), clients=3):
                wait_for(has_grown, _SCALING_SECONDS, "the pools to grow", pause=1)
        self.wait_for_pairs(targets=2, drafters=2)

    def complete(self, topic):
        """Send a request, and return how many drafts were accepted. Fails unless the reply is right."""
        prompt = _prompt(topic)
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        reply = self.http.post("/v1/completions", json=body).raise_for_status().json()
        assert prompt + reply["choices"][0]["text"] == language.continued(prompt, TOKENS)
        return reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]

    def stream(self, topic, tokens=TOKENS):
        """Stream a reply. Fails unless every token comes once, under one id."""
        prompt = _prompt(topic)
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        response = self.http.post("/v1/completions", json=body).raise_for_status()
        events = read_events(response.content)
        assert prompt + streamed_text(events) == language.continued(prompt, tokens), (prompt, events)
        assert len({event["id"] for event in events}) == 1
        assert events[-1]["usage"]["completion_tokens"] == tokens

    @contextlib.contextmanager
    def traffic(self, send, rate=None, clients=1):
        """Keep calling `send` in the background, and yield the calls' futures. All must succeed.

        The calls come at a fixed `rate` a second, or else from `clients` that each wait for their last reply.
        """
        stop = threading.Event()
        sent = []

        def keep_sending():
            while not stop.is_set():
                request = pool.submit(send)
                sent.append(request)
                if rate:
                    time.sleep(1 / rate)
                else:
                    request.result()

        with ThreadPoolExecutor(256) as pool:
            senders = [pool.submit(keep_sending) for _ in range(clients)]
            try:
                yield sent
            finally:
                stop.set()
                for sender in senders:
                    sender.result()
                for request in sent:
                    request.result()
