"""Refuse text that is far too long, before a tokenizer spends seconds on it.

vLLM tokenizes a replica's prompts on one thread, and `bad_words` on its event loop, at a few megabytes a
second. It counts the tokens only afterwards.
"""

from collections.abc import Mapping

import msgspec
from vllm import envs
from vllm.tokenizers import TokenizerLike

from foredraft.engine.launch.sequence_checks import refusal

_CHARACTERS_PER_TOKEN = 16  # four times that of prose
_ALWAYS_ALLOWED_CHARACTERS = 1_000_000  # so that a short context can still truncate a long prompt
_TEMPLATE_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs")
_TEXT_PART_KEYS = ("text", "refusal", "thinking")


def check_text_lengths(fields: Mapping[str, object], context_tokens: int, tokenizer: TokenizerLike) -> None:
    """Raise `VLLMValidationError` if a request's JSON fields hold too much text for this model."""
    most = max(_CHARACTERS_PER_TOKEN * context_tokens, _ALWAYS_ALLOWED_CHARACTERS)
    _check_prompts(fields.get("prompt"), most)
    _check_length("suffix", sum(map(len, _texts(fields.get("suffix")))), most)
    _check_length("messages", _chat_characters(fields.get("messages")), most)
    for name in _TEMPLATE_FIELDS:
        if fields.get(name):
            _check_length(name, len(msgspec.json.encode(fields[name])), most)

    bad_word_characters = sum(map(len, set(_texts(fields.get("bad_words")))))
    if bad_word_characters:
        most_in_bad_words = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS * tokenizer.max_chars_per_token
        _check_length("bad_words", bad_word_characters, most_in_bad_words)


def _check_prompts(given: object, most: int) -> None:
    """Check each prompt of the field, which may be a text, a list of token ids, or a list of either."""
    prompts = [given]
    if isinstance(given, list) and given and not isinstance(given[0], int):
        prompts = given
    for prompt in prompts:
        if isinstance(prompt, str):
            _check_length("prompt", len(prompt), most)
        elif isinstance(prompt, list) and len(prompt) > most:
            raise refusal("prompt", f"has {len(prompt)} token ids; the limit for this model is {most}.")


def _check_length(field: str, characters: int, most: int) -> None:
    if characters > most:
        raise refusal(field, f"has {characters} characters; the limit for this model is {most}.")


def _texts(value: object) -> list[str]:
    """Return the texts of a field that holds one or a list of them. A list of token ids has none."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [item for item in value if isinstance(item, str)]
    return []


def _chat_characters(messages: object) -> int:
    """Return about how much text a template makes of these messages. Their media do not count."""
    if not isinstance(messages, list):
        return 0
    characters = 0
    for message in messages:
        if not isinstance(message, dict):
            continue
        for name, value in message.items():
            if name == "content" and isinstance(value, list):
                characters += sum(map(_part_characters, value))
            elif isinstance(value, str):
                characters += len(value)
            else:
                characters += len(msgspec.json.encode(value))
    return characters


def _part_characters(part: object) -> int:
    if isinstance(part, str):
        return len(part)
    if not isinstance(part, dict):
        return 0
    return sum(len(text) for name in _TEXT_PART_KEYS for text in _texts(part.get(name)))
