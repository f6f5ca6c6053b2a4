"""Build vLLM's configuration for a replica. `foredraft check` builds the same, on a stand-in platform.

It takes four stages: `options.py` turns Foredraft's configuration into `vllm serve` options, `arguments.py`
parses those, `fitting.py` says how proposals may be shaped in the configuration that vLLM makes of them, and
`graphs.py` fits its graphs.

Relies on vLLM's processes taking the configuration as it is, with what is set here after it was built.
"""

import copy
import secrets
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from foredraft.cluster.engine_settings import Trimming, set_proposals
from foredraft.cluster.ladder import proposal_widths
from foredraft.drafters.checkpoints.drafter_config import overlooked_settings, stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal
from foredraft.engine.launch.adapter_files import check_adapter_files
from foredraft.engine.launch.arguments import parse_arguments
from foredraft.engine.launch.compile_key import AdditionalConfig
from foredraft.engine.launch.fitting import (
    may_time_plain_steps,
    may_widen,
    trimming_of,
    why_no_adaptive_verification,
)
from foredraft.engine.launch.graphs import fit_graphs, has_decode_graphs
from foredraft.engine.launch.lengths import declaring_schedule, is_steered, steered_lengths
from foredraft.engine.launch.memory import drafter_cache_bytes
from foredraft.engine.launch.options import AS_LONG_AS_FITS, drafter_options, target_options
from foredraft.engine.launch.proposals import has_model, wanted_slots, why_not_trimmed

_SEED_BITS = 32  # as many as vLLM takes


def configure_target(pair: Pair, on_cpu: bool) -> tuple[Namespace, VllmConfig]:
    """The arguments of a target's OpenAI app, and the configuration of its engine.

    vLLM draws the seed of an unseeded request from the engine's, so each replica gets its own unless the
    operator sets one. Its ranks share it, vLLM derives another for each data-parallel engine, and neither
    the key of the compile cache nor dummy weights depend on it.
    """
    arguments = parse_arguments(target_options(pair, on_cpu), seed=secrets.randbits(_SEED_BITS))
    config = _config_with_best_proposals(pair, arguments, on_cpu)
    if config.lora_config is not None:
        check_adapter_files(pair, config.lora_config)
    if config.speculative_config is None:
        return arguments, fit_graphs(config, arguments.compilation_config, (), is_drafter=False)

    slots = config.num_speculative_tokens
    longest_draft = longest_proposal(pair) if has_model(pair) else slots
    trimming = trimming_of(config, is_wanted=why_not_trimmed(pair) is None)
    set_proposals(config, trimming, longest_draft)
    lengths = steered_lengths(pair, trimming, longest_draft)
    widths = proposal_widths(slots, longest_draft) if lengths else ()
    if not lengths and may_time_plain_steps(pair, config) and has_decode_graphs(config):
        lengths = (0, slots)
        widths = lengths
    _declare_lengths(config, lengths)
    return arguments, fit_graphs(config, arguments.compilation_config, widths, is_drafter=False)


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
    longest = longest_proposal(pair)
    _declare_lengths(config, steered_lengths(pair, Trimming.NONE, longest))
    lengths = [longest] if is_steered(pair) else []
    return fit_graphs(config, arguments.compilation_config, lengths, is_drafter=True)


class _EngineArguments(AsyncEngineArgs):
    """vLLM's arguments, whose `speculative_config` is changed once vLLM has checked it."""

    slots = 0  # of a proposal, if the models allow so many
    verifies_adaptively = False

    def create_speculative_config(self, *args: Any, **kwargs: Any) -> SpeculativeConfig | None:
        speculation = super().create_speculative_config(*args, **kwargs)
        if speculation is None:
            return None
        if self.slots > speculation.num_speculative_tokens and may_widen(speculation):
            speculation.num_speculative_tokens = self.slots
        if self.verifies_adaptively:
            speculation.enable_adaptive_verification = True
        return speculation


def _config_with_best_proposals(pair: Pair, arguments: Namespace, on_cpu: bool) -> VllmConfig:
    """A target's configuration with wide proposals and adaptive verification, as far as vLLM allows."""
    config = _widest_config(pair, arguments, wanted_slots(pair, on_cpu))
    speculation = config.speculative_config
    if speculation is None or speculation.enable_adaptive_verification or why_not_trimmed(pair):
        return config
    if why_no_adaptive_verification(config):
        return config
    try:
        return _engine_config(pair, arguments, config.num_speculative_tokens, verifies_adaptively=True)
    except ValueError:
        return config


def _widest_config(pair: Pair, arguments: Namespace, slots: int) -> VllmConfig:
    """A configuration whose proposals have so many slots, unless fewer requests could then run at once."""
    if slots == longest_proposal(pair):
        return _engine_config(pair, arguments)
    try:
        wide = _engine_config(pair, arguments, slots)
    except ValueError:  # such as with LoRA, if a step cannot hold so wide a proposal for every request
        return _engine_config(pair, arguments)
    if _most_running(wide) == wide.scheduler_config.max_num_seqs:
        return wide
    narrow = _engine_config(pair, arguments)
    return narrow if _most_running(narrow) > _most_running(wide) else wide


def _most_running(config: VllmConfig) -> int:
    """The largest batch. vLLM lowers it until a step could hold a block drafter's every slot."""
    return config.scheduler_config.max_num_active_seqs or config.scheduler_config.max_num_seqs


def _engine_config(
    pair: Pair, arguments: Namespace, slots: int = 0, verifies_adaptively: bool = False
) -> VllmConfig:
    """Let vLLM build its configuration, and tell it what its options cannot. `arguments` stay as they are."""
    engine_arguments = _EngineArguments.from_cli_args(copy.deepcopy(arguments))
    engine_arguments.slots = slots
    engine_arguments.verifies_adaptively = verifies_adaptively
    config: VllmConfig = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    assert isinstance(config.additional_config, dict)
    config.additional_config = AdditionalConfig(config.additional_config)
    speculation = config.speculative_config
    if pair.separate and speculation is not None and speculation.uses_aux_hidden_states:
        _pass_on_drafter_settings(pair, speculation)
    return config


def _declare_lengths(config: VllmConfig, lengths: Sequence[int]) -> None:
    """Tell vLLM that the drafter will be asked for each of these lengths, if there are any."""
    if lengths:
        assert config.speculative_config is not None
        schedule = declaring_schedule(lengths, config.scheduler_config.max_num_seqs)
        config.speculative_config.num_speculative_tokens_per_batch_size = schedule


def _pass_on_drafter_settings(pair: Pair, speculation: SpeculativeConfig) -> None:
    """Move what the drafter's config.json says, in places where vLLM does not look, to where it does."""
    hf_config = speculation.draft_model_config.hf_config
    layers = stated_layers(pair)
    if layers and get_eagle3_aux_layers_from_config(speculation) is None:
        hf_config.eagle_aux_hidden_state_layer_ids = layers
    for name, value in overlooked_settings(pair).items():
        if getattr(hf_config, name, None) is None:
            setattr(hf_config, name, value)
