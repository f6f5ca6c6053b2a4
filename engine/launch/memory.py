"""How a Drafter replica divides its share of a GPU. `foredraft plan` and the replica both ask here."""

import contextlib

from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.memory import DraftPass, MemorySplit, divide
from foredraft.drafters.checkpoints.checkpoint import PICKLE, UnreadError
from foredraft.drafters.checkpoints.drafter_config import stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.sizes import drafter_size
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.launch.options import drafter_options

MORE_ROOM = "raise drafter.gpus, or lower drafter.engine_args.max_num_seqs"


def drafter_memory(pair: Pair, gpu_bytes: int) -> MemorySplit | None:
    """On a GPU of `gpu_bytes` in all. None if the drafter's size cannot be read."""
    size = drafter_size(pair)
    if size is None:
        return None
    options, share = drafter_options(pair, on_cpu=False), pair.config.drafter.gpus
    method = method_of(pair)
    feature_width = 0
    if method.takes != "tokens":
        sources = len(stated_layers(pair) or range(3)) if method.takes == "layers" else 1
        feature_width = sources * pair.target.number("hidden_size")
    requests = int(options["max_num_seqs"])
    largest_pass = DraftPass(
        requests=requests,
        tokens=human_number(options["max_num_batched_tokens"]),
        logit_rows=requests * longest_proposal(pair) if method.drafts_a_block else requests,
        feature_width=feature_width,
    )
    utilisation = options["gpu_memory_utilization"] / share
    fixed = human_number(options.get("kv_cache_memory_bytes"))
    return divide([size], gpu_bytes * share, 1, utilisation, fixed, largest_pass.reserve(size))


def drafter_cache_bytes(pair: Pair, gpu_bytes: int) -> int | None:
    """None leaves it to vLLM, which measures, for a drafter whose size cannot be read."""
    if pair.separate and pair.separate.size() is None:
        with contextlib.suppress(UnreadError):
            pair.separate.file(PICKLE)  # which has no header to tell its size
    memory = drafter_memory(pair, gpu_bytes)
    if memory is None:
        return None
    if memory.kv_bytes <= 0:
        share = pair.config.drafter.gpus
        raise DeployError(f"drafter.gpus: {share:g} of this GPU leaves no room for a KV cache; {MORE_ROOM}")
    return memory.kv_bytes
