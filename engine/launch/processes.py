"""The processes of a running engine: what they are doing, and how to be rid of them.

Relies on the engine client's manager listing the engine cores as `processes`, with the ranks below them.
"""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import psutil

from foredraft.cluster.policies.stall import Activity

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core_client import MPClient

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_BUSY_SHARE_OF_A_CORE = 0.1
_LEAST_MEMORY_CHANGE_BYTES = 1 << 20


def engine_core_pids(engine: "AsyncLLM") -> list[int]:
    """Return the ids of the engine cores' processes. There are none if vLLM runs them as Ray actors."""
    manager = cast("MPClient", engine.engine_core).resources.engine_manager
    return [process.pid for process in getattr(manager, "processes", ())]


@dataclass(frozen=True)
class _Usage:
    """What one process has used so far."""

    cpu_seconds: float
    children_cpu_seconds: float  # of those that have ended
    memory_bytes: int
    is_stopped: bool


class EngineProcesses:
    """The engine cores with the given ids, their ranks, and whatever those go on to start."""

    def __init__(self, core_pids: Iterable[int], on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        # The ranks are listed now, since one whose core has died can no longer be found below it.
        self._own = _with_descendants([psutil.Process(pid) for pid in core_pids])
        self._usage: dict[psutil.Process, _Usage] = {}
        self._read_at = 0.0

    def activity(self) -> Activity:
        """Return what the processes have done since the last call, or since `forget_usage`."""
        earlier = self._usage
        seconds = time.monotonic() - self._read_at
        self._usage = self._read_usage()
        self._read_at = time.monotonic()
        if any(usage.is_stopped for usage in self._usage.values()):
            return Activity.HALTED
        if not earlier:
            return Activity.QUIET
        for process, usage in self._usage.items():
            if process not in earlier or self._has_worked(process, earlier[process], usage, seconds):
                return Activity.WORKING
        return Activity.QUIET

    def forget_usage(self) -> None:
        """Let nothing that the processes have done so far count as a sign of work."""
        self._usage = {}

    def kill(self) -> None:
        """Kill every process that is left. No other signal ends one that is stopped."""
        for process in _with_descendants(self._own):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _has_worked(self, process: psutil.Process, before: _Usage, after: _Usage, seconds: float) -> bool:
        """Return whether a process shows signs of computing, compiling or loading.

        A rank that hangs on a GPU, or in a collective, spins a CPU. So on a GPU, the CPU time that counts is
        that of the processes that the engine has started since, which are compilers. A compiler or a loader
        inside a rank shows by the memory that it takes and frees.
        """
        if abs(after.memory_bytes - before.memory_bytes) >= _LEAST_MEMORY_CHANGE_BYTES:
            return True
        cpu_seconds = after.children_cpu_seconds - before.children_cpu_seconds
        if self._on_cpu or process not in self._own:
            cpu_seconds += after.cpu_seconds - before.cpu_seconds
        return cpu_seconds >= _BUSY_SHARE_OF_A_CORE * seconds

    def _read_usage(self) -> dict[psutil.Process, _Usage]:
        by_process = {}
        for process in _with_descendants(self._own):
            with contextlib.suppress(psutil.NoSuchProcess), process.oneshot():
                times = process.cpu_times()
                by_process[process] = _Usage(
                    cpu_seconds=times.user + times.system,
                    children_cpu_seconds=times.children_user + times.children_system,
                    memory_bytes=process.memory_info().rss,
                    is_stopped=process.status() in _STOPPED,
                )
        return by_process


def _with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return those of the processes that still exist, and all below them. Parents should come first."""
    found: list[psutil.Process] = []
    for process in processes:
        if process not in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process, *process.children(recursive=True)]
    return found
