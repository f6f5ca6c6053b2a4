"""Odd values for every field of vLLM's request models, and a tiny pair with a real vocabulary for them.

No value is a URL or names a file, so no request makes the server fetch anything.
"""

import asyncio
import json
import random
from dataclasses import dataclass

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.gateway.request_limits import check_request, check_stateless
from foredraft.deployments.messages import Call, RefusalError
from foredraft.deployments.routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    DETOKENIZE,
    MESSAGES,
    RESPONSES,
    TOKENIZE,
    Dialect,
    dialect_of,
)
from foredraft.telemetry.context import start_trace
from tests.support.models import SMALL_DRAFTER, Pair
from tests.support.serving import read_events, read_named_events

VOCABULARY = 49_216  # SmolLM2's 49,152 tokens, two for reasoning, and padding that its tokenizer lacks
END_TOKENS = [2, 0]
WIDTH = 64
ENGINE_ARGS = {
    "max_model_len": 96,
    "max_num_batched_tokens": 128,
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
}
PLAIN_BODIES = {
    COMPLETIONS: {"prompt": "Once upon a time", "max_tokens": 3},
    CHAT: {"messages": [{"role": "system", "content": "Hi"}], "max_tokens": 3},
}
# Anthropic's API needs a `model`, which `plain_body` adds.
OTHER_BODIES = {
    RESPONSES: {"input": "Hi", "max_output_tokens": 3},
    MESSAGES: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    COUNT_TOKENS: {"messages": [{"role": "user", "content": "Hi"}]},
    TOKENIZE: {"messages": [{"role": "user", "content": "Hi"}]},
    DETOKENIZE: {"tokens": [10, 11]},
}
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}
# What a field needs beside it to have any effect.
COMPANIONS = {
    "top_logprobs": {"logprobs": True},
    "logprob_token_ids": {"logprobs": 1},
    "stop_token_ids": {"min_tokens": 2},
    "seed": {"n": 2},
    "stream_options": {"stream": True},
    "length_penalty": {"use_beam_search": True, "n": 2},
    "truncation_side": {"truncate_prompt_tokens": 2},
    "tools": {"tool_choice": "required"},
    "tool_choice": {"tools": [TOOL]},
}
OTHER_COMPANIONS = {
    RESPONSES: {
        "top_logprobs": {"include": ["message.output_text.logprobs"]},
        "tool_choice": {"tools": [{"type": "function", **TOOL["function"]}]},
    },
    MESSAGES: {"tool_choice": {"tools": [{"name": "a", "input_schema": {"type": "object"}}]}},
}

INTEGERS = [0, 1, -1, -2, 21, VOCABULARY - 1, VOCABULARY, 2**31, 2**63 - 1, -(2**63), 2**63, 2**64, 2**70]
NUMBERS = [0, 0.5, 2, -2, 1e-300, 1e-40, 1e-29, 1e29, 1e39, 1e300, "nan", "inf", "-inf"]
TEXTS = ["", "a", " ", "\0", "é😀", "(", "{}", "5", "/a" * 20_000 + "."]
ANY_TYPE = [None, True, 1, 2**70, 0.5, "x", [], [1], ["x"], [[]], [{}], {}, {"x": "x"}]
LENGTHS = [129, 1024, 1025]  # at and past the sizes of the sampler's buffers
# Keys that vLLM or Foredraft reads from a mapping whose schema allows any.
FREE_KEYS = [
    "1",
    "kv_transfer_params",
    "ec_transfer_params",
    "kv_cache_report_mode",
    "foredraft_resume",
    "prompt_token_ids",
    "type",
    "enable_thinking",
]
MOST_LEVELS = 5


def make_wordy_pair(folder):
    """A random target and a drafter near it, with SmolLM2's tokenizer."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_DRAFTER)
    tokenizer.add_tokens(["<think>", "</think>"])
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=END_TOKENS,
    )
    model = LlamaForCausalLM(config).to(torch.bfloat16)
    with torch.no_grad():
        model.lm_head.weight *= 4  # so that a few tokens hold most of the probability
        for name in ("target", "drafter"):
            model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)
            model.lm_head.weight += 0.1 * torch.randn_like(model.lm_head.weight)
    return Pair(str(folder / "target"), str(folder / "drafter"))


class Values:
    """The values for the parts of one JSON schema. Each is ordinary but for one place."""

    def __init__(self, schema):
        self._definitions = schema.get("$defs", {})

    def ordinary(self, schema):
        schema = self._resolved(schema)
        if "anyOf" in schema or "oneOf" in schema:
            return self.ordinary((schema.get("anyOf") or schema["oneOf"])[0])
        if "const" in schema or "enum" in schema:
            return schema.get("const") or schema["enum"][0]
        if schema.get("type") == "object":
            return {name: self.ordinary(schema["properties"][name]) for name in schema.get("required", ())}
        if schema.get("type") == "array":
            return [self.ordinary(schema.get("items", {}))]
        return {"integer": 1, "number": 1, "boolean": True}.get(schema.get("type"), "a")

    def odd(self, schema, level=0):
        schema = self._resolved(schema)
        if level > MOST_LEVELS:
            return []
        if "anyOf" in schema or "oneOf" in schema:
            return [
                value for each in schema.get("anyOf") or schema["oneOf"] for value in self.odd(each, level)
            ]
        if "const" in schema or "enum" in schema:
            return schema.get("enum") or [schema["const"]]
        if schema.get("type") == "object":
            return self._odd_objects(schema, level)
        if schema.get("type") == "array":
            return self._odd_lists(schema.get("items", {}), level)
        by_type = {"integer": INTEGERS, "number": NUMBERS, "string": TEXTS, "boolean": [True, False]}
        return by_type.get(schema.get("type"), ANY_TYPE)

    def _odd_objects(self, schema, level):
        ordinary = self.ordinary(schema)
        properties = schema.get("properties")
        if not properties:
            entry = schema.get("additionalProperties")
            properties = dict.fromkeys(FREE_KEYS, entry if isinstance(entry, dict) else {})
        values = [ordinary]
        for name, inner in properties.items():
            values += [ordinary | {name: value} for value in self.odd(inner, level + 1)]
        if "properties" not in schema:
            values += [dict.fromkeys(map(str, range(length)), 1) for length in LENGTHS]
        return values

    def _odd_lists(self, items, level):
        values = [[value] for value in self.odd(items, level + 1)]
        if items.get("type") == "integer":
            values += [list(range(3, 3 + length)) for length in (127, 128, *LENGTHS)]
        if items.get("type") == "string":
            values += [[f"a{index}" for index in range(length)] for length in (4, 32, 1025)]
        return values

    def _resolved(self, schema):
        while "$ref" in schema:
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        return schema


def changes_by_field(path):
    """For each field of this route's request model, the changes to a plain body that try it."""
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

    from foredraft.engine.launch.screening import _MODELS

    schema = (TokenizeChatRequest if path == TOKENIZE else _MODELS[path]).model_json_schema()
    companions = COMPANIONS if path in PLAIN_BODIES else OTHER_COMPANIONS.get(path, {})
    values = Values(schema)
    changes = {}
    for field, inner in schema["properties"].items():
        distinct = {json.dumps(value): value for value in values.odd(inner) + ANY_TYPE}
        changes[field] = [companions.get(field, {}) | {field: value} for value in distinct.values()]
    return changes


def plain_body(engine, path):
    if path in PLAIN_BODIES:
        return PLAIN_BODIES[path]
    return OTHER_BODIES[path] | {"model": engine.hosted._config.model}


@dataclass
class Answer:
    status: int
    content: dict | list  # the reply, or the events of a stream
    dialect: Dialect = Dialect.OPENAI
    trace_id: str = ""

    @property
    def fault(self):
        """What is wrong with this as an answer to any request at all, or None."""
        if self.status == 200:
            events = self.content if isinstance(self.content, list) else [self.content]
            # Only generating shows that a grammar and the other options leave no token between them.
            errors = [event["error"] for event in events if event.get("error")]
            errors = [error for error in errors if not error["message"].startswith("`structured_outputs`")]
            return f"an error in a 200: {errors}" if errors else None
        error = self.content["error"]
        if self.dialect is Dialect.ANTHROPIC:
            has_its_shape = self.content.get("type") == "error" and error.keys() == {"type", "message"}
        else:
            has_its_shape = error["code"] == self.status
        is_well_formed = has_its_shape and 0 < len(error["message"]) < 20_000
        return None if self.status // 100 == 4 and is_well_formed else f"{self.status}: {str(error)[:300]}"


async def send(engine, path, body, limits=None):
    """Answer a body, or its bytes, as a gateway with this one target would."""
    limits = limits or Limits()
    call = Call(path, body if isinstance(body, bytes) else json.dumps(body).encode())
    context = start_trace({}, 1)
    request = {}
    refusal = None
    try:
        request = call.fields(limits.max_body_megabytes * 1e6)
        check_request(request, limits)
        check_stateless(path, request)
    except RefusalError as error:
        refusal = error

    def attempt(call):
        if refusal is not None:
            raise refusal
        return engine.hosted.handle(call, context)

    head, *parts = [part async for part in deliver(call, request, attempt, context.trace_id)]
    data = b"".join(parts)
    dialect = dialect_of(path)
    read = json.loads
    if head.is_event_stream:
        read = read_events if dialect is Dialect.OPENAI else read_named_events
    return Answer(head.status, read(data), dialect, context.trace_id)


def send_all(engine, path, changes, at_once=16):
    """The answer to each change of the plain body. Several run at once, so that they share steps."""
    places = asyncio.Semaphore(at_once)

    async def send_one(change):
        async with places:
            return await asyncio.wait_for(send(engine, path, plain_body(engine, path) | change), 120)

    return engine.together(send_one(change) for change in changes)


def mixtures(changes, count, seed):
    """Changes that each join several of these, of different fields. Half of them stream."""
    rng = random.Random(seed)
    by_field = {}
    for change in changes:
        by_field.setdefault(list(change)[-1], []).append(change)
    for _ in range(count):
        mixture = {"stream": rng.random() < 0.5, "max_tokens": 6}
        for field in rng.sample(sorted(by_field), rng.randint(2, 8)):
            mixture |= rng.choice(by_field[field])
        yield mixture
