"""Tell a dead or frozen Ray server from a live one, which Ray itself takes minutes to do."""

import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from foredraft.errors import TimedOutError, UnavailableError

# Ray's servers speak gRPC. One that is running answers the first bytes of HTTP/2, or hangs up if it uses TLS.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP1_REPLY = b"HTTP/"
_REFUSAL_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where one of Ray's servers listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, address: str) -> "Endpoint":
        """Read `host:port`, with or without `ray://` before it."""
        problem = (
            f"{address!r} is no address; give host:port, ray://host:port or a URL such as http://host:8000"
        )
        try:
            parts = urlsplit("//" + address.removeprefix("ray://"))
            port = parts.port
        except ValueError:
            raise UnavailableError(problem) from None
        if not parts.hostname or port is None:
            raise UnavailableError(problem)
        return cls(parts.hostname, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def require_answer(self, seconds: float | None) -> None:
        """Raise unless a server that may be Ray's answers here in time."""
        try:
            with socket.create_connection((self.host, self.port), seconds) as connection:
                connection.sendall(_HTTP2_PREFACE)
                answer = connection.recv(len(_HTTP1_REPLY))
        except ConnectionResetError:
            return
        except TimeoutError:
            raise TimedOutError(f"no Ray cluster answered at {self} in time") from None
        except OSError as error:
            raise UnavailableError(
                f"no Ray cluster at {self} ({error}); start one with `serve run`"
            ) from None
        if answer == _HTTP1_REPLY:
            raise UnavailableError(f"{self} is an HTTP server; if it is Serve's, pass http://{self}")

    def is_closed(self) -> bool:
        """Return whether it is certain that nothing listens here. A slow or frozen server still listens."""
        try:
            socket.create_connection((self.host, self.port), _REFUSAL_SECONDS).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False
