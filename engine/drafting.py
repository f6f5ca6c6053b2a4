"""Load a configuration's drafter, for the Drafter deployment."""

from importlib import import_module

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext

from foredraft.cluster.memory import cache_budget
from foredraft.drafters.hosted import HostedSpeculator
from foredraft.drafters.pair import Pair
from foredraft.drafters.sizes import drafter_size
from foredraft.engine.arguments import parse_arguments
from foredraft.engine.lengths import declaring_schedule, steered_lengths
from foredraft.engine.options import drafter_options


def load_drafter(pair: Pair, on_cpu: bool) -> HostedSpeculator:
    config, options = pair.config, drafter_options(pair, on_cpu)
    if on_cpu:
        import_module("foredraft.engine.cpu.loader")  # registers itself
    elif config.drafter.gpus < 1 and not options.get("kv_cache_memory_bytes"):
        # vLLM sizes its cache by watching the GPU's free memory, which a neighbour's start-up would upset.
        total = torch.cuda.get_device_properties(0).total_memory
        weights = size.weight_bytes if (size := drafter_size(pair)) else 0
        if (budget := cache_budget(total, weights, options["gpu_memory_utilization"])) <= 0:
            raise ValueError(
                f"drafter.gpus: {config.drafter.gpus:g} of this GPU leaves no room for a KV cache"
            )
        options["kv_cache_memory_bytes"] = budget
    if lengths := steered_lengths(pair):
        schedule = declaring_schedule(lengths, options["max_num_seqs"])
        options["speculative_config"]["num_speculative_tokens_per_batch_size"] = schedule
    arguments = AsyncEngineArgs.from_cli_args(parse_arguments(options))
    model = HostedSpeculator(arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER))
    model.warm_up()
    return model
