"""Refuse a sequence that vLLM's API accepts, but on which its engine would stop.

The engine core decodes a request on a thread that no error handler guards, and a worker copies the request's
options into buffers of fixed size and type. An exception in either place ends every request of the replica.

Relies on `SamplingParams` checking itself again when it is decoded, and on the limits that are imported here
being those of the worker's buffers.
"""

from collections.abc import Collection

import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu.sample.logit_bias import (
    MAX_NUM_ALLOWED_TOKEN_IDS,
    MAX_NUM_LOGIT_BIAS_TOKENS,
    MAX_NUM_STOP_TOKEN_IDS,
)

_LARGEST_SEED = int(np.iinfo(np.int64).max)
# A logit that is multiplied or divided by this, and then by the lowest temperature, is still a float32.
_STRONGEST_REPETITION_PENALTY = 1e30
_TRANSFER_KEYS = ("kv_transfer_params", "ec_transfer_params")
_REQUEST_FIELDS = {"extra_args": "vllm_xargs"}  # those that have another name among the sampling parameters

_ENCODER = MsgpackEncoder()
_DECODER = MsgpackDecoder(SamplingParams)


def refusal(field: str, problem: str) -> VLLMValidationError:
    """Return the error that vLLM answers with a 400, whose `param` is `field`."""
    return VLLMValidationError(f"`{field}` {problem}", parameter=field)


def check_sequence(request: EngineCoreRequest, choices: int) -> None:
    """Raise `VLLMValidationError` unless the engine can run the first of a request's `choices` and the rest.

    vLLM has by now added the model's own end tokens to the request's.
    """
    params = request.sampling_params
    assert params is not None
    _check_sampler_buffers(params)
    _check_seed(params.seed, choices)
    _check_repetition_penalty(params.repetition_penalty)
    _check_transfer_params(params)
    _check_delivery(params)
    _check_encodable("chat_template_kwargs", request.reasoning_parser_kwargs)
    if request.prompt_embeds is not None and not request.prompt_embeds.isfinite().all():
        raise refusal("prompt_embeds", "holds NaN or infinity; send finite numbers.")


def _check_sampler_buffers(params: SamplingParams) -> None:
    _check_count("allowed_token_ids", params.allowed_token_ids, MAX_NUM_ALLOWED_TOKEN_IDS)
    _check_count("logit_bias", params.logit_bias, MAX_NUM_LOGIT_BIAS_TOKENS)
    stop_tokens = len(params.all_stop_token_ids)
    if params.min_tokens and stop_tokens > MAX_NUM_STOP_TOKEN_IDS:
        raise refusal(
            "stop_token_ids",
            f"has {stop_tokens} tokens, with the model's own end tokens; "
            f"beside `min_tokens`, the limit is {MAX_NUM_STOP_TOKEN_IDS}.",
        )


def _check_count(field: str, tokens: Collection[int] | None, most: int) -> None:
    if tokens is not None and len(tokens) > most:
        raise refusal(field, f"has {len(tokens)} tokens; the limit is {most}.")


def _check_seed(seed: int | None, choices: int) -> None:
    """Each choice takes the seed after that of the one before it."""
    largest = _LARGEST_SEED - (choices - 1)
    if seed is not None and seed > largest:
        raise refusal("seed", f"is {seed}; with n={choices}, the limit is {largest}.")


def _check_repetition_penalty(penalty: float) -> None:
    """Refuse a penalty that would turn logits into NaN, from which a GPU's sampler may draw no token."""
    most = _STRONGEST_REPETITION_PENALTY
    least = 1 / most
    if not least <= penalty <= most:
        raise refusal("repetition_penalty", f"is {penalty:g}; it must be from {least:g} to {most:g}.")


def _check_transfer_params(params: SamplingParams) -> None:
    """Refuse what the front end and the scheduler would read from these without checking it."""
    extra_args = params.extra_args or {}
    for key in _TRANSFER_KEYS:
        value = extra_args.get(key)
        if value and not isinstance(value, dict):
            raise refusal("vllm_xargs", f"cannot hold `{key}`; send that as an object, in its own field.")


def _check_delivery(params: SamplingParams) -> None:
    """Encode and decode the parameters, as their way to the engine core will."""
    try:
        encoded = _ENCODER.encode(params)
    except OverflowError:
        for name in params.__struct_fields__:
            _check_encodable(_REQUEST_FIELDS.get(name, name), getattr(params, name))
        raise
    try:
        _DECODER.decode(encoded)
    except VLLMValidationError as error:
        if error.parameter != "stop_token_ids":
            raise
        raise refusal("stop_token_ids", f"counts the model's own end tokens too. {error.args[0]}") from None


def _check_encodable(field: str, value: object) -> None:
    try:
        _ENCODER.encode(value)
    except OverflowError:
        raise refusal(field, "has an integer that needs more than 64 bits; send a smaller one.") from None
