"""No request stops or stalls a target. The model has a real vocabulary, and speculates."""

import asyncio
import functools
import json
import os
import random
import time
from argparse import Namespace
from contextlib import aclosing

import psutil
import pytest

from foredraft.cluster.config.http_options import TARGET_OPTIONS
from foredraft.deployments.messages import Call
from foredraft.deployments.routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    DETOKENIZE,
    MESSAGES,
    RESPONSES,
    TOKENIZE,
    TOKENIZER_INFO,
)
from foredraft.errors import RequestError
from foredraft.telemetry.context import start_trace
from tests.engines import fuzzing
from tests.engines.fuzzing import OTHER_BODIES, PLAIN_BODIES, TOOL, plain_body, send, send_all
from tests.support.processes import frozen
from tests.support.serving import read_events, read_trace, total, wait_for

pytestmark = pytest.mark.engine

PROMPTS = ["Once upon a time", "def f(x):"]
GREEDY = {"max_tokens": 12, "temperature": 0}
CHANGES_PER_FIELD = 45  # a field that has more gets a sample of them
MIXTURES = 100


@pytest.fixture(scope="module")
def engine(lab, tmp_path_factory):
    pair = fuzzing.make_wordy_pair(tmp_path_factory.mktemp("wordy"))
    with lab.engine("colocated", pair=pair, **fuzzing.ENGINE_ARGS) as engine:
        engine.take_over_lengths()  # else the controller may switch the drafter off
        engine.set_length(3)
        engine.expected = [reply.token_ids for reply in engine.generate(PROMPTS, **GREEDY)]
        yield engine


@pytest.fixture(autouse=True)
def still_right(engine):
    """Nothing restarts a lab's engine, so one that answers is the same one. It has forgotten each request."""
    yield
    replies = engine.generate(PROMPTS, **GREEDY)
    assert [reply.token_ids for reply in replies] == engine.expected
    assert sum(reply.acceptance.accepted for reply in replies) > 0
    assert not engine.hosted.engine.output_processor.has_unfinished_requests()


def answer(engine, change):
    path = CHAT if "messages" in change else COMPLETIONS
    return engine.run(send(engine, path, PLAIN_BODIES[path] | change))


def ids(count):
    return list(range(10, 10 + count))


def chain_of_references(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


USER = {"role": "user", "content": "Hi"}
# The field at fault, a request just inside its limit, and one just past it. The model has two end tokens.
EDGES = {
    "allowed tokens": (
        "allowed_token_ids",
        {"allowed_token_ids": ids(1024)},
        {"allowed_token_ids": ids(1025)},
    ),
    "biases": (
        "logit_bias",
        {"logit_bias": dict.fromkeys(ids(1024), 1)},
        {"logit_bias": dict.fromkeys(ids(1025), 1)},
    ),
    "stop tokens": ("stop_token_ids", {"stop_token_ids": ids(127)}, {"stop_token_ids": ids(128)}),
    "stop tokens with min_tokens": (
        "stop_token_ids",
        {"stop_token_ids": ids(126), "min_tokens": 2},
        {"stop_token_ids": ids(127), "min_tokens": 2},
    ),
    "the last choice's seed": ("seed", {"seed": 2**63 - 2, "n": 2}, {"seed": 2**63 - 1, "n": 2}),
    "top_k": ("top_k", {"top_k": 2**63}, {"top_k": 2**70}),
    "a nested integer": (
        "repetition_detection",
        {"repetition_detection": {"max_pattern_size": 2**63, "min_count": 2}},
        {"repetition_detection": {"max_pattern_size": 2**70, "min_count": 2}},
    ),
    "penalty": ("repetition_penalty", {"repetition_penalty": 1e-29}, {"repetition_penalty": 1e-300}),
    "transfer": ("vllm_xargs", {"vllm_xargs": {"mine": "x"}}, {"vllm_xargs": {"kv_transfer_params": "x"}}),
    "a validator's crash": ("structured_outputs", {"structured_outputs": None}, {"structured_outputs": "x"}),
    "copies": ("stop", {"stop": "a" * 10**6, "n": 2}, {"stop": "a" * 10**6, "n": 300}),
    "no token left": (
        "structured_outputs",
        {"structured_outputs": {"regex": "a+"}, "allowed_token_ids": ids(100)},
        {"structured_outputs": {"regex": "a+"}, "allowed_token_ids": [3000]},
    ),
    "text to truncate": (
        "prompt",
        {"prompt": "a " * 10_000, "truncate_prompt_tokens": 5},
        {"prompt": "a " * 500_001, "truncate_prompt_tokens": 5},
    ),
    "a chat to truncate": (
        "messages",
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a " * 10_000}]}],
            "truncate_prompt_tokens": 5,
        },
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a " * 500_001}]}],
            "truncate_prompt_tokens": 5,
        },
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("edge", EDGES)
def test_a_request_past_a_limit_gets_a_400_that_names_the_field(engine, edge, stream):
    field, inside, past = EDGES[edge]
    assert answer(engine, inside | {"stream": stream}).status == 200
    refused = answer(engine, past | {"stream": stream})
    assert (refused.status, refused.content["error"]["param"]) == (400, field)
    assert f"`{field}`" in refused.content["error"]["message"]


def test_the_python_client_raises_such_a_refusal_as_a_request_error(engine):
    with pytest.raises(RequestError, match="`allowed_token_ids` has 1025 tokens; the limit is 1024"):
        engine.generate(["Hi"], allowed_token_ids=ids(1025))


@pytest.mark.parametrize(
    ("change", "start"),
    [
        # Unscreened, these have 45,056 and 300,001 errors.
        ({"messages": [{"content": "a"}] * 4096}, "11 validation errors"),
        ({"prompt": [-1] * 100_000}, "4 validation errors"),
        ({"bad_words": ["ab c" * 50_000]}, "`bad_words` has 200000 characters"),
        (
            {"messages": [USER], "tools": [TOOL], "tool_choice": "/a" * 20_000 + "."},
            "Invalid value for `tool",
        ),
    ],
    ids=["no roles", "negative tokens", "bad words", "quoted input"],
)
def test_a_large_mistake_is_refused_without_going_through_all_of_it(engine, change, start):
    message = answer(engine, change).content["error"]["message"]
    assert message.startswith(start)
    assert len(message) < 5000


DOUBLING_RULES = "".join(f'r{i} ::= r{i + 1} r{i + 1} | ""\n' for i in range(40))
OVERFLOWING_TAG = {
    "type": "structural_tag",
    "format": {"type": "json_schema", "json_schema": chain_of_references(15_000)},
}
HARMFUL_GRAMMARS = {
    "overflows the stack": {"structured_outputs": {"json": chain_of_references(15_000)}},
    "overflows it during validation": {"structured_outputs": {"structural_tag": json.dumps(OVERFLOWING_TAG)}},
    "overflows it in the tool parser": {
        "messages": [USER],
        "tools": [{"type": "function", "function": TOOL["function"] | {"strict": True}}],
        "tool_choice": "auto",
        "structured_outputs": {"json": chain_of_references(15_001)},  # of which no verdict is remembered
    },
    "never gives a mask": {"structured_outputs": {"grammar": f"root ::= r0\n{DOUBLING_RULES}r40 ::= [a-z]"}},
}


@pytest.mark.parametrize("harm", HARMFUL_GRAMMARS)
def test_a_harmful_grammar_is_refused_and_the_next_one_is_followed(engine, harm):
    refused = answer(engine, HARMFUL_GRAMMARS[harm] | {"stream": True})
    assert (refused.status, refused.content["error"]["param"]) == (400, "structured_outputs")
    followed = answer(engine, {"structured_outputs": {"choice": [harm]}, "max_tokens": 40})
    assert followed.content["choices"][0]["text"] == harm


def test_a_tools_schema_is_tried_only_where_the_parser_would_read_it(engine, monkeypatch):
    """This model cannot take Cohere's parser, so the screen is only told that it has it."""
    from foredraft.engine.launch.screening import Screen

    function = {"name": "a", "parameters": chain_of_references(15_000)}
    chat = {"messages": [USER], "tools": [{"type": "function", "function": function}], "tool_choice": "none"}
    assert "too complex" not in str(answer(engine, chat).content)

    screen = engine.hosted._app.middleware_stack
    while not isinstance(screen, Screen):
        screen = screen.app
    monkeypatch.setattr(screen, "reads_tool_schemas", True)
    assert "`tools` is too complex" in answer(engine, chat).content["error"]["message"]


def test_what_vllm_prepares_for_its_first_grammar_counts_against_no_grammar(engine, monkeypatch):
    """A second of computing in each process stands in for converting a Mistral tokenizer."""
    from vllm.sampling_params import SamplingParams

    @functools.cache
    def prepare(pid):
        began = time.process_time()
        while time.process_time() < began + 1:
            pass

    def slow_at_first(*arguments):
        prepare(os.getpid())
        verify(*arguments)

    verify = SamplingParams.verify
    monkeypatch.setattr(SamplingParams, "verify", slow_at_first)
    engine.hosted.engine.grammar_trials.close()
    assert answer(engine, {"structured_outputs": {"choice": ["the first"]}}).status == 200


def test_a_large_ordinary_schema_passes_its_trial_in_a_process_that_holds_none_of_the_replicas_sockets(
    engine,
):
    properties = {f"field{i}": {"type": "string", "maxLength": 500} for i in range(200)}
    schema = {"type": "object", "properties": properties}
    assert answer(engine, {"structured_outputs": {"json": schema}}).status == 200
    assert trial_process(engine).num_fds() == 4  # the standard streams, and its pipe


def trial_process(engine):
    """The process that tries grammars, once it has tried one."""
    assert answer(engine, {"structured_outputs": {"choice": [str(random.random())]}}).status == 200
    return psutil.Process(engine.hosted.engine.grammar_trials._process._process.pid)


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


def send_grammar(engine, grammar, **fields):
    body = PLAIN_BODIES[COMPLETIONS] | {"structured_outputs": grammar} | fields
    return asyncio.create_task(send(engine, COMPLETIONS, body))


def test_a_grammar_whose_client_has_left_gives_up_its_turn(engine):
    trials = engine.hosted.engine.grammar_trials
    process = trial_process(engine)
    verdicts = len(trials._has_passed)
    tag = json.dumps({"type": "structural_tag", "format": {"type": "const_string", "value": "left"}})

    def queued():
        return len(trials._turn._waiters or ())

    async def leave_behind_a_slow_trial():
        with frozen(process):
            staying = send_grammar(engine, {"choice": ["stays"]})
            await until(trials._turn.locked)
            leaving = [
                send_grammar(engine, {"choice": ["leaves"]}),
                send_grammar(engine, {"choice": ["leaves a stream"]}, stream=True),
                send_grammar(engine, {"structural_tag": tag}),  # which the screen tries
            ]
            await until(lambda: queued() == len(leaving))
            for request in leaving:
                request.cancel()
            await until(lambda: queued() == 0)
        return await staying

    assert engine.run(leave_behind_a_slow_trial()).status == 200
    assert len(trials._has_passed) == verdicts + 1


def test_a_grammar_whose_trial_was_killed_gets_another(engine):
    trials = engine.hosted.engine.grammar_trials
    process = trial_process(engine)
    grammar = {"choice": ["innocent"]}

    async def kill_during_the_trial():
        with frozen(process):
            request = send_grammar(engine, grammar)
            await until(trials._turn.locked)
            await asyncio.sleep(0.2)  # for the trial to begin
            process.kill()
        return await request

    assert engine.run(kill_during_the_trial()).status == 200


def test_a_grammar_whose_every_trial_is_killed_is_refused_but_not_for_good(engine, monkeypatch):
    from foredraft.engine.launch import grammar_trial

    fields = {"structured_outputs": {"choice": ["out of memory"]}}
    with monkeypatch.context() as patch:
        patch.setattr(grammar_trial, "_try_grammar", lambda *_: psutil.Process().kill())
        engine.hosted.engine.grammar_trials.close()  # so that the next process is forked with the patch
        assert answer(engine, fields).status == 400
    assert answer(engine, fields).status == 200


def test_the_media_of_a_refused_request_are_not_taken_to_be_in_the_engine(engine, monkeypatch):
    """This model takes no images, so a prompt stands in for one that was rendered with an image."""
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    from foredraft.engine.launch.frontend import Serving, current_request

    client = engine.hosted.engine
    forgotten = []
    monkeypatch.setattr(client.renderer, "queue_mm_cache_invalidations", forgotten.extend)
    prompt = {"type": "multimodal", "prompt_token_ids": [10], "mm_hashes": {"image": ["the image"]}}
    grammar = StructuredOutputsParams(json=chain_of_references(15_000))

    async def generate():
        trace = engine.hosted._new_trace(Call(COMPLETIONS), start_trace({}, 1))
        current_request.set(Serving(trace, on_sequence=print))
        await anext(client.generate(prompt, SamplingParams(structured_outputs=grammar), "refused"))

    with pytest.raises(VLLMValidationError, match="too complex"):
        engine.run(generate())
    assert forgotten == ["the image"]


@pytest.mark.parametrize("path", PLAIN_BODIES)
def test_any_value_of_any_field_gets_a_reply_or_a_4xx(engine, path):
    rng = random.Random(0)
    changes = []
    for own in fuzzing.changes_by_field(path).values():
        changes += rng.sample(own, min(len(own), CHANGES_PER_FIELD))
    answers = send_all(engine, path, changes)
    accepted = [change for change, each in zip(changes, answers, strict=True) if each.status == 200]
    assert len(changes) // 5 < len(accepted) < len(changes)

    mixtures = list(fuzzing.mixtures(accepted, MIXTURES, seed=0))
    answers += send_all(engine, path, mixtures)
    tried = zip(changes + mixtures, answers, strict=True)
    assert [(str(change)[:200], each.fault) for change, each in tried if each.fault] == []


# The routes beside chats and completions.


def answer_on(engine, path, change):
    return engine.run(send(engine, path, plain_body(engine, path) | change))


@pytest.mark.parametrize("per_field", [4, pytest.param(350, marks=[pytest.mark.long, pytest.mark.alone])])
@pytest.mark.parametrize("path", OTHER_BODIES)
def test_any_value_of_any_field_of_another_route_gets_a_reply_or_a_4xx_in_its_dialect(
    engine, path, per_field
):
    rng = random.Random(0)
    changes = []
    for own in fuzzing.changes_by_field(path).values():
        for change in rng.sample(own, min(len(own), per_field)):
            changes.append({"stream": rng.random() < 0.5} | change)
    tried = zip(changes, send_all(engine, path, changes), strict=True)
    assert [(str(change)[:200], each.fault) for change, each in tried if each.fault] == []


LONG_TEXT = "a " * 500_001
TOO_LONG = "characters; the limit for this model is 1000000"
STRICT_TOOL = {"name": "a", "strict": True}
OVERFLOWING_FORMAT = {"type": "json_schema", "name": "a", "schema": chain_of_references(15_002)}


def user_says(*parts):
    return [{"role": "user", "content": list(parts)}]


# The route, a change to its plain body, and a part of the message.
REFUSALS = {
    "a long input": (RESPONSES, {"input": LONG_TEXT, "truncation": "auto"}, TOO_LONG),
    "long instructions": (RESPONSES, {"instructions": LONG_TEXT}, TOO_LONG),
    "a long system prompt": (MESSAGES, {"system": [{"type": "text", "text": LONG_TEXT}]}, TOO_LONG),
    "a long result of a tool": (
        COUNT_TOKENS,
        {"messages": user_says({"type": "tool_result", "content": [{"type": "text", "text": LONG_TEXT}]})},
        TOO_LONG,
    ),
    "a long text to tokenize": (TOKENIZE, {"messages": user_says(LONG_TEXT)}, TOO_LONG),
    "no roles to tokenize": (TOKENIZE, {"messages": [{"content": "a"}] * 4096}, "11 validation errors"),
    "no roles in a message": (MESSAGES, {"messages": [{"content": "a"}] * 4096}, "1 validation error"),
    "a negative id": (DETOKENIZE, {"tokens": [1, -1]}, "has the id -1"),
    "an id past the last": (DETOKENIZE, {"tokens": [fuzzing.VOCABULARY]}, "are from 0 to 49215"),
    "too many ids": (DETOKENIZE, {"tokens": [1] * 131_073}, "the limit is 131072"),
    # The engine's client refuses these, once vLLM has begun its stream.
    "biases": (RESPONSES, {"logit_bias": dict.fromkeys(ids(1025), 1)}, "`logit_bias` has 1025 tokens"),
    "top_k": (MESSAGES, {"top_k": 2**70}, "`top_k` has an integer"),
    # A tool parser would read these grammars before the engine's client does.
    "a response's grammar": (
        RESPONSES,
        {"tools": [STRICT_TOOL | {"type": "function"}], "text": {"format": OVERFLOWING_FORMAT}},
        "too complex",
    ),
    "a message's grammar": (
        MESSAGES,
        {"tools": [STRICT_TOOL | {"input_schema": {}}], "output_config": {"format": OVERFLOWING_FORMAT}},
        "too complex",
    ),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_another_route_refuses_with_a_400_in_its_dialect_even_a_stream(engine, refusal):
    path, change, message = REFUSALS[refusal]
    refused = answer_on(engine, path, change | {"stream": True})
    assert (refused.status, refused.fault) == (400, None)
    assert message in refused.content["error"]["message"]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT_TOKENS])
def test_a_request_that_crashes_the_renderer_gets_a_400_as_a_chat_does(engine, monkeypatch, path):
    async def crash(*arguments, **options):
        raise KeyError("a key that the request lacks")

    monkeypatch.setattr(engine.hosted.engine.renderer, "render_chat_async", crash)
    refused = answer_on(engine, path, {})
    assert (refused.status, refused.fault) == (400, None)


LONGER = {
    RESPONSES: {"max_output_tokens": 40, "ignore_eos": True, "temperature": 0},
    MESSAGES: {"max_tokens": 40, "min_tokens": 40, "temperature": 0},
}


@pytest.mark.parametrize("path", LONGER)
def test_an_engines_error_in_the_middle_of_a_stream_is_its_last_event(engine, monkeypatch, path):
    from vllm.exceptions import GenerationError

    client = engine.hosted.engine
    record = client._record_output

    def fail_after_the_first(output, choice, serving):
        if choice.delivered:
            raise GenerationError("It failed midway.")
        record(output, choice, serving)

    monkeypatch.setattr(client, "_record_output", fail_after_the_first)
    failed = answer_on(engine, path, LONGER[path] | {"stream": True})
    assert (failed.status, failed.content[-1]["type"]) == (200, "error")
    assert failed.content[-1]["error"]["message"] == "It failed midway."
    request, *_ = read_trace(engine.traces, failed.trace_id)
    assert (request.attributes["slo"], request.is_error) == ("failed", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LONGER)
def test_the_trace_of_another_route_counts_what_its_reply_does(engine, path, stream):
    reply = answer_on(engine, path, LONGER[path] | {"stream": stream})
    whole = reply.content
    opening = reply.content
    if stream:
        whole = whole[-1]["response"] if path == RESPONSES else whole[-2]
        opening = opening[0]["response" if path == RESPONSES else "message"]
    spans = read_trace(engine.traces, reply.trace_id)
    attributes = spans[0].attributes
    assert attributes["gen_ai.response.id"] == opening["id"]
    assert attributes["gen_ai.usage.input_tokens"] == whole["usage"]["input_tokens"] > 0
    assert attributes["gen_ai.usage.output_tokens"] == whole["usage"]["output_tokens"] == 40
    assert attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert total(spans, "committed") == 40


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LONGER)
def test_a_client_that_leaves_another_route_cancels_its_request(engine, path, stream):
    body = plain_body(engine, path) | LONGER[path] | {"stream": stream}
    has_requests = engine.hosted.engine.output_processor.has_unfinished_requests

    async def leave_a_frozen_engine():
        with frozen(engine.processes()[0]):
            request = asyncio.create_task(send(engine, path, body))
            await until(has_requests)
            request.cancel()
            await until(lambda: not has_requests())

    engine.run(leave_a_frozen_engine())


def test_tokens_come_back_as_their_text_and_are_as_many_as_a_message_counts(engine):
    tokens = engine.run(send(engine, TOKENIZE, {"prompt": "Héllo 😀"})).content["tokens"]
    assert answer_on(engine, DETOKENIZE, {"tokens": tokens}).content == {"prompt": "Héllo 😀"}
    counted = answer_on(engine, COUNT_TOKENS, {}).content["input_tokens"]
    assert counted == answer_on(engine, MESSAGES, {}).content["usage"]["input_tokens"]


# The options of vLLM's app.


async def echo_a_header(request, call_next):
    response = await call_next(request)
    response.headers["x-echo"] = request.headers.get("x-mine", "")
    return response


APP_OPTIONS = {
    "middleware": [f"{__name__}.echo_a_header"],
    "chat_template": "{{ greeting }}",
    "default_chat_template_kwargs": {"greeting": "Hello there"},
    "response_role": "oracle",
    "enable_tokenizer_info_endpoint": True,
    "max_tokenize_tokens": 3,
    "sse_keep_alive_interval": 1,
    "enable_log_requests": True,
}


@pytest.fixture(scope="module")
def configured(engine):
    """A second app on the same engine, with `APP_OPTIONS`, and the names of the options that it reads."""
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state
    from vllm.entrypoints.launchers.app import build_app

    from foredraft.engine.launch.arguments import parse_arguments
    from foredraft.engine.launch.frontend import _guard

    read = set()

    class Arguments(Namespace):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    client = engine.hosted.engine
    arguments = Arguments(**vars(parse_arguments(APP_OPTIONS | {"model": engine.hosted._config.model})))
    app = build_app(arguments, ("generate",), client.model_config)
    _guard(app, client)
    engine.run(init_app_state(client, app.state, arguments, ("generate",)))
    return app, read


async def reply_to(engine, call):
    head, *parts = [part async for part in engine.relay(call)]
    return head, b"".join(parts)


def test_vllms_app_reads_every_option_that_is_said_to_take_effect_in_it(engine, configured, monkeypatch):
    app, read = configured
    monkeypatch.setattr(engine.hosted, "_app", app)
    chat = json.dumps(PLAIN_BODIES[CHAT] | {"stream": True}).encode()
    assert engine.run(reply_to(engine, Call(CHAT, chat)))[0].status == 200
    assert set(TARGET_OPTIONS) - read == {"tool_parser_plugin"}  # which `parse_arguments` imports


def test_the_options_of_vllms_app_change_its_replies(engine, configured, monkeypatch):
    app, _ = configured
    monkeypatch.setattr(engine.hosted, "_app", app)
    head, body = engine.run(reply_to(engine, Call(TOKENIZER_INFO, headers={"x-mine": "seen"})))
    assert (head.headers["x-echo"], json.loads(body)["chat_template"]) == ("seen", "{{ greeting }}")

    chat = answer_on(engine, CHAT, {}).content
    assert (chat["choices"][0]["message"]["role"], chat["usage"]["prompt_tokens"]) == ("oracle", 2)
    assert answer_on(engine, DETOKENIZE, {"tokens": ids(4)}).status == 400
    for path in (RESPONSES, MESSAGES):  # the middleware changes how a stream's bytes arrive
        assert answer_on(engine, path, {"stream": True}).fault is None
        refused = answer_on(engine, path, {"stream": True, "top_k": 2**70})
        assert (refused.status, refused.fault) == (400, None)


def test_a_stream_that_waits_for_the_engine_is_kept_alive(engine, configured, monkeypatch):
    app, _ = configured
    monkeypatch.setattr(engine.hosted, "_app", app)
    call = Call(CHAT, json.dumps(PLAIN_BODIES[CHAT] | {"stream": True}).encode())

    async def wait_for_a_frozen_engine():
        async with aclosing(engine.relay(call)) as parts:
            with frozen(engine.processes()[0]):
                assert (await anext(parts)).status == 200
                assert await anext(parts) == b": keep-alive\n\n"
            return b"".join([part async for part in parts])

    rest = engine.run(wait_for_a_frozen_engine()).replace(b": keep-alive\n\n", b"")
    assert read_events(rest)[-1]["choices"][0]["finish_reason"] == "length"
