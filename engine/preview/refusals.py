"""Tell vLLM's refusal of a configuration from what this machine lacks, and from a fault of our own."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

from foredraft.cluster.errors import DeployError, suggest
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.engine.preview import Question

# How vLLM and PyTorch report a missing package, kernel or device without raising ImportError.
_LACKS = re.compile(
    r"ImportError|failed to be inspected|_OpNamespace|underlying op of|meta tensor|dependencies not available"
)
_LOADS_A_TOKENIZER = re.compile(r"tokeniz|processor", re.IGNORECASE)
_LACKING_MODULES = ("torch.cuda", "triton")
_NO_ACCESS = (HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled)
_LISTING = re.compile(
    r"(Valid (?:values|options) are|Must be one of|Supported architectures):? (?:dict_keys)?[(\[]*([^\])]*)"
)
_OPTION_IN_TEXT = re.compile(r"(?<![\w-])--([a-z][a-z-]+)")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _raised_in(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return str(frames[-1].f_globals.get("__name__")) if frames else ""


def _is_lack(error: BaseException) -> bool:
    if isinstance(error, (ImportError, *_NO_ACCESS)) or _LACKS.search(str(error)):
        return True
    return _raised_in(error).startswith(_LACKING_MODULES)


def _pydantic_problems(error: pydantic.ValidationError) -> Iterator[str]:
    """Without their inputs, which may be a whole configuration."""
    for problem in error.errors():
        place = ".".join(part for part in problem["loc"] if isinstance(part, str) and "[" not in part)
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
        if problem["type"] == "literal_error":
            valid = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            if valid:
                message = f"cannot be {problem['input']!r}; {suggest(str(problem['input']), valid)}"
        yield f"{place}: {message}" if place else message


def explain(error: BaseException) -> str:
    """vLLM's reason on one line, with its flags spelt as our keys."""
    if isinstance(error, pydantic.ValidationError):
        text = "; ".join(dict.fromkeys(_pydantic_problems(error)))
    elif isinstance(error, ValueError | NotImplementedError) and str(error):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    return _OPTION_IN_TEXT.sub(lambda flag: flag[1].replace("-", "_"), " ".join(text.split()))


def _with_suggestion(reason: str, question: Question) -> str:
    """Where vLLM refuses a value and lists every valid one, the nearest takes the list's place."""
    listing = _LISTING.search(reason)
    if listing is None:
        return reason
    before, valid = reason[: listing.start()], re.findall(r"[\w.-]+", listing[2])
    config = question.pair.config
    given = (*question.spec.pool.engine_args.values(), *config.speculation.options.values())
    refused = (*given, *re.findall(r"architectures \['(\w+)'", before))
    wrong = [value for value in refused if isinstance(value, str) and value in before and value not in valid]
    return f"{before.rstrip('. ')}; {suggest(wrong[0], valid)}" if wrong else reason


@contextmanager
def vllm_refusals(question: Question, prefix: str | None = None) -> Iterator[None]:
    """Raise `DeployError` for a refusal, and `UnreadError` for a lack. Our own faults pass through."""
    section = "drafter" if question.spec.is_drafter else "target"
    try:
        yield
    except UnreadError:
        raise
    except DeployError as error:
        if str(error).startswith("engine_args"):
            raise DeployError(f"{section}.{' '.join(str(error).split())}") from None
        raise
    except Exception as error:
        if lack := next(filter(_is_lack, _chain(error)), None):
            raise UnreadError(f"this machine lacks what vLLM needs for it: {explain(lack)}") from None
        if _raised_in(error).startswith("foredraft"):
            raise
        if not question.has_tokenizer and _LOADS_A_TOKENIZER.search(str(error)):
            raise UnreadError("vLLM needs the target's tokenizer for it, which is not here") from None
        prefix = prefix or f"{section}: vLLM refuses this on {question.hardware.name}"
        raise DeployError(f"{prefix}: {_with_suggestion(explain(error), question)}") from None
