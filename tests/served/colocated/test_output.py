"""Speculation never changes the output, and plain decoding is the model's own."""

import asyncio
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import foredraft
from tests.support.models import SMALL_TARGET

pytestmark = [pytest.mark.engine, pytest.mark.alone]

METHODS = ["ngram", "suffix", "draft_model"]
NEAR_TIE = 1e-3  # float32 sums in another order move a logit by about 1e-5
QUESTIONS = [
    "Repeat this sentence three times: the quick brown fox jumps over the lazy dog.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "Summarise in French: "
    + "The harbour opens at six, and the first ferry leaves at seven. " * 8,  # several chunks
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
GREEDY = {"max_tokens": 32, "temperature": 0}


@pytest.fixture(scope="module")
def plain(cluster):
    client = foredraft.Client(cluster.ray_address, "none")
    return [client.chat(chat, **GREEDY) for chat in CHATS]


def test_plain_decoding_picks_what_transformers_picks_in_float32(plain):
    model = AutoModelForCausalLM.from_pretrained(SMALL_TARGET, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_TARGET)
    for chat, reply in zip(CHATS, plain, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
        # Zero wherever we chose transformers' token; anything else must be a proven near tie.
        shortfall = logits.amax(-1) - logits[range(len(logits)), reply.token_ids]
        assert reply.prompt_tokens == len(prompt)
        assert len(reply.token_ids) > 10
        assert shortfall.max() < NEAR_TIE


@pytest.mark.parametrize("method", METHODS)
def test_concurrent_greedy_output_equals_plain_decoding(cluster, plain, method):
    async def ask_all():
        client = foredraft.AsyncClient(cluster.ray_address, method)
        return await asyncio.gather(*(client.chat(chat, **GREEDY) for chat in CHATS))

    replies = asyncio.run(ask_all())
    for reply, expected in zip(replies, plain, strict=True):
        assert reply.token_ids == expected.token_ids
        assert (reply.text, reply.finish_reason) == (expected.text, expected.finish_reason)
    accepted = sum(reply.acceptance.accepted for reply in replies)
    proposed = sum(reply.acceptance.proposed for reply in replies)
    assert 0 < accepted < proposed


@pytest.mark.parametrize("method", ["none", *METHODS])
def test_the_official_client_streams_the_same_text(openai_client, plain, method):
    stream = openai_client(method).chat.completions.create(
        model=SMALL_TARGET, messages=CHATS[0], stream=True, **GREEDY
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content]
    assert len(pieces) > 3
    assert "".join(pieces) == plain[0].text


@pytest.mark.parametrize("method", METHODS)
def test_penalties_and_logprobs_mean_the_same_with_speculation(openai_client, method):
    def ask(app):
        reply = openai_client(app).completions.create(
            model=SMALL_TARGET,
            prompt="1, 2, 3, 1, 2,",
            max_tokens=16,
            temperature=0,
            frequency_penalty=0.4,
            logprobs=2,
            extra_body={"repetition_penalty": 1.1},
        )
        return reply.choices[0]

    expected = ask("none")
    choice = ask(method)
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs == expected.logprobs.token_logprobs  # to the last bit


def test_a_seed_repeats_a_sample_and_another_seed_does_not(our_client):
    client = our_client("draft_model")

    def sample(seed):
        return client.generate("Once", max_tokens=16, temperature=1.0, top_p=0.95, seed=seed).text

    first = sample(seed=1)
    assert sample(seed=1) == first
    assert sample(seed=2) != first


def test_structured_output_follows_its_schema(openai_client):
    schema = {
        "type": "object",
        "properties": {"blue": {"type": "boolean"}},
        "required": ["blue"],
        "additionalProperties": False,
    }
    reply = openai_client("draft_model").chat.completions.create(
        model=SMALL_TARGET,
        messages=[{"role": "user", "content": "Is the sky blue? Answer in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        **GREEDY,
    )
    assert isinstance(json.loads(reply.choices[0].message.content)["blue"], bool)
