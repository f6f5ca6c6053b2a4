"""Have a target in this process answer prompts, and store the example that it makes of each."""

import asyncio
import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from foredraft.cluster.errors import DeployError
from foredraft.deployments.messages import Body, Call, Head
from foredraft.deployments.routes import CHAT
from foredraft.deployments.target.hosted_target import HostedTarget
from foredraft.deployments.target.learning import MOST_SEQUENCES
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.buffer import store_example
from foredraft.drafters.learning.examples import Example
from foredraft.telemetry.context import start_trace

Messages = Sequence[Mapping[str, object]]

_REQUEST_ID = re.compile(r"prompt-(\d+)")  # vLLM puts it in the id of the sequence
_POLL_SECONDS = 0.2
_QUIET_SECONDS = 2  # after which no more examples are on their way
_MOST_REFUSALS_AT_FIRST = 2 * MOST_SEQUENCES  # before any answer, which shows that none will come


@dataclass(frozen=True)
class Answering:
    """How the target answers, and what becomes of that."""

    max_tokens: int
    temperature: float | None  # None is the target's own default
    directory: Path  # of the examples, each of which has its prompt's number
    on_answer: Callable[[], None]


def answer_prompts(pair: Pair, on_cpu: bool, prompts: Mapping[int, Messages], how: Answering) -> list[str]:
    """Answer these prompts, by their numbers. Return the cause of each refusal. Raises `DeployError`."""
    with tempfile.TemporaryDirectory(prefix="foredraft-") as private, asyncio.Runner() as runner:
        hosted = HostedTarget(pair, {}, Path(private))
        with contextlib.closing(hosted):
            runner.run(hosted.start(on_cpu))
            try:
                return runner.run(_Answerer(hosted, how).answer_all(prompts))
            except ConnectionError as error:
                raise DeployError(f"the target has stopped: {error}") from None


class _Answerer:
    def __init__(self, hosted: HostedTarget, how: Answering) -> None:
        assert hosted.learning is not None
        self._hosted = hosted
        self._learning = hosted.learning
        self._learning.most_waiting_bytes = math.inf  # no prompt is asked while examples are being stored
        self._how = how
        self._answers = 0
        self._refusals: list[str] = []

    async def answer_all(self, prompts: Mapping[int, Messages]) -> list[str]:
        remaining = iter(prompts.items())

        async def answer_in_turn() -> None:
            for number, messages in remaining:
                if self._answers or len(self._refusals) < _MOST_REFUSALS_AT_FIRST:
                    await self._answer(number, messages)

        answering = asyncio.gather(*[answer_in_turn() for _ in range(MOST_SEQUENCES)])
        try:
            while not answering.done():
                await asyncio.wait([answering], timeout=_POLL_SECONDS)
                self._store_examples()
            answering.result()
        finally:
            answering.cancel()
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            if not self._store_examples():
                return self._refusals

    async def _answer(self, number: int, messages: Messages) -> None:
        fields = {
            "messages": messages,
            "max_tokens": self._how.max_tokens,
            "temperature": self._how.temperature,
            "request_id": f"prompt-{number}",
        }
        call = Call(CHAT, msgspec.json.encode(fields))
        parts = [part async for part in self._hosted.handle(call, start_trace({}, sample_ratio=0))]
        if any(isinstance(part, Head) and part.status != 200 for part in parts):
            body = b"".join(part.data for part in parts if isinstance(part, Body))
            self._refusals.append(msgspec.json.decode(body)["error"]["message"])
        else:
            self._answers += 1
        self._how.on_answer()

    def _store_examples(self) -> int:
        examples = self._learning.take_examples()
        for encoded in examples:
            named = _REQUEST_ID.search(Example.decode(encoded).request)
            assert named is not None
            store_example(self._how.directory, int(named[1]), encoded)
        return len(examples)
