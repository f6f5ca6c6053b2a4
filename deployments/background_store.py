"""Use Ray's key-value store without waiting for it, which Serve's controller must not do.

A process has one thread that reads, and one that writes while something is unwritten. So a store that does
not answer holds up two threads, however many scaling policies come and go.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from foredraft.deployments.ray_internals import store_get, store_put
from foredraft.telemetry.guard import Guard

_RETRY_SECONDS = 1

logger = logging.getLogger("ray.serve")


class BackgroundWriter:
    """A writer that passes the latest value of each key to `write`, and tries again until that succeeds."""

    def __init__(self, write: Callable[[str, bytes], None], retry_seconds: float = _RETRY_SECONDS) -> None:
        self._write = write
        self._retry_seconds = retry_seconds
        self._guard = Guard(logger, "Could not write to Ray's key-value store")
        self._lock = threading.Lock()  # guards the two fields below
        self._unwritten: dict[str, bytes] = {}
        self._has_thread = False

    def put(self, key: str, value: bytes) -> None:
        """Have a value written, in place of any that is still waiting under its key."""
        with self._lock:
            self._unwritten[key] = value
            if not self._has_thread:
                threading.Thread(target=self._write_all, name="foredraft-store", daemon=True).start()
                self._has_thread = True

    def _write_all(self) -> None:
        while True:
            with self._lock:
                if not self._unwritten:
                    self._has_thread = False
                    return
                key = next(iter(self._unwritten))
                value = self._unwritten.pop(key)
            try:
                self._write(key, value)
            except Exception as error:
                self._guard.count_failure(error)
                with self._lock:
                    self._unwritten.setdefault(key, value)
                time.sleep(self._retry_seconds)


_writer = BackgroundWriter(store_put)
_reader = ThreadPoolExecutor(1, thread_name_prefix="foredraft-store-reader")


def get_soon(key: str) -> Future[bytes | None]:
    """Have a value read from the cluster's key-value store, and return at once."""
    return _reader.submit(store_get, key)


def put_soon(key: str, value: bytes) -> None:
    """Have a value put in the cluster's key-value store, and return at once."""
    _writer.put(key, value)
