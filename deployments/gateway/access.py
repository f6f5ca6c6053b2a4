"""Who may use the HTTP API, by its key and by a page's origin, and which of their headers a target sees."""

import hashlib
import hmac
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.cluster.config import Config
from foredraft.cluster.config.http_options import cors_of

ANTHROPIC_KEY_HEADER = "x-api-key"
_EXPOSED_HEADERS = ("x-trace-id", "x-request-id", "retry-after")  # a page's script may read these
# A target gets all of a request's headers but these: the key, those about this connection or this encoding of
# the body, and the choice of an engine, which is the gateway's.
_KEPT_FROM_TARGETS = frozenset(
    {
        "authorization",
        ANTHROPIC_KEY_HEADER,
        "proxy-authorization",
        "connection",
        "keep-alive",
        "te",
        "transfer-encoding",
        "upgrade",
        "expect",
        "accept-encoding",
        "content-length",
        "content-type",
        "origin",
        "x-data-parallel-rank",
    }
)


def headers_for_a_target(headers: Mapping[str, str]) -> dict[str, str]:
    """Return those of a request's headers that its target may see, with their names in lower case."""
    return {name.lower(): value for name, value in headers.items() if name.lower() not in _KEPT_FROM_TARGETS}


def key_digest(key: str) -> bytes:
    """Return the digest of an API key. Only the digest is passed around the cluster."""
    return hashlib.sha256(key.strip().encode()).digest()


def has_key(headers: Headers, api_key_digest: bytes) -> bool:
    """Return whether a request has the key, as OpenAI's clients send it or as Anthropic's do."""
    keys = headers.getlist(ANTHROPIC_KEY_HEADER)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    return any(hmac.compare_digest(key_digest(key), api_key_digest) for key in keys)


@dataclass
class CrossOrigin:
    """ASGI middleware that applies the CORS options of the first config which allows the request's origin.

    A browser's preflight request names no model, so one endpoint cannot keep its models' options apart.
    """

    app: ASGIApp
    configs: Callable[[], Sequence[Config]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        app = self.app if origin is None else self._middleware_for(origin)
        await app(scope, receive, send)

    def _middleware_for(self, origin: str) -> CORSMiddleware:
        for config in self.configs():
            cors = cors_of(config)
            middleware = CORSMiddleware(
                self.app,
                allow_origins=cors.origins,
                allow_methods=cors.methods,
                allow_headers=cors.headers,
                allow_credentials=cors.allow_credentials,
                expose_headers=_EXPOSED_HEADERS,
            )
            if middleware.is_allowed_origin(origin):
                return middleware
        return CORSMiddleware(self.app)  # which allows none
