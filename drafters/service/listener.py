"""The drafter's listening socket, which admits the peers that hold the application's secret."""

import logging
import socket
import threading
from collections.abc import Callable

from foredraft.drafters.wire.connection import Connection

_MOST_HANDSHAKES = 64  # at one time

logger = logging.getLogger(__name__)


class Listener:
    """A socket on a random port of `host`, and the threads that authenticate whoever connects to it.

    Each handshake has a thread of its own, so a silent peer holds up no other. That thread calls `on_admit`.
    """

    def __init__(
        self, host: str, secret: bytes, replica: str, node: str, on_admit: Callable[[Connection], None]
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self.port: int = self._socket.getsockname()[1]
        self._secret = secret
        self._replica = replica
        self._node = node
        self._on_admit = on_admit
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._is_closed = False
        threading.Thread(target=self._listen, name="foredraft-listen", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._socket.shutdown(socket.SHUT_RDWR)  # which ends a waiting `accept`
        self._socket.close()

    def _listen(self) -> None:
        while not self._is_closed:
            self._handshakes.acquire()
            try:
                peer, _ = self._socket.accept()
            except OSError:
                self._handshakes.release()
            else:
                threading.Thread(target=self._shake_hands, args=(peer,), daemon=True).start()

    def _shake_hands(self, peer: socket.socket) -> None:
        try:
            target = Connection(peer)
            target.authenticate(self._secret, self._replica, self._node, as_drafter=True)
            self._on_admit(target)
        except OSError as error:
            logger.warning("Refused a connection: %s", error)
            peer.close()
        finally:
            self._handshakes.release()
