"""Give an engine the steering that suits how it drafts and verifies."""

import mmap
from typing import TYPE_CHECKING

from foredraft.cluster.engine_settings import DrafterSkips, EngineSettings, Trimming
from foredraft.cluster.ladder import proposal_widths
from foredraft.cluster.policies import costs
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.lengths import drafts_stepwise, may_steer, steered_lengths
from foredraft.engine.launch.planning import Planning
from foredraft.engine.launch.proposals import has_model
from foredraft.engine.launch.steering import Steering

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def steering_for(pair: Pair, vllm_config: "VllmConfig", table: mmap.mmap) -> Steering:
    """The steering of the engine that `vllm_config` describes, whose scheduler reads `table`."""
    settings = EngineSettings.of(vllm_config)
    planning = Planning(
        looks_up=settings.looks_up,
        trims_on_host=settings.trimming is Trimming.ON_HOST,
        least_length=1 if drafts_stepwise(pair) else 0,
        may_miss_prompts=settings.drafter_skips is DrafterSkips.STEPS_FOR_GOOD,
    )
    return Steering(
        controller=_controller_for(pair, vllm_config, settings),
        slo=pair.config.slo,
        table=table if may_steer(pair) else None,
        has_model=has_model(pair),
        engines=vllm_config.parallel_config.data_parallel_size,
        planning=planning,
        waits_for_drafts=not pair.config.drafter.overlap,
    )


def _controller_for(pair: Pair, vllm_config: "VllmConfig", settings: EngineSettings) -> LengthController:
    # These import vLLM.
    from foredraft.engine.launch.fitting import may_time_plain_steps
    from foredraft.engine.launch.graphs import graph_batches

    slots = vllm_config.num_speculative_tokens
    longest_draft = settings.longest_draft or slots
    lengths = steered_lengths(pair, settings.trimming, longest_draft)
    is_trimmed = settings.trimming is not Trimming.NONE
    drafting = Drafting(
        widths=proposal_widths(slots, longest_draft) if lengths or is_trimmed else (),
        looks_up=settings.looks_up,
        is_trimmed=is_trimmed,
        idles_at_zero=settings.drafter_skips is not DrafterSkips.NOTHING,
        may_vary=may_time_plain_steps(pair, vllm_config),
        guess=costs.guess_for_passes if drafts_stepwise(pair) else costs.guess_for_one_pass,
    )
    max_batch = vllm_config.scheduler_config.max_num_seqs
    on_cpu = vllm_config.device_config.device_type == "cpu"
    guess = costs.verifying_on_cpu if on_cpu else costs.verifying_on_gpu
    if lengths:
        return LengthController(
            lengths, max_batch, graph_batches(vllm_config), guess=guess, drafting=drafting
        )

    # At a fixed length it still learns the costs of each length that can occur.
    schedule = pair.config.speculation.options.get("num_speculative_tokens_per_batch_size") or ()
    lengths = tuple(sorted({0, slots} | {min(length, slots) for _, _, length in schedule}))
    return LengthController(lengths, max_batch, fixed=slots, guess=guess, drafting=drafting)
