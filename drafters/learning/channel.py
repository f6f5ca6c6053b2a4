"""Carry examples from an engine's rank 0 to its replica, over a Unix socket.

Each is its size in eight bytes, and then its encoding. Copying them is most of what sampling costs a CPU, so
the features go from their pieces into one array. `multiprocessing.connection` would copy them four times.
"""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.learning.examples import Encoded, ExampleHead

ADDRESS_VARIABLE = "FOREDRAFT_EXAMPLES_ADDRESS"

_SIZE_BYTES = 8
_SOCKET_BUFFER_BYTES = 4 << 20


class ExampleWriter:
    """The sending end. It blocks, so keep it off the step loop."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket.connect(os.environ[ADDRESS_VARIABLE])

    def send(self, head: ExampleHead, features: Sequence[NDArray[np.int16]]) -> None:
        """Send an example whose features are these runs of rows."""
        start = head.encode()
        size = len(start) + sum(run.nbytes for run in features)
        self._socket.sendall(size.to_bytes(_SIZE_BYTES) + start)
        for run in features:
            self._socket.sendall(run.data)


class ExampleReader:
    """The receiving end, for the engine that this process starts next. Its thread calls `on_example`."""

    def __init__(self, private_directory: Path, on_example: Callable[[Encoded], None]) -> None:
        path = private_directory / "examples"
        path.unlink(missing_ok=True)
        os.environ[ADDRESS_VARIABLE] = str(path)
        self._on_example = on_example
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._run, name="foredraft-examples", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):  # this ends the thread's wait, if the engine has never connected
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _run(self) -> None:
        with suppress(EOFError, OSError), self._listener.accept()[0] as connection:
            while True:
                size = int.from_bytes(_receive(connection, _SIZE_BYTES).data)
                self._on_example(_receive(connection, size))


def _receive(connection: socket.socket, size: int) -> Encoded:
    data = np.empty(size, np.uint8)
    received = 0
    while received < size:
        count = connection.recv_into(data[received:].data, flags=socket.MSG_WAITALL)
        if not count:
            raise EOFError
        received += count
    return data
