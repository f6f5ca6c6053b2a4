"""Read and write YAML so that a value means to Kubernetes what it meant before.

PyYAML and Kubernetes disagree on bare values. `y` and `1e3` are text only to PyYAML, and `1:30` is a number
only to it. So a value that is passed on is written as it was spelt, and new text is quoted if either would
take it for something else.
"""

import re
from typing import Self

import yaml

_NULL_TAG = "tag:yaml.org,2002:null"
_TEXT_TAG = "tag:yaml.org,2002:str"
# PyYAML quotes whatever it would misread itself. These are the booleans and numbers of other readers.
_MISREAD_IF_BARE = re.compile(
    r"[yn]|[-+]?(0[box][\da-f_]+|(\d[\d_]*\.?[\d_]*|\.\d+)(e[-+]?\d+)?)", re.IGNORECASE
)


class _Spelling(str):
    """A value as it stood in a file. It is text even if the value is a number."""

    tag: str
    style: str | None  # its quotes, if it had any

    @classmethod
    def of(cls, node: yaml.ScalarNode) -> Self:
        spelling = cls(node.value)
        spelling.tag = node.tag
        spelling.style = node.style
        return spelling


class VerbatimLoader(yaml.SafeLoader):
    """A YAML reader that leaves each value as it is spelt, for `dump_verbatim`."""

    def compose_scalar_node(self, anchor: dict[object, yaml.Node]) -> yaml.ScalarNode:
        is_declared_text = self.peek_event().tag == _TEXT_TAG  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        if is_declared_text and not node.style:
            node.style = "'"  # The writer leaves out `!!str`, and quotes say the same.
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        if isinstance(node, yaml.ScalarNode) and node.tag != _NULL_TAG:
            return _Spelling.of(node)
        return super().construct_object(node, deep)


class _Dumper(yaml.SafeDumper):
    def represent_spelling(self, spelling: _Spelling) -> yaml.ScalarNode:
        return self.represent_scalar(spelling.tag, str(spelling), spelling.style)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if "\n" in data:
            return self.represent_scalar(_TEXT_TAG, data, style="|")
        return self.represent_scalar(_TEXT_TAG, data, style="'" if _MISREAD_IF_BARE.fullmatch(data) else None)


_Dumper.add_representer(_Spelling, _Dumper.represent_spelling)
_Dumper.add_representer(str, _Dumper.represent_str)


def dump_verbatim(documents: list[object]) -> str:
    """Return these documents as YAML. They may mix what `VerbatimLoader` has read with plain values."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)
