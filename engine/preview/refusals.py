"""Sort the exceptions that vLLM raises during a check, and put its refusals in the operator's terms.

An exception is one of three things:

- A *refusal*: vLLM rejects the configuration, and would on the real hardware too. That is a problem.
- A *lack*: this machine has no such package, kernel, device or file. The check is skipped.
- A fault in Foredraft's own code. The check has crashed.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

from foredraft.cluster.errors import DeployError, suggest
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.engine.preview import Question

_LACK_TYPES = (ImportError, HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled)
# How vLLM and PyTorch report a missing package, kernel or device without raising ImportError.
_LACK_MESSAGE = re.compile(
    r"ImportError|failed to be inspected|_OpNamespace|underlying op of|meta tensor|dependencies not available"
)
_MODULES_THAT_NEED_A_GPU = ("torch.cuda", "triton")
_ABOUT_A_TOKENIZER = re.compile(r"tokeniz|processor", re.IGNORECASE)

_LIST_OF_VALID_VALUES = re.compile(
    r"(?:Valid (?:values|options) are|Must be one of|Supported architectures):? "
    r"(?:dict_keys)?[(\[]*(?P<values>[^\])]*)"
)
_COMMAND_LINE_FLAG = re.compile(r"(?<![\w-])--(?P<name>[a-z][a-z-]+)")

# Refusals in which vLLM gives no cause or no fix, each with a sentence that has both.
_CLEARER_REASONS = {
    "Consider increasing max_num_batched_tokens or decreasing num_speculative_tokens": (
        "with enable_lora, max_num_batched_tokens must be at least max_num_seqs times one more than the "
        "longest proposal; raise it, or lower max_num_seqs or speculation.num_speculative_tokens"
    ),
    "Adaptive verification is not currently compatible with LoRA": (
        "adaptive verification cannot go with enable_lora, since each row's adapter is chosen before the "
        "proposals are shortened; remove speculation.enable_adaptive_verification"
    ),
}


@contextmanager
def vllm_refusals(question: Question, prefix: str | None = None) -> Iterator[None]:
    """Turn a refusal into `DeployError`, and a lack into `UnreadError`. Our own faults pass through.

    `prefix` opens a refusal's message, in place of the words that name the section and the hardware.
    """
    section = "drafter" if question.spec.is_drafter else "target"
    try:
        yield
    except UnreadError:
        raise
    except DeployError as error:
        if str(error).startswith("engine_args"):
            raise DeployError(f"{section}.{_on_one_line(str(error))}") from None
        raise
    except Exception as error:
        lack = _find_lack(error)
        if lack is not None:
            raise UnreadError(f"this machine lacks what vLLM needs for it: {_explain(lack)}") from None
        if _module_that_raised(error).startswith("foredraft"):
            raise
        if not question.has_tokenizer and _ABOUT_A_TOKENIZER.search(str(error)):
            raise UnreadError("vLLM needs the target's tokenizer for it, which is not here") from None
        prefix = prefix or f"{section}: vLLM refuses this on {question.hardware.name}"
        reason = _with_suggestion(_explain(error), question)
        raise DeployError(f"{prefix}: {_CLEARER_REASONS.get(reason, reason)}") from None


def _find_lack(error: BaseException) -> BaseException | None:
    """Return the first lack among this exception and those that led to it, or None."""
    current: BaseException | None = error
    while current is not None:
        if _is_lack(current):
            return current
        current = _cause_of(current)
    return None


def _cause_of(error: BaseException) -> BaseException | None:
    """Return the exception that a traceback would show before this one."""
    if error.__cause__ is not None:
        return error.__cause__
    return None if error.__suppress_context__ else error.__context__


def _is_lack(error: BaseException) -> bool:
    if isinstance(error, _LACK_TYPES) or _LACK_MESSAGE.search(str(error)):
        return True
    return _module_that_raised(error).startswith(_MODULES_THAT_NEED_A_GPU)


def _module_that_raised(error: BaseException) -> str:
    frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return ""
    return str(frames[-1].f_globals.get("__name__"))


def _explain(error: BaseException) -> str:
    """Return vLLM's reason on one line, with each `--some-flag` spelt as the key `some_flag`."""
    if isinstance(error, pydantic.ValidationError):
        distinct_problems = dict.fromkeys(_pydantic_problems(error))
        text = "; ".join(distinct_problems)
    elif isinstance(error, ValueError | NotImplementedError) and str(error):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    return _COMMAND_LINE_FLAG.sub(lambda flag: flag["name"].replace("-", "_"), _on_one_line(text))


def _pydantic_problems(error: pydantic.ValidationError) -> Iterator[str]:
    """Yield each problem's field and message. Its input is left out, as that may be a whole configuration."""
    for problem in error.errors():
        # A location also holds indices, and the members of unions, such as `literal['a','b']`.
        field_names = [part for part in problem["loc"] if isinstance(part, str) and "[" not in part]
        field = ".".join(field_names)
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
        if problem["type"] == "literal_error":
            valid = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            if valid:
                message = f"cannot be {problem['input']!r}; {suggest(str(problem['input']), valid)}"
        yield f"{field}: {message}" if field else message


def _with_suggestion(reason: str, question: Question) -> str:
    """Return the reason with the nearest valid value in place of vLLM's list of them all, if it has one."""
    listing = _LIST_OF_VALID_VALUES.search(reason)
    if listing is None:
        return reason
    complaint = reason[: listing.start()]
    valid = re.findall(r"[\w.-]+", listing["values"])

    # The refused value is one that the operator gave, or the checkpoint's architecture.
    candidates: list[object] = []
    candidates += question.spec.pool.engine_args.values()
    candidates += question.pair.config.speculation.options.values()
    candidates += re.findall(r"architectures \['(\w+)'", complaint)
    for value in candidates:
        if isinstance(value, str) and value in complaint and value not in valid:
            return f"{complaint.rstrip('. ')}; {suggest(value, valid)}"
    return reason


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
