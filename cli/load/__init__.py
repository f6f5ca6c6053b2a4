"""The load generator of `bench`, `sweep` and the benchmarks: keep N requests in flight, and time the replies.

`measure` runs a closed loop, in which each of N clients sends its next prompt as soon as its last reply has
ended. It reaches the server through a `Sender`. There are two: `http_sender` for `bench`, and
`client_sender` for `sweep`.

The figures have their usual meanings. TTFT is the time from sending a request to its first token. TPOT is the
time from its first token to its last, divided by the number of tokens after the first. Throughput is all the
output tokens divided by the time of the whole run, so it includes prefill.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, zip_longest
from typing import Protocol

import numpy as np

from foredraft.cli.inputs.prompts import Conversation
from foredraft.results import Acceptance


class ServerError(RuntimeError):
    """A server could not be reached, refused a request, or gave a reply that cannot be measured."""


@dataclass(frozen=True)
class Sample:
    """One reply and its timing."""

    text: str
    tokens: int
    first_token_seconds: float  # since the request was sent, and so the TTFT
    last_token_seconds: float  # since the request was sent
    acceptance: Acceptance
    token_ids: list[int] = field(default_factory=list)  # only the Python client gives them

    @property
    def tpot_seconds(self) -> float:
        """The time per output token after the first."""
        return (self.last_token_seconds - self.first_token_seconds) / max(self.tokens - 1, 1)


class Sender(Protocol):
    """A way to send a prompt to a server."""

    async def send(self, prompt: Conversation) -> Sample:
        """Stream the reply to one prompt, and time it."""


@dataclass(frozen=True)
class Latency:
    """The distribution of a time over the replies, in milliseconds."""

    mean: float
    p50: float
    p95: float


@dataclass(frozen=True)
class Figures:
    """The summary of a measurement. Its fields are the keys of a result in `foredraft bench --json`."""

    concurrency: int
    requests: int  # that succeeded; the others count in no figure below
    failed: int
    seconds: float
    output_tokens: int
    output_tokens_per_second: float
    ttft_ms: Latency | None  # None if no request succeeded
    tpot_ms: Latency | None  # of the replies that have more than one token
    mean_accepted_length: float | None  # None if the server reports no speculation, as is the next
    acceptance_rate: float | None
    errors: list[str]  # each distinct message


@dataclass(frozen=True)
class Measurement:
    """The outcome of one run at one concurrency."""

    concurrency: int
    seconds: float
    samples: list[Sample]  # in the order of their prompts
    errors: list[str] = field(default_factory=list)  # one for each failed request

    @property
    def output_tokens(self) -> int:
        """The tokens of all the replies."""
        return sum(sample.tokens for sample in self.samples)

    @property
    def tokens_per_second(self) -> float:
        """The throughput, with prefill included."""
        return self.output_tokens / self.seconds

    @property
    def acceptance(self) -> Acceptance:
        """The acceptance counts of all the replies, added up."""
        counts = [sample.acceptance for sample in self.samples]
        histograms = [each.histogram for each in counts]
        return Acceptance(
            rounds=sum(each.rounds for each in counts),
            proposed=sum(each.proposed for each in counts),
            accepted=sum(each.accepted for each in counts),
            histogram=tuple(sum(column) for column in zip_longest(*histograms, fillvalue=0)),
        )

    def summary(self) -> Figures:
        """Return the figures that `foredraft bench` reports."""
        acceptance = self.acceptance
        return Figures(
            concurrency=self.concurrency,
            requests=len(self.samples),
            failed=len(self.errors),
            seconds=self.seconds,
            output_tokens=self.output_tokens,
            output_tokens_per_second=self.tokens_per_second,
            ttft_ms=_latency([sample.first_token_seconds for sample in self.samples]),
            tpot_ms=_latency([sample.tpot_seconds for sample in self.samples if sample.tokens > 1]),
            mean_accepted_length=acceptance.mean_accepted_length if acceptance.rounds else None,
            acceptance_rate=acceptance.rate if acceptance.proposed else None,
            errors=sorted(set(self.errors)),
        )


async def measure(
    sender: Sender,
    prompts: Sequence[Conversation],
    concurrency: int,
    on_reply: Callable[[], None] | None = None,
) -> Measurement:
    """Send each prompt once, keeping `concurrency` requests in flight.

    A request that fails with a `ServerError` is recorded, and the run goes on. Any other error ends the run.
    `on_reply` is called after each request, whether it succeeded or not.
    """
    unsent = enumerate(prompts)  # shared by the clients, so each prompt goes to the first that is free
    samples: dict[int, Sample] = {}
    errors: list[str] = []

    async def run_client() -> None:
        for index, prompt in unsent:
            try:
                samples[index] = await sender.send(prompt)
            except ServerError as error:
                errors.append(str(error))
            if on_reply:
                on_reply()

    started = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(concurrency)))
    seconds = time.perf_counter() - started
    in_order = [samples[index] for index in sorted(samples)]
    return Measurement(concurrency, seconds, in_order, errors)


def choose_prompts(
    prompts: Sequence[Conversation], concurrency: int, requests: int | None = None
) -> list[Conversation]:
    """Return the prompts of a run of this many requests, repeating them if there are too few.

    By default a run has every prompt, and at least two requests for each client.
    """
    count = requests or max(len(prompts), 2 * concurrency)
    return list(islice(cycle(prompts), count))


def interleave(workloads: Sequence[Sequence[Conversation]]) -> list[Conversation]:
    """Return the prompts of several workloads, taking one from each in turn."""
    prompts: list[Conversation] = []
    for one_of_each in zip_longest(*workloads):
        prompts.extend(prompt for prompt in one_of_each if prompt is not None)
    return prompts


def new_cache_salt() -> str:
    """Return a `cache_salt` for one request.

    A run may repeat a prompt, and vLLM would then skip its prefill. It does not if the salts differ.
    """
    return secrets.token_hex(8)


def _latency(seconds: list[float]) -> Latency | None:
    if not seconds:
        return None
    p50, p95 = np.percentile(seconds, [50, 95]).tolist()
    return Latency(mean=1e3 * sum(seconds) / len(seconds), p50=1e3 * p50, p95=1e3 * p95)
