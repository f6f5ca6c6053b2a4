"""Measure each setting that has no stored result, beside plain decoding."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice, zip_longest
from statistics import median
from typing import Any

from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result, Store, fingerprint
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError

_APP = "foredraft-sweep"
# A log-probability. A GPU rounds logits to 16 bits, and its sums depend on the shape of the batch.
_NEAR_TIE = {True: 1e-3, False: 0.26}  # by whether it ran on a CPU

Deploy = Callable[[Config], AbstractContextManager[Any]]  # gives an AsyncClient, and what runs its coroutines


@contextmanager
def deploy_on_ray(config: Config) -> Iterator[Any]:
    import ray
    from ray import serve

    import foredraft
    from foredraft.cluster.placement.pools import deployment_specs
    from foredraft.cluster.placement.seating import place
    from foredraft.deployments.startup.nodes import running_cluster, unused

    nodes = running_cluster() or []
    wanted, free = deployment_specs(config, nodes), ray.available_resources()
    if problems := place(wanted, nodes).problems:
        raise DeployError("\n".join(problems))
    if problems := place(wanted, unused(nodes)).problems:
        raise DeployError("\n".join(["other applications hold what the sweep needs:", *problems]))
    try:
        serve.run(foredraft.build(config), name=_APP, route_prefix=None)
        with asyncio.Runner() as runner:
            yield foredraft.AsyncClient(app=_APP), runner.run
    except RuntimeError as error:
        raise DeployError(str(error).rpartition(f"{DeployError.__name__}: ")[2].strip()) from None
    finally:
        serve.delete(_APP)
        for _ in range(60):  # Ray frees them a moment later, and the next setting needs them
            if all(ray.available_resources().get(kind, 0) >= free.get(kind, 0) for kind in ("GPU", "CPU")):
                break
            time.sleep(0.25)


@dataclass(frozen=True)
class Sweep:
    config: Config
    workloads: Mapping[str, list[Conversation]]
    levels: list[int]
    requests: int | None
    max_tokens: int

    def prompts(self, workload: str, level: int) -> list[Conversation]:
        prompts = self.workloads[workload]
        return list(islice(cycle(prompts), self.requests or max(len(prompts), 2 * level)))

    def run(
        self, settings: list[Setting], store: Store, deploy: Deploy, say: Callable[[str, int], None]
    ) -> list[Result]:
        """`say` is told what is being done, and how many measurements are complete."""
        results: dict[tuple[Setting, str, int], Result] = {}
        for setting in settings:
            config, missing = setting.for_one_replica(self.config), []
            for workload in self.workloads:
                for level in self.levels:
                    mark = fingerprint(
                        config.model_dump(mode="json", exclude_defaults=True),
                        self.prompts(workload, level),
                        self.max_tokens,
                    )
                    if stored := store.find(setting, workload, level, mark):
                        results[setting, workload, level] = stored
                    else:
                        missing.append((workload, level, mark))
            say(f"starting {setting}", len(results))
            if missing:
                with deploy(config) as (client, run):
                    for workload, level, mark in missing:
                        say(f"{setting}, {workload}, concurrency {level}", len(results))
                        work = self._measure(
                            client, setting, workload, level, mark, results.get((PLAIN, workload, level))
                        )
                        results[setting, workload, level] = result = run(work)
                        store.add(result)
        return list(results.values())

    async def _measure(
        self, client: Any, setting: Setting, workload: str, level: int, mark: str, plain: Result | None
    ) -> Result:
        prompts, replies = self.prompts(workload, level), dict[int, Any]()
        unsent = iter(enumerate(prompts))

        async def send() -> None:
            for index, prompt in unsent:
                replies[index] = await _timed(client, prompt, self.max_tokens)

        await asyncio.gather(
            *(_timed(client, prompt[-1:], 8) for prompt in islice(cycle(prompts), level))
        )  # a warm-up
        started = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(level)))
        seconds, status = time.perf_counter() - started, await client.status()
        outputs, firsts, paces, counts = zip(*(replies[index] for index in range(len(prompts))), strict=True)
        hardware = "cpu" if status["rehearsal"] else status["targets"][0]["hardware"]
        if plain and plain.hardware != hardware:
            raise DeployError(
                f"plain decoding was measured on {plain.hardware}, not {hardware}; choose another --output"
            )
        histogram = [sum(column) for column in zip_longest(*(each.histogram for each in counts), fillvalue=0)]
        speeds = (sum(map(len, outputs)) / seconds, 1e3 * median(firsts), 1e3 * median(paces))
        result = Result(
            setting,
            workload,
            level,
            mark,
            hardware,
            *speeds,
            histogram,
            sum(c.proposed for c in counts),
            list(outputs),
            broken=bool(status["alarms"]),
        )
        for prompt, ours, theirs in zip(prompts, outputs, plain.outputs, strict=True) if plain else ():
            if ours != theirs:
                tied = await _gap(client, prompt, ours, theirs) <= _NEAR_TIE[hardware == "cpu"]
                result.near_ties, result.differences = (
                    result.near_ties + tied,
                    result.differences + (not tied),
                )
        return result


async def _timed(client: Any, prompt: Conversation, max_tokens: int) -> tuple[list[int], float, float, Any]:
    """Its tokens, TTFT, TPOT and acceptance. The salt keeps a repeated prompt from skipping its prefill."""
    sent, tokens, times = time.perf_counter(), list[int](), []
    async for chunk in client.stream(
        prompt, max_tokens=max_tokens, temperature=0, cache_salt=secrets.token_hex(8)
    ):
        tokens += chunk.token_ids
        times.append(time.perf_counter() - sent)
    return tokens, times[0], (times[-1] - times[0]) / max(len(tokens) - 1, 1), chunk.acceptance


async def _gap(client: Any, prompt: Conversation, ours: list[int], theirs: list[int]) -> float:
    """How much likelier the target finds one of the two tokens at which the replies part."""
    at = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if at is None:
        return float("inf")
    opening = (await client.chat(prompt, max_tokens=1)).raw["prompt_token_ids"]
    reply = await client.generate(
        opening + ours[:at], max_tokens=1, temperature=0, logprobs=5, return_tokens_as_token_ids=True
    )
    (top,) = reply.raw["choices"][0]["logprobs"]["top_logprobs"]
    first, second = (top.get(f"token_id:{tokens[at]}") for tokens in (ours, theirs))
    return float("inf") if first is None or second is None else float(max(top.values()) - min(first, second))
