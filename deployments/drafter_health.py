"""Tell a drafter's pass that hangs from one that is compiling a kernel, which may take minutes on a GPU."""

import sys
import threading
import time
import traceback

LONGEST_COMPILATION_SECONDS = 30 * 60

_STALLS_BEFORE_HUNG = 2  # targets decode without a slow drafter, so there is no hurry to replace it
# The modules in which a kernel is compiled or tuned on its first use.
_COMPILERS = (
    "triton.compiler",
    "triton.runtime.build",
    "triton.runtime.autotuner",
    "torch._inductor.compile_fx",
    "torch._inductor.async_compile",
    "torch._dynamo.convert_frame",
    "torch.utils.cpp_extension",
    "aiter.jit.utils",
    "flashinfer.jit",
    "numba.core.compiler",
)


class HangDetector:
    """Judges the thread that runs a drafter's passes, each time that the replica's health is checked."""

    def __init__(self, thread: threading.Thread) -> None:
        self._thread = thread
        self._last_seen_compiling = float("-inf")

    def is_hung(self, seconds_in_pass: float, stall_s: float) -> bool:
        """Return whether the current pass has gone on for too long since it began, or last compiled."""
        allowed = _STALLS_BEFORE_HUNG * stall_s
        if seconds_in_pass <= allowed:
            return False
        now = time.monotonic()
        if seconds_in_pass < LONGEST_COMPILATION_SECONDS and self._is_compiling():
            self._last_seen_compiling = now
        return now - self._last_seen_compiling > allowed

    def _is_compiling(self) -> bool:
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is None:
            return False
        modules = [str(each.f_globals.get("__name__")) for each, _line in traceback.walk_stack(frame)]
        return any(module.startswith(_COMPILERS) for module in modules)
