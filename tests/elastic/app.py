"""A running application of the trained pair, and traffic for it whose right answers are known."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support import language
from tests.support.models import TRAINED
from tests.support.serving import read_events, streamed_text, wait_for

TOKENS = 140
SECRETS = ("the-api-key", "a-token-of-the-node", "a-token-in-the-config")
ENV = {"FOREDRAFT_API_KEY": SECRETS[0], "STORE_TOKEN": SECRETS[1]}
POOL = {"max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 8}


class Elastic:
    ARGS = {  # noqa: RUF012
        "model": TRAINED["dflash"].target,
        "placement": "disaggregated",
        "speculation": {"model": TRAINED["dflash"].drafter, "num_speculative_tokens": 4},
        "target": POOL
        | {
            "engine_args": {"kv_cache_memory_bytes": "8M", "max_num_seqs": 2},
            "env": {"OTHER_TOKEN": SECRETS[2]},
        },
        "drafter": POOL | {"utilisation": 0.1, "engine_args": {"kv_cache_memory_bytes": "8M"}},
        "limits": {"max_queued_requests": 100},
        "slo": {"ttft_ms": 600_000, "tpot_ms": 5000},  # so that a full batch is the limit, on any machine
    }

    def __init__(self, run):
        self.run, self.url = run, f"{run.url}/llm"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {SECRETS[0]}"},
            timeout=300,
            limits=httpx.Limits(max_connections=None),
        )

    def status(self):
        return self.http.get("/foredraft/status").raise_for_status().json()

    def wanted(self, pool):
        return self.status()["scaling"].get(pool, {}).get("replicas")

    def wait_for_pairs(self, targets, drafters):
        def paired():
            status = self.status()
            used = {target.get("drafter") for target in status["targets"]}
            running = {drafter["id"] for drafter in status["drafters"]}
            return (len(status["targets"]), len(running), used) == (targets, drafters, running) and status

        return wait_for(paired, 400, f"{targets} targets on {drafters} drafters", pause=1)

    def complete(self, topic):
        """Fails unless the reply is whole and right. Returns how many drafts were accepted."""
        prompt = language.sample(topic, 6, random)
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        reply = self.http.post("/v1/completions", json=body).raise_for_status().json()
        assert prompt + reply["choices"][0]["text"] == language.continued(prompt, TOKENS)
        return reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]

    def stream(self, topic, tokens=TOKENS):
        """Fails unless every token comes once, in one reply."""
        prompt = language.sample(topic, 6, random)
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events = read_events(self.http.post("/v1/completions", json=body).raise_for_status().content)
        assert prompt + streamed_text(events) == language.continued(prompt, tokens), events[-1]
        assert (len({event["id"] for event in events}), events[-1]["usage"]["completion_tokens"]) == (
            1,
            tokens,
        )

    def running(self, pool):
        return [replica for replica in self.status()[pool] if replica["state"] == "RUNNING"]

    @contextlib.contextmanager
    def traffic(self, send, rate=None, clients=1):
        """At a fixed `rate`, or from `clients` that each wait for their last reply. All must succeed."""
        stop, sent = threading.Event(), []

        def keep_sending():
            while not stop.is_set():
                sent.append(request := pool.submit(send))
                time.sleep(1 / rate) if rate else request.result()

        with ThreadPoolExecutor(256) as pool:
            senders = [pool.submit(keep_sending) for _ in range(clients)]
            try:
                yield sent
            finally:
                stop.set()
                for future in (*senders, *sent):
                    future.result()
