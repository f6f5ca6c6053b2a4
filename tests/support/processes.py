"""Freezing the processes that a test has started, and telling whether they have ended."""

import contextlib

import psutil


def is_alive(process):
    """A process that has ended is not alive, even while it waits for its parent to collect it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def frozen(*processes):
    """Stop the processes for the length of the block. Those that are still there then go on."""
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
