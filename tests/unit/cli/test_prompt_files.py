"""The reader of prompts, on invented records in the layouts of published data sets and of OpenAI's files."""

import gzip
import json

import pytest

from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.prompts import read_prompts

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Name a river."}
REPLY = {"role": "assistant", "content": "The Tagus."}
AGAIN = {"role": "user", "content": "Another."}
CALL = {"id": "c1", "type": "function", "function": {"name": "rivers", "arguments": "{}"}}


def shared(*turns):
    return {"id": "a_0", "conversations": [{"from": name, "value": text} for name, text in turns]}


def batch(route, **body):
    return {"custom_id": "r1", "method": "POST", "url": route, "body": {"model": "m", **body}}


@pytest.fixture
def save(tmp_path):
    def save(*records):
        path = tmp_path / "prompts.jsonl"
        path.write_text("\n".join(map(json.dumps, records)))
        return path

    return save


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (shared(("human", "Name a river."), ("gpt", "The Tagus."), ("human", "Another.")), [ASK]),
        (shared(("system", "Be brief."), ("user", "Name a river."), ("bing", "The Tagus.")), [SYSTEM, ASK]),
        (shared(("chatgpt", "and so on."), ("bard", "Yes."), ("human", " "), ("human", "Another.")), [AGAIN]),
        (shared(("human", "Name a river.")) | {"system": "Be brief."}, [SYSTEM, ASK]),
        (shared(("human", "Half \ud83d")), [{"role": "user", "content": "Half ?"}]),
        ({"conversations": [ASK, REPLY]}, [ASK]),
        ({"turn": 2, "conversation": [ASK | {"toxic": False}, REPLY, AGAIN, REPLY]}, [ASK]),
        ({"prompt": "Another.", "conversations": [ASK]}, [AGAIN]),
    ],
)
def test_a_recorded_conversation_gives_the_users_first_text(save, record, prompt):
    assert read_prompts(save(record)) == [prompt]


@pytest.mark.parametrize("name", ["sharegpt.json", "sharegpt.json.gz", "download"])
def test_conversations_without_a_user_are_left_out_and_counted(tmp_path, capsys, name):
    records = [shared(), shared(("human", "Name a river.")), shared(("gpt", "Yes.")), shared(("human", None))]
    data = json.dumps(records, indent=2).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_prompts(tmp_path / name) == [[ASK]]
    printed = capsys.readouterr()
    assert "left out 3 of 4 conversations" in printed.err
    assert not printed.out


def test_a_table_in_gzip_is_still_a_table(tmp_path):
    path = tmp_path / "prompts.CSV.gz"
    path.write_bytes(gzip.compress(b"id,prompt\n1,Name a river.\n"))
    assert read_prompts(path) == [[ASK]]


@pytest.mark.parametrize(
    ("record", "prompts"),
    [
        (batch("/v1/chat/completions", messages=[SYSTEM, ASK, REPLY]), [[SYSTEM, ASK, REPLY]]),
        (batch("/chat/completions", messages=[ASK]), [[ASK]]),
        (batch("/v1/completions", prompt="Name a river."), [[ASK]]),
        (batch("/v1/completions", prompt=["Name a river.", "Another."]), [[ASK], [AGAIN]]),
        (batch("/v1/responses", input="Name a river.", instructions="Be brief."), [[SYSTEM, ASK]]),
        (batch("/v1/responses", input=[ASK | {"type": "message"}, REPLY, AGAIN]), [[ASK, REPLY, AGAIN]]),
    ],
)
def test_a_batch_request_gives_its_whole_prompt(save, record, prompts):
    assert read_prompts(save(record)) == prompts


def test_the_responses_apis_parts_and_calls_become_a_chats(save):
    parts = [{"type": "input_text", "text": "Which?"}, {"type": "input_image", "image_url": "data:,"}]
    items = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "rivers", "arguments": "{}"},
        {"type": "function_call", "call_id": "c2", "name": "rivers", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Tagus"},
    ]
    chat_parts = [{"type": "text", "text": "Which?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert read_prompts(save(batch("/v1/responses", input=items))) == [
        [
            {"role": "user", "content": chat_parts},
            {"role": "assistant", "content": None, "tool_calls": [CALL, CALL | {"id": "c2"}]},
            {"role": "tool", "tool_call_id": "c1", "content": "Tagus"},
        ]
    ]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"messages": [SYSTEM, ASK, REPLY]}, [SYSTEM, ASK]),
        ({"messages": [ASK, REPLY | {"weight": 0}, AGAIN, REPLY | {"weight": 1}]}, [ASK, REPLY, AGAIN]),
        ({"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}], "tools": []}, [ASK]),
        ({"input": {"messages": [ASK]}, "preferred_output": [REPLY], "non_preferred_output": []}, [ASK]),
        ({"prompt": "Name a river.", "completion": " The Tagus."}, [ASK]),
    ],
)
def test_a_fine_tuning_examples_reply_is_no_part_of_its_prompt(save, record, prompt):
    assert read_prompts(save(record)) == [prompt]


def test_other_messages_go_as_they_are(save):
    named = [ASK | {"name": "ann"}, REPLY, AGAIN]
    path = save({"messages": named}, {"messages": [SYSTEM, REPLY]}, [ASK, REPLY], {"prompt": [ASK, REPLY]})
    assert read_prompts(path) == [named, [SYSTEM, REPLY], [ASK, REPLY], [ASK, REPLY]]


def test_a_reply_that_the_server_is_to_continue_is_kept(save):
    assert read_prompts(save({"messages": [ASK, REPLY]}), keep_replies=True) == [[ASK, REPLY]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([shared(), shared(("gpt", "Yes."))], "holds no prompts: no conversation has text from `human`"),
        ([shared(), {"conversations": "Hi"}], "entry 2 of the array at line 1: expected a conversation as"),
        ({"conversations": ["Hi"]}, "expected a message with `from` and `value`"),
        (batch("/v1/embeddings", input="A river"), 'a `url` of chat completions.*found "/v1/embeddings"'),
        (batch("/v1/completions", prompt=[17, 4]), r"`prompt` as text, found \[17, 4\]"),
        (batch("/v1/chat/completions"), r'a `body` with `messages`.*found \["model"\]'),
        (batch("/v1/responses", input=[{"type": "item_reference"}]), "expected a message, a function call"),
        (
            batch("/v1/responses", input=[ASK | {"content": [{"type": "input_file"}]}]),
            "text or an image's URL",
        ),
        ({"instruction": "Translate.", "input": "A river"}, r"found \['input', 'instruction'\]"),
    ],
)
def test_a_record_that_is_no_prompt_is_refused_with_the_cause(save, record, message):
    with pytest.raises(FileError, match=message):
        read_prompts(save(record))


def test_parquet_is_refused_by_name(tmp_path):
    path = tmp_path / "train.parquet"
    path.write_bytes(b"PAR1\x15\x04\x00PAR1")
    with pytest.raises(FileError, match="is a Parquet file; convert it to JSON Lines"):
        read_prompts(path)
