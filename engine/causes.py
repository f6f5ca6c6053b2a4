"""What an exception says of a failed start: its cause in words, and whether another try could succeed.

Types are matched by name, since this runs in processes that must not import PyTorch or the hub's library.
"""

import enum
import re
from dataclasses import dataclass

from foredraft.cluster.errors import DeployError, PassingError


class Outlook(enum.StrEnum):
    """Whether a cause may pass."""

    PASSING = "passing"  # it may, or nothing says that it cannot
    HUB_AWAY = "hub away"  # it passes when the hub is back
    OUT_OF_GPU_MEMORY = "out of GPU memory"  # it may pass only if another replica shares the GPU
    LASTING = "lasting"  # the same config on the same node would fail again


@dataclass(frozen=True)
class Cause:
    """Why a replica could not start."""

    text: str
    outlook: Outlook


VANISHED = "ended without an error of its own, so it crashed or was killed, most likely for lack of memory"

# Each of these is looked for in the `Type: message` of an exception and of those that led to it.
_NOT_ON_THE_HUB = re.compile(
    r"GatedRepoError|RepositoryNotFoundError|RevisionNotFoundError|DisabledRepoError|OfflineModeIsEnabled"
)
_HUB_AWAY = re.compile(
    r"HfHubHTTPError|LocalEntryNotFoundError|IncompleteSnapshotError|XetDownloadError|CAS service error"
    r"|(Connect|Read|Write|Pool)Timeout|(Connect|Read|Proxy|RemoteProtocol)Error|Consistency check failed"
    r"|the hub is unreachable|the Hugging Face hub answered (408|429|5\d\d)|couldn't connect to"
)
# vLLM raises these as `ValueError` or `AssertionError`, although memory is freed and ports are given up.
_IN_USE = re.compile(
    r"Free memory on device|Available memory on node|Error in memory profiling|already in use|EADDRINUSE"
)
_RANK_HAS_GONE = re.compile(
    r"WorkerProc initialization failed|Connection (closed|reset) by peer|remote process exited"
)
_OUT_OF_GPU_MEMORY = re.compile(r"OutOfMemoryError|(CUDA|HIP) out of memory")
_WRONG_SHAPE = re.compile(
    r"size mismatch|must match the size|shapes cannot be multiplied|exceeds dimension size"
)
# What Python and vLLM raise for an option or a checkpoint that they cannot take.
_LASTING_TYPES = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    AssertionError,
    NotImplementedError,
    ImportError,
)


def cause_of(error: BaseException) -> Cause:
    """Return the cause that an exception gives."""
    history = "\n".join(_with_type(each) for each in _chain(error))
    text = str(error) if isinstance(error, DeployError) else _with_type(error)
    if _NOT_ON_THE_HUB.search(history):
        return Cause(text, Outlook.LASTING)
    if is_about_an_absent_hub(history):
        return Cause(text, Outlook.HUB_AWAY)
    if isinstance(error, PassingError) or _IN_USE.search(history):
        return Cause(text, Outlook.PASSING)
    if _RANK_HAS_GONE.search(history):  # a rank that raises has given its own cause before any other
        return Cause(f"the process of one of its ranks {VANISHED}", Outlook.PASSING)
    if _OUT_OF_GPU_MEMORY.search(history):
        return Cause(text, Outlook.OUT_OF_GPU_MEMORY)
    if isinstance(error, _LASTING_TYPES) or _WRONG_SHAPE.search(history):
        return Cause(text, Outlook.LASTING)
    return Cause(text, Outlook.PASSING)


def is_about_an_absent_hub(message: str) -> bool:
    """Return whether a message tells of a hub that gave no answer, or of a download that broke."""
    return _HUB_AWAY.search(message) is not None


def _chain(error: BaseException) -> list[BaseException]:
    """Return an exception and all that led to it, including those that a traceback would leave out."""
    chain: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in chain:
        chain.append(current)
        current = current.__cause__ or current.__context__
    return chain


def _with_type(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
