"""The default pair, disaggregated, under `auto`, with no engine option: on a GPU that is bfloat16, graphs,
asynchronous scheduling and a measured cache. It needs two GPUs, and `make test-gpu` runs it."""

import os

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft.cluster.config import DEFAULT_REVISIONS, DEFAULT_TARGET
from tests.support.drafting import ON_GPU
from tests.support.serving import ServeRun, free_port, wait_for, write_config
from tests.support.statuses import answered_status

pytestmark = [
    pytest.mark.engine,
    pytest.mark.alone,
    # FOREDRAFT_TEST_DEFAULTS runs it on the CPU, to try the test itself.
    pytest.mark.skipif(not (ON_GPU or os.environ.get("FOREDRAFT_TEST_DEFAULTS")), reason="it needs GPUs"),
]

PROMPTS = ["def fibonacci(n):", "The three largest planets are", "To add 17 and 25, first", "Dear Sir,"]
NEAR_TIE = 0.5  # logits: rounding to bfloat16 may swap two tokens that are this close in float32


def test_it_starts_drafts_and_gives_the_targets_own_tokens(tmp_path):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("it needs 2 GPUs")
    port = free_port()
    config = write_config(tmp_path, port, {"llm": {"placement": "disaggregated"}})
    with ServeRun(tmp_path, [config], port) as run:
        run.wait_until_ready("/llm", seconds=1800)
        http = httpx.Client(base_url=f"{run.url}/llm", timeout=600)
        wait_for(lambda: http.get("/foredraft/status").json()["targets"][0].get("drafter"), 1800, pause=2)
        body = {"prompt": PROMPTS, "max_tokens": 48, "temperature": 0, "return_token_ids": True}
        choices = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        status = answered_status(lambda: http.get("/foredraft/status").json())
    (target,) = status["targets"]
    assert (status["proposal_length"], target["async_scheduling"]) == ("auto", ON_GPU)
    assert target["accepted"] > 0

    revision = DEFAULT_REVISIONS[DEFAULT_TARGET]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, revision=revision, dtype=torch.float32)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        given = tokenizer.encode(prompt)
        reply = choice["token_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([given + reply])).logits[0, len(given) - 1 : -1]
        # Zero wherever we chose transformers' token; anything else must be a near tie.
        shortfall = logits.max(1).values - logits[range(len(reply)), reply]
        assert shortfall.max() <= (NEAR_TIE if ON_GPU else 1e-3), prompt
