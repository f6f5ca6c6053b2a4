"""The reader of server-sent events. These also hold the library's private parser to what we rely on."""

import json

import pytest

from foredraft.deployments.events import EventReader, encode_event

STREAM = 'data: {"text": "你好"}\n\n: a comment\n\nevent: ping\n\ndata:tight\r\n\r\ndata: [DONE]\n\n'.encode()


@pytest.mark.parametrize("size", [1, 2, 7, len(STREAM)])
def test_a_stream_reads_the_same_however_it_is_cut(size):
    reader = EventReader()
    events = []
    for start in range(0, len(STREAM), size):
        events += reader.feed(STREAM[start : start + size])
    assert events == ['{"text": "你好"}', "tight", "[DONE]"]


def test_an_event_is_held_until_its_empty_line():
    reader = EventReader()
    assert reader.feed(b"data: 1\n") == []
    assert reader.feed(b"\ndata: 2") == ["1"]


@pytest.mark.parametrize("text", ["a\u2028b\u2029c\x85d", "a\n\ndata: b", "x" * 5_000_000], ids=len)
def test_any_text_comes_back_from_its_event(text):
    (data,) = EventReader().feed(encode_event({"text": text}))
    assert json.loads(data) == {"text": text}
