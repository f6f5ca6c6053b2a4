"""Build vLLM's configuration for a replica. `foredraft check` builds the same, on a stand-in platform.

It takes three stages: `options.py` turns Foredraft's configuration into `vllm serve` options, `arguments.py`
parses those, and `graphs.py` fits the graphs of the configuration that vLLM makes of them.

Relies on vLLM's processes taking the configuration as it is, with what is set here after it was built.
"""

import copy
import secrets
from argparse import Namespace
from importlib import import_module

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from foredraft.drafters.checkpoints.drafter_config import overlooked_settings, stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal
from foredraft.engine.launch.adapter_files import check_adapter_files
from foredraft.engine.launch.arguments import parse_arguments
from foredraft.engine.launch.graphs import fit_graphs
from foredraft.engine.launch.lengths import declaring_schedule, steered_lengths
from foredraft.engine.launch.memory import drafter_cache_bytes
from foredraft.engine.launch.options import AS_LONG_AS_FITS, drafter_options, target_options

_SEED_BITS = 32  # as many as vLLM takes


def configure_target(pair: Pair, on_cpu: bool) -> tuple[Namespace, VllmConfig]:
    """The arguments of a target's OpenAI app, and the configuration of its engine.

    vLLM draws the seed of an unseeded request from the engine's, so each replica gets its own unless the
    operator sets one. Its ranks share it, vLLM derives another for each data-parallel engine, and neither
    the key of the compile cache nor dummy weights depend on it.
    """
    arguments = parse_arguments(target_options(pair, on_cpu), seed=secrets.randbits(_SEED_BITS))
    config = _engine_config(pair, arguments)
    if config.lora_config is not None:
        check_adapter_files(pair, config.lora_config)
    config = fit_graphs(config, arguments.compilation_config, steered_lengths(pair), is_drafter=False)
    return arguments, config


def configure_drafter(pair: Pair, on_cpu: bool) -> VllmConfig:
    """The configuration of an engine whose target is absent. See `drafters/hosting/hosted.py`."""
    arguments = parse_arguments(drafter_options(pair, on_cpu))
    import_module("foredraft.drafters.hosting.absent_target")  # registers itself
    if on_cpu:
        import_module("foredraft.engine.cpu.loader")  # registers itself
    elif not arguments.kv_cache_memory_bytes:
        # vLLM sizes its cache by watching the GPU's free memory. A neighbour's start-up would upset that, and
        # it cannot know of the features that wait on the device.
        gpu_bytes = current_platform.get_device_total_memory()
        arguments.kv_cache_memory_bytes = drafter_cache_bytes(pair, gpu_bytes)

    config = _engine_config(pair, arguments)
    if "max_model_len" not in pair.config.drafter.engine_args:
        # It keeps the target's context, unless its cache holds less.
        config.model_config.original_max_model_len = AS_LONG_AS_FITS
    # Every request of a pass is padded to the longest proposal, so only that one needs first-pass graphs.
    lengths = [longest_proposal(pair)] if steered_lengths(pair) else []
    return fit_graphs(config, arguments.compilation_config, lengths, is_drafter=True)


def _engine_config(pair: Pair, arguments: Namespace) -> VllmConfig:
    """Let vLLM build its configuration, and tell it what its options cannot. `arguments` stay as they are."""
    engine_arguments = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
    config: VllmConfig = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    speculation = config.speculative_config
    if speculation is None:
        return config
    lengths = steered_lengths(pair)
    if lengths:
        schedule = declaring_schedule(lengths, config.scheduler_config.max_num_seqs)
        speculation.num_speculative_tokens_per_batch_size = schedule
    if pair.separate and speculation.uses_aux_hidden_states:
        _pass_on_drafter_settings(pair, speculation)
    return config


def _pass_on_drafter_settings(pair: Pair, speculation: SpeculativeConfig) -> None:
    """Move what the drafter's config.json says, in places where vLLM does not look, to where it does."""
    hf_config = speculation.draft_model_config.hf_config
    layers = stated_layers(pair)
    if layers and get_eagle3_aux_layers_from_config(speculation) is None:
        hf_config.eagle_aux_hidden_state_layer_ids = layers
    for name, value in overlooked_settings(pair).items():
        if getattr(hf_config, name, None) is None:
            setattr(hf_config, name, value)
