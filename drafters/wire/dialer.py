"""Connect to the chosen drafter in the background, so that the step loop never waits for a handshake."""

import logging
import socket
import threading
from dataclasses import dataclass

from foredraft.drafters.wire.connection import Connection

_RETRY_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    host: str
    port: int


class Dialer:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._wanted: tuple[Address, str, str] | None = None
        self._connection: Connection | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._dial, name="foredraft-dial", daemon=True).start()

    @property
    def connection(self) -> Connection | None:
        """An authenticated connection to the wanted drafter, if there is one yet."""
        return self._connection

    def want(self, address: Address, replica: str, node: str) -> None:
        """Use the drafter at `address` from now on. Call from the thread that uses the connection."""
        if self._wanted != (address, replica, node):
            with self._changed:
                self._wanted = (address, replica, node)
                self.hang_up()

    def hang_up(self) -> None:
        """Close the connection, which frees its state on the drafter, and dial again."""
        with self._changed:
            if self._connection:
                self._connection.close()
            self._connection = None
            self._changed.notify()

    def _dial(self) -> None:
        reported = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted and not self._connection)
                wanted = self._wanted
            assert wanted is not None
            address, *identity = wanted
            try:
                connection = self._connect(address, *identity)
            except OSError as error:
                if reported != address:
                    logger.warning("Cannot reach the drafter at %s:%d: %s", address.host, address.port, error)
                reported = address
                with self._changed:
                    self._changed.wait_for(lambda wanted=wanted: self._wanted != wanted, _RETRY_SECONDS)  # type: ignore[misc]
                continue
            with self._changed:
                if self._wanted == wanted:
                    self._connection = connection
                else:
                    connection.close()

    def _connect(self, address: Address, replica: str, node: str) -> Connection:
        connection = Connection(socket.create_connection((address.host, address.port), timeout=2))
        try:
            connection.authenticate(self._secret, replica, node, as_drafter=False)
        except OSError:
            connection.close()
            raise
        return connection
