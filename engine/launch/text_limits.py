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
_CONVERSATION_FIELDS = ("messages", "input", "previous_input_messages", "system", "instructions")
_PART_LISTS = ("content", "output")  # the keys under which a message may have a list of parts
_TEXT_PART_KEYS = ("text", "refusal", "thinking")
_TOOL_PART_KEYS = ("name", "id", "tool_use_id", "input", "tool")  # of Anthropic's parts that concern tools


def check_text_lengths(fields: Mapping[str, object], context_tokens: int, tokenizer: TokenizerLike) -> None:
    """Raise `VLLMValidationError` if a request's JSON fields hold too much text for this model."""
    most = max(_CHARACTERS_PER_TOKEN * context_tokens, _ALWAYS_ALLOWED_CHARACTERS)
    _check_prompts(fields.get("prompt"), most)
    _check_length("suffix", sum(map(len, _texts(fields.get("suffix")))), most)
    for name in _CONVERSATION_FIELDS:
        _check_length(name, _chat_characters(fields.get(name)), most)
    for name in _TEMPLATE_FIELDS:
        if fields.get(name):
            _check_length(name, len(msgspec.json.encode(fields[name])), most)

    bad_word_characters = sum(map(len, set(_texts(fields.get("bad_words")))))
    if bad_word_characters:
        most_in_bad_words = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS * tokenizer.max_chars_per_token
        _check_length("bad_words", bad_word_characters, most_in_bad_words)


def check_token_ids(tokens: object, most: int | None, largest_id: int) -> None:
    """Raise `VLLMValidationError` if there are too many ids to detokenize, or one that the model lacks.

    vLLM counts them only once it has validated and decoded them all. A tokenizer skips an id that it does
    not know, or raises. What is no list of integers is left for validation to refuse.
    """
    if not isinstance(tokens, list):
        return
    if most is not None and len(tokens) > most:
        raise refusal("tokens", f"has {len(tokens)} token ids; the limit is {most}.")
    for token in tokens:
        if isinstance(token, int) and not 0 <= token <= largest_id:
            raise refusal("tokens", f"has the id {token}; this model's are from 0 to {largest_id}.")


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
    """Return about how much text a template makes of messages, or of a text. Media do not count."""
    if isinstance(messages, str):
        return len(messages)
    if not isinstance(messages, list):
        return 0
    characters = 0
    for message in messages:
        if not isinstance(message, dict):
            continue
        for name, value in message.items():
            if name in _PART_LISTS and isinstance(value, list):
                characters += sum(map(_part_characters, value))
            else:
                characters += _characters(value)
    return characters


def _part_characters(part: object) -> int:
    if isinstance(part, str):
        return len(part)
    if not isinstance(part, dict):
        return 0
    characters = sum(len(text) for name in _TEXT_PART_KEYS for text in _texts(part.get(name)))
    characters += sum(_characters(part[name]) for name in _TOOL_PART_KEYS if name in part)
    result = part.get("content")  # of a tool, in Anthropic's API
    results = result if isinstance(result, list) else [result]
    return characters + sum(map(_part_characters, results))


def _characters(value: object) -> int:
    return len(value) if isinstance(value, str) else len(msgspec.json.encode(value))
