"""Read and write server-sent events, the format in which the OpenAI API streams a reply.

An event is a line `data: ...` and then an empty line. The data of each is JSON, but the last is `[DONE]`.

The parser is that of httpx2. Its public `EventSource` can only pull from an HTTP response, while our bytes
are pushed to us by Ray, so this module uses the private parser beneath it. It relies on `_SSEParser.decode`
taking text in any pieces, and ending lines only at CR and LF.
"""

import codecs

import msgspec
from httpx2._sse import _SSEParser

DONE_DATA = "[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class EventReader:
    """A reader of one stream of events, which may arrive cut at any byte."""

    def __init__(self) -> None:
        self._decoder = _Utf8Decoder(errors="replace")
        self._parser = _SSEParser()

    def feed(self, piece: bytes) -> list[str]:
        """Take the next bytes of the stream, and return the data of each event that they complete.

        Comments, and events that have no data, are left out.
        """
        text = self._decoder.decode(piece)
        return [event.data for event in self._parser.decode(text) if event.data]


def encode_event(content: object) -> bytes:
    """Return the event whose data is this content as JSON."""
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
