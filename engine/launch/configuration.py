"""Build vLLM's configuration for a replica. `foredraft check` builds the same, on a stand-in platform."""

import copy
from argparse import Namespace
from importlib import import_module

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from foredraft.drafters.checkpoints.drafter_config import overlooked_settings, stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal
from foredraft.engine.launch.arguments import parse_arguments
from foredraft.engine.launch.graphs import fit_graphs
from foredraft.engine.launch.lengths import declaring_schedule, steered_lengths
from foredraft.engine.launch.memory import drafter_cache_bytes
from foredraft.engine.launch.options import drafter_options, target_options


def configure_target(pair: Pair, on_cpu: bool) -> tuple[Namespace, VllmConfig]:
    """The arguments of its OpenAI app, and the configuration of its engine."""
    arguments = parse_arguments(target_options(pair, on_cpu))
    config = _configure(pair, arguments)
    return arguments, fit_graphs(
        config, arguments.compilation_config, steered_lengths(pair), is_drafter=False
    )


def configure_drafter(pair: Pair, on_cpu: bool) -> VllmConfig:
    """An engine whose target is absent. See `drafters.hosted`."""
    arguments = parse_arguments(drafter_options(pair, on_cpu))
    import_module("foredraft.drafters.hosting.absent_target")  # registers itself
    if on_cpu:
        import_module("foredraft.engine.cpu.loader")
    elif not arguments.kv_cache_memory_bytes:
        # vLLM sizes its cache by watching the GPU's free memory. A neighbour's start-up would upset that, and
        # it cannot know of the features that wait on the device.
        arguments.kv_cache_memory_bytes = drafter_cache_bytes(
            pair, current_platform.get_device_total_memory()
        )
    config = _configure(pair, arguments)
    if "max_model_len" not in pair.config.drafter.engine_args:
        config.model_config.original_max_model_len = -1  # the target's, or else as much as the cache holds
    # Every request of a pass is padded to the longest proposal, so only that one needs first-pass graphs.
    lengths = [longest_proposal(pair)] if steered_lengths(pair) else []
    return fit_graphs(config, arguments.compilation_config, lengths, is_drafter=True)


def _configure(pair: Pair, arguments: Namespace) -> VllmConfig:
    engine_arguments = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
    config = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    if lengths := steered_lengths(pair):
        schedule = declaring_schedule(lengths, config.scheduler_config.max_num_seqs)
        config.speculative_config.num_speculative_tokens_per_batch_size = schedule
    if pair.separate and config.speculative_config.uses_aux_hidden_states:
        _pass_on_settings(pair, config)
    return config


def _pass_on_settings(pair: Pair, config: VllmConfig) -> None:
    """Move what the drafter's config.json says, in places where vLLM does not look, to where it does."""
    speculation = config.speculative_config
    theirs = speculation.draft_model_config.hf_config
    layers = stated_layers(pair)
    if layers and get_eagle3_aux_layers_from_config(speculation) is None:
        theirs.eagle_aux_hidden_state_layer_ids = layers
    for name, value in overlooked_settings(pair).items():
        if getattr(theirs, name, None) is None:
            setattr(theirs, name, value)
