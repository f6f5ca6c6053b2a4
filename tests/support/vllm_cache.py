"""What vLLM itself makes of a target's memory on an MI300X, to compare `foredraft plan` with.

The process builds each pipeline stage of the real model classes on PyTorch's `meta` device, and takes the
layers through the functions that vLLM's engine core calls as it starts. It reads a pickled list of pairs,
each with the length of a request, and prints one line of JSON.
"""

import itertools
import json
import os
import pickle
import sys
import traceback
from unittest.mock import Mock, patch

from foredraft.engine.preview import checks  # noqa: F401  # prepares vLLM

# isort: split
import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.config.utils import replace
from vllm.distributed import get_pp_group, get_tp_group, parallel_state
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity, resolve_kv_cache_block_sizes
from vllm.v1.request import Request
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from foredraft.engine.launch.configuration import configure_target
from foredraft.engine.launch.proposals import has_model
from foredraft.engine.preview import loading


def _take_the_place(group, rank, size):
    """Make a process group of one say that this is one rank of several."""
    group.world_size = size
    group.ranks = list(range(size))
    group.rank = rank
    group.rank_in_group = rank


def _layers_of(config):
    return get_layers_from_vllm_config(config, AttentionLayerBase)


def _build(config, **arguments):
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        return initialize_model(config, **arguments)


def _build_stage(pair, stage):
    """Return the configuration, with the stage's layers in it, and the target's part on this stage."""
    _arguments, config = configure_target(pair, on_cpu=False)
    parallel = config.parallel_config
    _take_the_place(get_tp_group(), 0, parallel.tensor_parallel_size)
    _take_the_place(get_pp_group(), stage, parallel.pipeline_parallel_size)
    _take_the_place(parallel_state.get_dp_group(), 0, parallel.data_parallel_size)
    _ROPE_DICT.clear()
    with set_current_vllm_config(config):
        target = _build(config)
        speculation = config.speculative_config
        if speculation and has_model(pair) and not pair.is_remote and get_pp_group().is_last_rank:
            of_the_target = set(_layers_of(config))
            prefix = "draft_model" if pair.config.speculation.method == "draft_model" else ""
            drafting = loading._config_for_the_drafter(config, speculation)
            if prefix:
                drafting = replace(drafting, model_config=speculation.draft_model_config)
            _build(drafting, model_config=speculation.draft_model_config, prefix=prefix)
            for name, layer in _layers_of(config).items():
                layer.is_draft_layer = name not in of_the_target
        current_platform.update_block_size_for_backend(config)
    return config, target


def _layer_configs(config):
    with set_current_vllm_config(config):
        return get_kv_cache_layer_configs(config)


def _requests_held(config, cache, tokens):
    """Count the requests to which vLLM's cache manager gives blocks for a prompt and then for two rounds."""
    scheduler_block_size, hash_block_size = resolve_kv_cache_block_sizes(cache, config)
    manager = KVCacheManager(
        kv_cache_config=cache,
        max_model_len=config.model_config.max_model_len,
        max_in_flight_tokens=config.max_in_flight_tokens,
        enable_caching=False,
        scheduler_block_size=scheduler_block_size,
        hash_block_size=hash_block_size,
    )
    step = config.scheduler_config.max_num_batched_tokens
    ends = [*range(step, tokens - 2, step), tokens - 2, tokens - 1, tokens]
    for held in itertools.count():
        request = Request(str(held), [0] * tokens, SamplingParams(), None)
        for end in ends:
            if manager.allocate_slots(request, end - request.num_computed_tokens) is None:
                return held
            request.num_computed_tokens = end


def measure(pair, request_tokens):
    options = pair.config.target.engine_args
    stages = [_build_stage(pair, stage) for stage in range(options.get("pipeline_parallel_size", 1))]
    cache_bytes = [options["kv_cache_memory_bytes"]] * len(stages)
    config = stages[0][0]
    layers = [_layer_configs(each) for each, _ in stages]
    backends = {layer.get_attn_backend() for each, _ in stages for layer in _layers_of(each).values()}
    with set_current_vllm_config(config):
        layouts = [layout.name for layout in get_supported_kv_cache_layouts(backends)]
    resolve_kv_cache_layout(config, [layouts], [layer for stage in layers for layer in stage.values()])
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    cache = kv_cache_planning.get_kv_cache_configs(config, layers, cache_bytes, groups)[0]
    tokens, _concurrency = get_kv_cache_capacity(config, cache)
    return {
        "kv_tokens": tokens,
        "requests": _requests_held(config, cache, request_tokens),
        "weight_bytes": [sum(weight.nbytes for weight in target.parameters()) for _, target in stages],
    }


def main():
    loading._join_a_process_group_of_one()
    loading._stand_in_for_flash_attention()
    torch.cuda.Stream = Mock  # some layers ask for these as they are built
    torch.cuda.Event = Mock
    torch.cuda.current_device = lambda: "meta"
    answers = []
    for pair, request_tokens in pickle.load(sys.stdin.buffer):
        try:
            with patch.dict(os.environ, pair.config.target.env):
                answers.append(measure(pair, request_tokens))
        except Exception:  # so that only its own case fails
            answers.append({"error": traceback.format_exc()})
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
