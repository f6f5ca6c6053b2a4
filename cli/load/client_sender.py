"""Send the load generator's requests over Ray, through Foredraft's Python client."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.load import Sample, new_cache_salt
from foredraft.results import Acceptance

if TYPE_CHECKING:
    from foredraft.client import AsyncClient


@dataclass(frozen=True)
class ClientSender:
    """A sender of greedy requests to one application. Its samples have token ids."""

    client: "AsyncClient"
    max_tokens: int

    async def send(self, prompt: Conversation) -> Sample:
        """Stream the reply to one prompt, and time it. A failure raises the client's own error."""
        text = ""
        token_ids: list[int] = []
        arrivals: list[float] = []
        sent = time.perf_counter()
        chunks = self.client.stream(
            prompt, max_tokens=self.max_tokens, temperature=0, cache_salt=new_cache_salt()
        )
        async for chunk in chunks:
            arrivals.append(time.perf_counter() - sent)
            text += chunk.text
            token_ids += chunk.token_ids
        return Sample(
            text=text,
            tokens=len(token_ids),
            first_token_seconds=arrivals[0],
            last_token_seconds=arrivals[-1],
            acceptance=chunk.acceptance or Acceptance(),  # the last chunk has it
            token_ids=token_ids,
        )
