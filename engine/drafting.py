"""Load a configuration's drafter, for the Drafter deployment."""

from pathlib import Path

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext

from foredraft.cluster.config import Config
from foredraft.cluster.memory import cache_budget
from foredraft.drafters.checkpoints import weight_bytes
from foredraft.drafters.hosted import HostedSpeculator
from foredraft.engine.arguments import parse_arguments
from foredraft.engine.options import drafter_options


def load_drafter(config: Config, on_cpu: bool, base: Path) -> HostedSpeculator:
    options = drafter_options(config, on_cpu, base)
    speculation = options["speculative_config"]
    if on_cpu:
        from foredraft.engine.cpu.loader import LOAD_FORMAT

        speculation["draft_load_config"] = {"load_format": LOAD_FORMAT}
    elif config.drafter.gpus < 1 and not options.get("kv_cache_memory_bytes"):
        # vLLM sizes its cache by watching the GPU's free memory, which a neighbour's start-up would upset.
        total = torch.cuda.get_device_properties(0).total_memory
        weights = weight_bytes(speculation["model"], speculation.get("revision"))
        if (budget := cache_budget(total, weights, options["gpu_memory_utilization"])) <= 0:
            raise ValueError(
                f"drafter.gpus: {config.drafter.gpus:g} of this GPU leaves no room for a KV cache"
            )
        options["kv_cache_memory_bytes"] = budget
    arguments = AsyncEngineArgs.from_cli_args(parse_arguments(options))
    model = HostedSpeculator(arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER))
    model.warm_up()
    return model
