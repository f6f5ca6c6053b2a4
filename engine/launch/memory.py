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

_DEFAULT_READ_LAYERS = 3  # of the target, for a drafter that names none


def drafter_memory(pair: Pair, gpu_bytes: int) -> MemorySplit | None:
    """How the drafter divides its share of a GPU of `gpu_bytes`. None if its size cannot be read."""
    size = drafter_size(pair)
    if size is None:
        return None
    options = drafter_options(pair, on_cpu=False)
    share = pair.config.drafter.gpus
    requests = int(options["max_num_seqs"])
    largest_pass = DraftPass(
        requests=requests,
        tokens=human_number(options["max_num_batched_tokens"]),
        logit_rows=requests * longest_proposal(pair) if method_of(pair).drafts_a_block else requests,
        feature_width=_feature_width(pair),
    )
    return divide(
        [size],
        gpu_bytes=gpu_bytes * share,
        ranks=1,
        utilisation=options["gpu_memory_utilization"] / share,  # the option is of the whole GPU
        kv_bytes=human_number(options.get("kv_cache_memory_bytes")),
        reserved=largest_pass.reserve(size),
    )


def _feature_width(pair: Pair) -> int:
    """How many numbers the drafter takes from the target for each token."""
    takes = method_of(pair).takes
    if takes == "tokens":
        return 0
    hidden_states = 1
    if takes == "layers":
        layers = stated_layers(pair)
        hidden_states = len(layers) if layers else _DEFAULT_READ_LAYERS
    return hidden_states * pair.target.number("hidden_size")


def drafter_cache_bytes(pair: Pair, gpu_bytes: int) -> int | None:
    """The size of the drafter's KV cache on a GPU of `gpu_bytes`.

    It is None for a drafter whose size cannot be read, and vLLM then measures what is free.
    """
    if pair.separate and pair.separate.size() is None:
        with contextlib.suppress(UnreadError):
            pair.separate.file(PICKLE)  # fetch it, since a pickle has no header to tell its size
    memory = drafter_memory(pair, gpu_bytes)
    if memory is None:
        return None
    if memory.kv_bytes <= 0:
        share = pair.config.drafter.gpus
        raise DeployError(f"drafter.gpus: {share:g} of this GPU leaves no room for a KV cache; {MORE_ROOM}")
    return memory.kv_bytes
