"""OpenAI's and Anthropic's own SDKs, through the gateway."""

import anthropic
import httpx
import openai
import pytest

from tests.support.models import SMALL_TARGET
from tests.support.serving import read_trace, total

pytestmark = [pytest.mark.engine, pytest.mark.alone]

APP = "suffix"
QUESTION = [{"role": "user", "content": "Count from one to twenty."}]
TOKENS = 6
RESPONSE = {"model": SMALL_TARGET, "input": QUESTION, "max_output_tokens": TOKENS, "temperature": 0}
MESSAGE = {
    "model": SMALL_TARGET,
    "messages": QUESTION,
    "max_tokens": TOKENS,
    "extra_body": {"temperature": 0},
}


@pytest.fixture
def responses(openai_client):
    return openai_client(APP).responses


@pytest.fixture
def messages(cluster):
    return anthropic.Anthropic(base_url=f"{cluster.url}/{APP}", api_key="unused", max_retries=0).messages


@pytest.fixture(scope="module")
def chat(cluster):
    """The chat completion of the question, which every other API must agree with."""
    body = {"messages": QUESTION, "max_tokens": TOKENS, "temperature": 0}
    reply = httpx.post(f"{cluster.url}/{APP}/v1/chat/completions", json=body, timeout=60)
    return openai.types.chat.ChatCompletion.model_validate(reply.json())


def assert_is_traced(cluster, headers, chat):
    spans = read_trace(cluster.folder / "traces", headers["x-trace-id"])
    attributes = spans[0].attributes
    assert attributes["gen_ai.operation.name"] == "chat"
    assert attributes["gen_ai.usage.input_tokens"] == chat.usage.prompt_tokens
    assert attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert total(spans, "committed") == TOKENS


def test_a_response_says_what_a_chat_does_and_is_traced(cluster, responses, chat):
    reply = responses.with_raw_response.create(**RESPONSE, store=True)
    response = reply.parse()
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, TOKENS)
    assert_is_traced(cluster, reply.headers, chat)


def test_a_response_streams_to_its_end(responses):
    only_yes = {"structured_outputs": {"choice": ["Yes"]}}
    with responses.stream(**RESPONSE, extra_body=only_yes) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Yes"
    assert (response.status, response.output_text) == ("completed", "Yes")


def test_a_streamed_response_that_runs_out_of_tokens_says_so(responses, chat):
    *_, last = responses.create(**RESPONSE, stream=True)
    assert last.type == "response.incomplete"
    assert last.response.output_text == chat.choices[0].message.content


@pytest.mark.parametrize(
    "state", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}, {"background": True}], ids=str
)
def test_a_response_that_needs_state_is_refused(responses, state):
    with pytest.raises(openai.BadRequestError, match="needs a stored response") as caught:
        responses.create(**RESPONSE, **state)
    assert caught.value.param in state


def test_an_earlier_response_can_be_neither_read_nor_cancelled(responses):
    for ask in (responses.retrieve, responses.cancel):
        with pytest.raises(openai.BadRequestError):
            ask("resp_1")


def test_a_stream_that_the_target_refuses_raises_its_status_in_each_sdk(responses, messages):
    too_large = {"stream": True, "extra_body": {"temperature": 1, "top_k": 2**70}}
    with pytest.raises(openai.BadRequestError, match="`top_k`"):
        responses.create(**RESPONSE | too_large)
    with pytest.raises(anthropic.BadRequestError, match="`top_k`"):
        messages.create(**MESSAGE | too_large)


def test_a_message_says_what_a_chat_does_and_is_traced(cluster, messages, chat):
    reply = messages.with_raw_response.create(**MESSAGE)
    message = reply.parse()
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert_is_traced(cluster, reply.headers, chat)


def test_a_message_streams_to_its_end(cluster, messages, chat):
    with messages.stream(**MESSAGE) as stream:
        text = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert text == chat.choices[0].message.content
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", TOKENS)
    assert_is_traced(cluster, stream.response.headers, chat)


def test_a_messages_tokens_are_counted(messages, chat):
    count = messages.count_tokens(model=SMALL_TARGET, messages=QUESTION)
    assert count.input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize(
    ("change", "raised", "kind"),
    [
        ({"model": "another"}, anthropic.NotFoundError, "not_found_error"),
        ({"messages": [{"content": "Hi"}]}, anthropic.BadRequestError, "invalid_request_error"),
        ({"messages": QUESTION * 4097}, anthropic.BadRequestError, "invalid_request_error"),
    ],
    ids=["by vLLM", "by the screen", "by the gateway"],
)
def test_a_refusal_has_anthropics_shape(messages, change, raised, kind):
    with pytest.raises(raised) as caught:
        messages.count_tokens(**{"model": SMALL_TARGET, "messages": QUESTION} | change)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_text_comes_back_from_its_tokens(cluster):
    def post(path, **body):
        return httpx.post(f"{cluster.url}/{APP}{path}", json=body, timeout=60)

    tokens = post("/tokenize", prompt="Héllo 😀").json()["tokens"]
    assert post("/detokenize", tokens=tokens).json() == {"prompt": "Héllo 😀"}
    assert post("/detokenize", tokens=[2**40]).json()["error"]["param"] == "tokens"
