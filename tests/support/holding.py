"""vLLM `middleware` that keeps a request on its target for as long as a test likes. It needs no Foredraft."""

import asyncio
from pathlib import Path

from starlette.datastructures import Headers

HEADER = "x-hold-while"  # names a file


class Holding:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        path = Headers(scope=scope).get(HEADER)
        while path and Path(path).exists():  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.02)
        await self.app(scope, receive, send)
