"""Count what a JSON text holds without decoding it.

Decoding makes a Python object of each value, and 32 MB of empty lists would hold an event loop for seconds.
Counting takes a few passes over the bytes, all in C.
"""

_ALL_BUT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[{,')


def holds_more_than(text: bytes, most_objects: int, most_items: int) -> bool:
    """Return whether a JSON text is past either limit.

    Objects are strings, lists and mappings, which are slow to make. Items are the entries of lists and
    mappings, and so include numbers.
    """
    if len(text) <= min(most_objects, most_items):
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = unescaped.translate(None, delete=_ALL_BUT_PUNCTUATION)
    strings = punctuation.count(b'"') // 2
    if strings > most_objects:
        return True
    outside_strings = b"".join(punctuation.split(b'"')[::2])
    commas = outside_strings.count(b",")
    collections = len(outside_strings) - commas
    return strings + collections > most_objects or commas >= most_items
