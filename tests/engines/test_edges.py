"""Edges that have broken other servers, each in both placements against plain decoding."""

import contextlib
import json
import shutil
from itertools import product

import pytest

from tests.support import language
from tests.support.models import TRAINED, Pair
from tests.support.serving import streamed_text

pytestmark = pytest.mark.engine

PLACEMENTS = ["colocated", "disaggregated"]


def gist(status, reply):
    """All that a reply says, however a stream is cut into chunks."""
    events = reply if isinstance(reply, list) else [reply]
    assert status == 200, reply
    said = {}
    for choice in (choice for event in events for choice in event["choices"]):
        own = said.setdefault(choice["index"], {"text": "", "ids": [], "scores": []})
        own["text"] += (
            choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        )
        own["ids"] += choice.get("token_ids") or []
        scores = choice.get("logprobs") or {}
        own["scores"] += scores.get("token_logprobs") or [
            token["logprob"] for token in scores.get("content") or ()
        ]
        own |= {key: choice[key] for key in ("finish_reason", "stop_reason") if choice.get(key) is not None}
    for own in said.values():
        own["scores"] = pytest.approx([score or 0 for score in own["scores"]], abs=1e-3)
    return said, {key: events[-1]["usage"][key] for key in ("prompt_tokens", "completion_tokens")}


def answers(engine, bodies):
    usual = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
    streamed = {"stream_options": {"include_usage": True}}
    return engine.together(
        engine.post(usual | body | (streamed if body.get("stream") else {})) for body in bodies
    )


@contextlib.contextmanager
def speculating(lab, placement, pair=None, speculation=None, **engine_args):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(lab.engine(placement, pair=pair, speculation=speculation, **engine_args))
        if placement == "disaggregated":
            engine.use(stack.enter_context(lab.drafter(pair, speculation)))
        yield engine


def assert_same(expected, found, bodies):
    for body, theirs, ours in zip(bodies, expected, found, strict=True):
        choices, usage = gist(*ours)
        plain_choices, plain_usage = gist(*theirs)
        for own in choices.values():
            own["scores"] = own["scores"].expected
        assert (choices, usage) == (plain_choices, plain_usage), body


TEXT = language.continued("Aab", 14)[3:]
ID = {letter: ord(letter) - 33 for letter in language.LETTERS}
STOPS = [
    {"prompt": "Aab", "stream": stream, "max_tokens": cap, **stop}
    for stream, cap, at in product((False, True), (3, 5, 12), (2, 3, 4))
    for stop in (
        {"stop_token_ids": [ID[TEXT[at]]]},
        {"stop": [TEXT[at : at + 2]]},
        {
            "stop": [TEXT[at - 1 : at + 1]],
            "stop_token_ids": [ID[TEXT[at + 1]]],
            "include_stop_str_in_output": True,
        },
    )
]
SEEDED = {"temperature": 1.5, "seed": 3}
OPTIONS = [
    {"prompt": "Cab", **options}
    for options in (
        *(
            {**SEEDED, key: value}
            for key, value in {"top_k": 3, "top_p": 0.9, "min_p": 0.01, "n": 3, "logprobs": 2}.items()
        ),
        *({key: 1.9} for key in ("presence_penalty", "frequency_penalty", "repetition_penalty")),
        {"logit_bias": {str(ID["a"]): -100}},
        {"allowed_token_ids": [ID[letter] for letter in "abcde"]},
        {"bad_words": [language.continued("Cab", 5)[-2:]]},
        {"min_tokens": 6, "stop_token_ids": list(ID.values())},
        {"min_tokens": 4, "stop": list(language.LETTERS[:4])},
        {"echo": True, "logprobs": 1},
        {"logprobs": 1, "stream": True, "stop": [language.continued("Cab", 4)[-2:]]},
        {"structured_outputs": {"regex": "[a-j]{3}é€😀[a-j]{2}"}, "max_tokens": 20, "stream": True},
        {"prompt": ["Aab", "Bcd"], "truncate_prompt_tokens": 3},
        {"use_beam_search": True, "n": 2, "max_tokens": 3},
    )
] + [{"messages": [{"role": "user", "content": "Aab"}], "logprobs": True, "top_logprobs": 2, **SEEDED}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With an end token, which a grammar needs."""
    target = shutil.copytree(TRAINED["dflash"].target, tmp_path_factory.mktemp("ending") / "target")
    file = target / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "$"}))
    return Pair(str(target), TRAINED["dflash"].drafter)


@pytest.fixture(scope="module")
def plain(lab, trained):
    with lab.engine("plain", pair=trained) as engine:
        return answers(engine, STOPS + OPTIONS)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_stops_inside_an_accepted_run_and_every_option_mean_what_they_do_in_plain_decoding(
    lab, trained, plain, placement
):
    drafting = {"num_speculative_tokens": 4}
    with speculating(lab, placement, trained, drafting, async_scheduling=placement == "colocated") as engine:
        (run,) = engine.generate(["Aab"], max_tokens=6, temperature=0)
        # So each stop above is inside one run.
        assert (run.acceptance.rounds, run.acceptance.accepted) == (1, 4)
        found = answers(engine, STOPS + OPTIONS)
        assert_same(plain, found, STOPS + OPTIONS)
    said, usage = gist(
        *found[
            STOPS.index({"prompt": "Aab", "stream": False, "max_tokens": 5, "stop_token_ids": [ID[TEXT[2]]]})
        ]
    )
    kept = TEXT[: TEXT.index(TEXT[2]) + 1]
    assert (said[0]["finish_reason"], said[0]["ids"], usage["completion_tokens"]) == (
        "stop",
        [ID[c] for c in kept],
        len(kept),
    )
    assert "é€😀" in streamed_text(found[-4][1])


LONG = [
    {"prompt": [(7 * i * i + n) % 256 for i in range(n)], "max_tokens": 4 if n > 1000 else 12}
    for n in (250, 255, 257, 1020)
]
CROWD = [{"prompt": [(n + i * i) % 256 for i in range(70)], "max_tokens": 60} for n in range(32)]
CRAMPED = {"num_gpu_blocks_override": 40, "max_num_batched_tokens": 256}


@pytest.fixture(scope="module")
def roomy(lab):
    with lab.engine("plain", max_num_batched_tokens=256) as engine:
        return answers(engine, LONG), answers(engine, LONG[-1:]), answers(engine, CROWD)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_short_drafter_a_repeated_prompt_and_a_cramped_cache(lab, tiny, roomy, placement, tmp_path):
    from vllm.v1.metrics.reader import get_metrics_snapshot

    short = shutil.copytree(tiny.drafter, tmp_path / "short")
    config = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
    with speculating(lab, placement, Pair(tiny.target, str(short)), **CRAMPED) as engine:
        assert_same(roomy[0], answers(engine, LONG), LONG)
        answers(engine, LONG[-1:])
        cached = [
            reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            for ((_, reply),) in (roomy[1], answers(engine, LONG[-1:]))
        ]
        assert cached == [992, 992]
        assert_same(roomy[2], answers(engine, CROWD), CROWD)
        assert sum(m.value for m in get_metrics_snapshot() if m.name == "vllm:num_preemptions") > 8
        assert engine.hosted.status().accepted > 500


BAD = [
    {"prompt": ""},
    {"prompt": []},
    {"prompt": [[]]},
    {"prompt": 5},
    {"prompt": "x" * 3_000_000},
    {"prompt": [1] * 1024},
    {"prompt": [256]},
    {"prompt": [-1]},
    {"prompt": [2**70]},
    {"messages": []},
    {"messages": "hello"},
    *(
        {"prompt": "a", key: value}
        for key, value in [
            ("model", "another"),
            ("max_tokens", "many"),
            ("max_tokens", 10**9),
            ("temperature", -1),
            ("seed", 2**64),
            ("n", 10**6),
            ("logprobs", 10**6),
            ("logit_bias", {"256": 1}),
            ("logit_bias", {"-1": 1}),
            ("allowed_token_ids", [256]),
            ("stop", [""]),
            ("structured_outputs", {"regex": "("}),
        ]
    ),
]
ODD = [
    {"top_k": 10**12},
    {"stop_token_ids": [10**6, -5], "min_tokens": 2},
    {"temperature": 1e-300},
    {"repetition_penalty": 1e-300},
    {"vllm_xargs": {"foredraft_resume": [10**9]}},
    {"stop_token_ids": list(range(256)), "min_tokens": 2},
]


def test_bad_input_gets_a_4xx_and_odd_input_harms_no_engine(lab):
    with lab.engine("colocated") as engine:
        for body in (each | {"stream": stream} for each in BAD for stream in (False, True)):
            status, reply = engine.run(engine.post(body))
            assert (status // 100, bool(reply["error"]["message"])) == (4, True), str(body)[:80]
        for body in ODD:
            assert engine.run(engine.post({"prompt": "a", "max_tokens": 4, **body}))[0] in (200, 400), body
        assert [
            r.token_ids for r in engine.generate(lab.prompts, max_tokens=40, temperature=0)
        ] == lab.expected
