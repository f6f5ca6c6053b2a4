"""Connect to the chosen drafter in the background, so that the step loop never waits for a handshake."""

import logging
import socket
import threading
from dataclasses import dataclass

from foredraft.drafters.wire.connection import Connection

_CONNECT_SECONDS = 2
_RETRY_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    """Where a drafter listens."""

    host: str
    port: int


@dataclass(frozen=True)
class _Wanted:
    """The drafter to connect to, and the names that this target gives it."""

    address: Address
    replica: str
    node: str


class Dialer:
    """The keeper of a target's one connection. Its thread dials whenever one is wanted and none is open."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._wanted: _Wanted | None = None
        self._connection: Connection | None = None
        self._changed = threading.Condition()  # held to change either of those two
        threading.Thread(target=self._keep_dialling, name="foredraft-dial", daemon=True).start()

    @property
    def connection(self) -> Connection | None:
        """An authenticated connection to the wanted drafter, if there is one yet."""
        return self._connection

    def want(self, address: Address, replica: str, node: str) -> None:
        """Use the drafter at `address` from now on. `replica` and `node` are this target's own.

        Call it from the thread that uses the connection, since it may close that.
        """
        wanted = _Wanted(address, replica, node)
        if wanted != self._wanted:
            with self._changed:
                self._wanted = wanted
                self.hang_up()

    def hang_up(self) -> None:
        """Close the connection, which frees its state on the drafter, and dial again."""
        with self._changed:
            if self._connection is not None:
                self._connection.close()
            self._connection = None
            self._changed.notify()

    def _keep_dialling(self) -> None:
        warned_of: Address | None = None
        while True:
            wanted = self._wait_until_needed()
            try:
                connection = self._connect(wanted)
            except OSError as error:
                address = wanted.address
                if address != warned_of:
                    logger.warning("Cannot reach the drafter at %s:%d: %s", address.host, address.port, error)
                    warned_of = address
                self._wait_to_retry(wanted)
            else:
                self._hand_over(connection, wanted)

    def _wait_until_needed(self) -> _Wanted:
        with self._changed:
            while self._wanted is None or self._connection is not None:
                self._changed.wait()
            return self._wanted

    def _wait_to_retry(self, unreachable: _Wanted) -> None:
        """Pause, but no longer than that drafter is the wanted one."""
        with self._changed:
            self._changed.wait_for(lambda: self._wanted != unreachable, _RETRY_SECONDS)

    def _connect(self, wanted: _Wanted) -> Connection:
        address = wanted.address
        sock = socket.create_connection((address.host, address.port), timeout=_CONNECT_SECONDS)
        connection = Connection(sock)
        try:
            connection.authenticate(self._secret, wanted.replica, wanted.node, as_drafter=False)
        except OSError:
            connection.close()
            raise
        return connection

    def _hand_over(self, connection: Connection, dialled: _Wanted) -> None:
        """Make the connection the one in use, unless another drafter was chosen during the handshake."""
        with self._changed:
            if self._wanted == dialled:
                self._connection = connection
            else:
                connection.close()
