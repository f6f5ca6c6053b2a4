"""A small process beside a replica, which kills it if it freezes, and its engine if it dies.

Serve finds a frozen replica unhealthy, but then gives it all of `limits.drain_s` to stop, which it cannot.
Its GPUs would be held for that long. Only another process can end one that is stopped or holds Python's lock.

The replica writes a beat to a pipe. Its engine's processes are those of its process group.
"""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import psutil

FROZEN_SECONDS = 150.0  # longer than Serve takes to find the replica unhealthy, so never before that

_BEATS_BEFORE_FROZEN = 75
_EXIT_BEATS = 2  # for which a replica's processes may clean up after it
_PIPE_BYTES = 1 << 16


class Watchdog:
    """The replica's end of its watchdog.

    Until `start_beating` the replica counts as frozen only while it is stopped, as loading blocks its loop.
    """

    def __init__(self, frozen_seconds: float = FROZEN_SECONDS) -> None:
        self._period = frozen_seconds / _BEATS_BEFORE_FROZEN
        if os.getpgrp() != os.getpid():  # Ray gives each worker a group of its own, unless told not to
            os.setpgrp()
        reading_end, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        # It is run as a script, which spares it the import of the package.
        command = [sys.executable, "-P", __file__, str(os.getpid()), str(self._period)]
        subprocess.run(command, stdin=reading_end, check=True)
        os.close(reading_end)

    def start_beating(self) -> None:
        """Show from now on that the running event loop turns."""
        with contextlib.suppress(OSError):  # the watchdog has itself been stopped or killed
            os.write(self._pipe, b".")
        asyncio.get_running_loop().call_later(self._period, self.start_beating)


def _watch(replica: int, period: float) -> None:
    """Return when the replica has ended or frozen.

    Missed beats are counted and not timed, so a pause of the whole machine is no freeze.
    """
    pipe = sys.stdin.fileno()
    has_beaten = False
    missed = 0
    while missed < _BEATS_BEFORE_FROZEN:
        readable, _, _ = select.select([pipe], [], [], period)
        if not readable:
            missed = missed + 1 if has_beaten or _is_stopped(replica) else 0
        elif os.read(pipe, _PIPE_BYTES):
            has_beaten = True
            missed = 0
        else:
            time.sleep(_EXIT_BEATS * period)
            return
    with contextlib.suppress(OSError):
        print(f"Killing this replica, which has been frozen for {missed * period:.0f} s.", file=sys.stderr)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def main() -> None:
    # Only the child goes on. Ray kills an exiting worker's own children, and this must outlive it.
    if os.fork() == 0:
        replica = int(sys.argv[1])
        _watch(replica, period=float(sys.argv[2]))
        os.killpg(replica, signal.SIGKILL)  # which includes this process


if __name__ == "__main__":
    main()
