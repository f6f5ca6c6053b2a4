"""What routing reads of a request, in any of the APIs: its prompt, and the limit on its output."""

import math
from collections.abc import Collection, Mapping

import msgspec

_MOST_MEDIA_BYTES = 4096  # media are long in characters and not in tokens, so they count for little
_MOST_OUTPUT_TOKENS = 1 << 30


def prompt_parts(request: Mapping[str, object]) -> list[str | tuple[int, ...]]:
    """Return a request's messages or prompts as texts, or its token ids, for matching prefixes."""
    prompt = request.get("messages") or request.get("prompt") or request.get("input") or []
    items: list[object] = prompt if isinstance(prompt, list) else [prompt]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        token_ids = tuple(token for token in items if isinstance(token, int))
        return [token_ids]
    instructions = request.get("system") or request.get("instructions")  # the other APIs' system message
    if instructions:
        items = [instructions, *items]
    return [_text_of(item) for item in items]


def _text_of(item: object) -> str:
    """Return the text of a message or a prompt. Anything else is represented by the start of its JSON."""
    content = item.get("content") if isinstance(item, dict) else item
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and isinstance(content[0], dict):
        return "".join([_text_of_block(block) for block in content])
    return _start_of_json(content if content is not None else item)


def _text_of_block(block: object) -> str:
    text = block.get("text") if isinstance(block, dict) else None
    return text if isinstance(text, str) else _start_of_json(block)


def _start_of_json(content: object) -> str:
    return msgspec.json.encode(content)[:_MOST_MEDIA_BYTES].decode("latin-1")


def output_limit(request: Mapping[str, object]) -> float:
    """Return a request's limit on its output, which is infinite if it has no valid one."""
    limit = (
        request.get("max_completion_tokens") or request.get("max_tokens") or request.get("max_output_tokens")
    )
    if not isinstance(limit, int):
        return math.inf
    return min(max(limit, 1), _MOST_OUTPUT_TOKENS)


def cache_scope(request: Mapping[str, object], base_names: Collection[str]) -> str:
    """Return what two requests must have in common to share a cached prefix: their salt and their adapter."""
    model = request.get("model")
    adapter = model if isinstance(model, str) and model not in base_names else ""
    return f"{adapter} {request.get('cache_salt')}"
