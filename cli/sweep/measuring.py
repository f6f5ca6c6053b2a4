"""Measure every setting of a sweep on every workload at every concurrency, unless the result is stored."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING

from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.load import choose_prompts, measure
from foredraft.cli.load.client_sender import ClientSender
from foredraft.cli.sweep.comparing import Mismatches, compare_outputs
from foredraft.cli.sweep.deploying import Deploy, deploy_on_ray
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result, Store, fingerprint
from foredraft.cli.sweep.uncertainty import blocks_of, throughput_margin
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.status import Status, TargetStatus

if TYPE_CHECKING:
    from foredraft.client import AsyncClient

_WARM_UP_TOKENS = 8
_REQUESTS_PER_CLIENT = 3  # at least, by default: with only two blocks an interval is three times as wide


@dataclass(frozen=True)
class Trial:
    """One measurement to make: a setting, on a workload, at a concurrency."""

    setting: Setting
    workload: str
    concurrency: int
    prompts: list[Conversation]  # one for each request
    max_tokens: int
    fingerprint: str


@dataclass(frozen=True)
class Experiment:
    """All that a sweep is to measure."""

    config: Config  # the user's, whose speculation each setting replaces
    settings: list[Setting]  # plain decoding first, since the others are compared with it
    workloads: Mapping[str, list[Conversation]]  # prompts, by the workload's name
    concurrencies: list[int]
    requests: int | None  # in each trial; None for every prompt, and enough for an interval
    max_tokens: int

    @property
    def trial_count(self) -> int:
        """The number of results that the sweep will have."""
        return len(self.settings) * len(self.workloads) * len(self.concurrencies)

    def run(
        self, store: Store, on_progress: Callable[[str, int], None], deploy: Deploy = deploy_on_ray
    ) -> list[Result]:
        """Return the result of every trial. A setting is deployed only if `store` lacks one of its results.

        `on_progress` is told what is being done, and how many trials are complete. At the end, plain
        decoding is measured again on a new replica, and those repeats go only to `store`.
        """
        results: list[Result] = []
        has_measured = False
        for setting in self.settings:
            config = setting.for_one_replica(self.config)
            pending = []
            for trial in self._trials(setting, config, store):
                stored = store.find(setting, trial.workload, trial.concurrency, trial.fingerprint)
                if stored is None:
                    pending.append(trial)
                else:
                    results.append(stored)

            on_progress(f"starting {setting}", len(results))
            if not pending:
                continue
            with deploy(config) as deployed:
                for trial in pending:
                    on_progress(f"{setting}, {trial.workload}, concurrency {trial.concurrency}", len(results))
                    plain = _plain_result(trial, results)
                    result = deployed.runner.run(_run_trial(deployed.client, config, trial, plain))
                    store.add(result)
                    results.append(result)
            has_measured = True

        repeats = self._trials_to_repeat(store, results, has_measured)
        if repeats:
            on_progress(f"measuring {PLAIN} again", len(results))
            config = PLAIN.for_one_replica(self.config)
            with deploy(config) as deployed:
                for trial in repeats:
                    plain = _plain_result(trial, results)
                    store.add(deployed.runner.run(_run_trial(deployed.client, config, trial, plain)))
        return results

    def _trials_to_repeat(self, store: Store, results: list[Result], has_measured: bool) -> list[Trial]:
        """Return the trials of plain decoding that have no repeat since the other settings were measured.

        One with too few blocks, or an earlier release's, is left out: it would have no interval anyway.
        """
        trials = []
        for trial in self._trials(PLAIN, PLAIN.for_one_replica(self.config), store):
            plain = _plain_result(trial, results)
            if plain is None or throughput_margin(plain.blocks or []) is None:
                continue
            if has_measured or not store.repeats_of(plain):
                trials.append(trial)
        return trials

    def _trials(self, setting: Setting, config: Config, store: Store) -> Iterator[Trial]:
        for workload in self.workloads:
            for concurrency in self.concurrencies:
                prompts = self._prompts(workload, concurrency, store)
                yield Trial(
                    setting=setting,
                    workload=workload,
                    concurrency=concurrency,
                    prompts=prompts,
                    max_tokens=self.max_tokens,
                    fingerprint=fingerprint(config, prompts, self.max_tokens),
                )

    def _prompts(self, workload: str, concurrency: int, store: Store) -> list[Conversation]:
        """Return a prompt for each request. A sweep that an earlier release began keeps its fewer."""
        prompts = self.workloads[workload]
        earlier_prompts = choose_prompts(prompts, concurrency, self.requests)
        mark = fingerprint(PLAIN.for_one_replica(self.config), earlier_prompts, self.max_tokens)
        plain = store.find(PLAIN, workload, concurrency, mark)
        if plain is not None and not plain.blocks:
            return earlier_prompts
        requests = self.requests or max(len(prompts), _REQUESTS_PER_CLIENT * concurrency)
        return choose_prompts(prompts, concurrency, requests)


def _plain_result(trial: Trial, results: list[Result]) -> Result | None:
    """Return plain decoding's result on the same workload and concurrency, or None if this trial is that."""
    for result in results:
        if (result.setting, result.workload, result.concurrency) == (
            PLAIN,
            trial.workload,
            trial.concurrency,
        ):
            return result
    return None


async def _run_trial(client: "AsyncClient", config: Config, trial: Trial, plain: Result | None) -> Result:
    """Measure a deployed setting, and compare its replies with those of `plain`."""
    await _warm_up(client, trial)
    measurement = await measure(ClientSender(client, trial.max_tokens), trial.prompts, trial.concurrency)
    outputs = [sample.token_ids for sample in measurement.samples]

    status = Status.model_validate(await client.status())
    hardware = "cpu" if status.rehearsal else status.targets[0].hardware
    mismatches = Mismatches()
    if plain is not None:
        if plain.hardware != hardware:
            raise DeployError(
                f"plain decoding was measured on {plain.hardware}, not {hardware}; choose another --output"
            )
        # Replies that a CPU made with other arithmetic differ as much as those of a GPU may.
        rounds_alike = hardware == "cpu" and plain.may_use_bfloat16 is True
        mismatches = await compare_outputs(
            client, trial.prompts, outputs=outputs, plain_outputs=plain.outputs, on_cpu=rounds_alike
        )

    if plain is not None and plain.prompt_tokens:
        prompt_tokens = plain.prompt_tokens
    else:
        prompt_tokens = await _mean_prompt_tokens(client, trial.prompts)

    acceptance = measurement.acceptance
    return Result(
        may_use_bfloat16=True,
        setting=trial.setting,
        workload=trial.workload,
        concurrency=trial.concurrency,
        fingerprint=trial.fingerprint,
        hardware=hardware,
        tokens_per_second=measurement.tokens_per_second,
        ttft_ms=1e3 * median(sample.first_token_seconds for sample in measurement.samples),
        tpot_ms=1e3 * median(sample.tpot_seconds for sample in measurement.samples),
        histogram=list(acceptance.histogram),
        proposed=acceptance.proposed,
        outputs=outputs,
        near_ties=mismatches.near_ties,
        differences=mismatches.differences,
        broken=any(target.alarm for target in status.targets if isinstance(target, TargetStatus)),
        blocks=blocks_of(measurement.samples, trial.concurrency),
        gpus=0 if hardware == "cpu" else config.target.ranks,
        placement=config.placement,
        prompt_tokens=prompt_tokens,
        output_tokens=fmean(sample.tokens for sample in measurement.samples),
    )


async def _mean_prompt_tokens(client: "AsyncClient", prompts: list[Conversation]) -> float:
    """Return the mean length of the prompts in their chat template, which a stream's chunks do not tell."""
    texts = [json.dumps(prompt) for prompt in prompts]
    lengths: dict[str, int] = {}
    for text, prompt in zip(texts, prompts, strict=True):
        if text not in lengths:
            reply = await client.chat(prompt, max_tokens=1)
            lengths[text] = reply.prompt_tokens
    return fmean(lengths[text] for text in texts)


async def _warm_up(client: "AsyncClient", trial: Trial) -> None:
    """Send one full batch of short requests, since the first use of a batch size is slow."""
    batch = choose_prompts(trial.prompts, trial.concurrency, requests=trial.concurrency)
    last_messages = [prompt[-1:] for prompt in batch]
    await measure(ClientSender(client, _WARM_UP_TOKENS), last_messages, trial.concurrency)
