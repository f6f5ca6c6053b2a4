"""The `speculative_config` of a target and of a drafter, as vLLM takes it. Nothing here imports vLLM."""

from foredraft.cluster.config.speculation import CPU_QUANTIZATION, NO_QUANTIZATION
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair, exceeds_drafter_context
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.names import BORROWING_LOADER, CPU_LOADER, LONG_CONTEXT_METHOD, remote_method

VERIFIER_KEYS = (
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "rejection_sample_method",
    "enable_adaptive_verification",
)
_DRAFTER_CHECKPOINT_KEYS = ("model", "subfolder", "revision", "code_revision", "quantization")
# Adaptive verification needs graphs. On a CPU, `engine/worker/proposer.py` trims the proposals.
_GPU_ONLY_KEYS = ("enable_adaptive_verification", "attention_backend", "moe_backend")
# Even a short match is right often enough to be worth a row that is nearly free.
_NGRAM_DEFAULTS = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}


def target_speculation(pair: Pair, on_cpu: bool) -> dict[str, object] | None:
    """The `speculative_config` of a target, or None if it decodes plainly."""
    method = method_of(pair)
    if not longest_proposal(pair):
        return None
    colocated = _colocated_speculation(pair, on_cpu, runs_the_drafter=not pair.is_remote)
    if not pair.is_remote:
        if method.name == "draft_model" and exceeds_drafter_context(pair):
            colocated["method"] = LONG_CONTEXT_METHOD
        return colocated

    # With a remote drafter the target only verifies. It reads the drafter's checkpoint only to learn which
    # hidden states to send.
    sends_features = method.takes != "tokens"
    kept_keys = VERIFIER_KEYS + _DRAFTER_CHECKPOINT_KEYS if sends_features else VERIFIER_KEYS
    remote: dict[str, object] = {"method": remote_method(method)}
    remote.update({key: value for key, value in colocated.items() if key in kept_keys})
    if sends_features:
        remote["draft_tensor_parallel_size"] = 1
    return remote


def drafter_speculation(pair: Pair, on_cpu: bool) -> dict[str, object]:
    """The `speculative_config` of a Drafter replica."""
    speculation = _colocated_speculation(pair, on_cpu, runs_the_drafter=True)
    speculation.pop("enable_adaptive_verification", None)  # the target does that
    if pair.separate is None:  # a native head, inside the target's checkpoint
        loader = BORROWING_LOADER
    elif on_cpu:
        loader = CPU_LOADER
    else:
        loader = "auto"
    return {"draft_load_config": {"load_format": loader}, **speculation}


def has_int8_drafter(pair: Pair) -> bool:
    """Whether the drafter's weights are rounded to 8 bits on a CPU. A draft model's are by default.

    A rehearsal takes any format of a GPU's to mean this one.
    """
    speculation = pair.config.speculation
    if speculation.quantization is None:
        return speculation.method == "draft_model"
    return speculation.quantization != NO_QUANTIZATION


def _leaves_quantization_to_vllm(pair: Pair, on_cpu: bool, runs_the_drafter: bool) -> bool:
    """Whether this engine's vLLM is told of `speculation.quantization`. Raises if a CPU cannot run it."""
    config = pair.config
    asked = config.speculation.quantization
    if asked in (None, NO_QUANTIZATION) or config.rehearsal or method_of(pair).checkpoint == "refused":
        return False
    if not runs_the_drafter:
        return asked != CPU_QUANTIZATION
    if on_cpu and asked != CPU_QUANTIZATION:
        raise DeployError(f"speculation.quantization: a drafter on a CPU takes int8 or none, not {asked!r}")
    if not on_cpu and asked == CPU_QUANTIZATION:
        raise DeployError("speculation.quantization: int8 is for a drafter on a CPU; on a GPU, use fp8")
    return not on_cpu


def _colocated_speculation(pair: Pair, on_cpu: bool, runs_the_drafter: bool) -> dict[str, object]:
    """The `speculative_config` with which vLLM would draft inside the target."""
    method = method_of(pair)
    speculation: dict[str, object] = {
        "method": method.vllm_name,
        "num_speculative_tokens": longest_proposal(pair),
        **pair.config.speculation.options,
    }
    if _leaves_quantization_to_vllm(pair, on_cpu, runs_the_drafter):
        speculation["quantization"] = pair.config.speculation.quantization
    else:
        speculation.pop("quantization", None)
    drafter = pair.separate
    if drafter and drafter.subfolder:
        speculation["subfolder"] = drafter.subfolder
    elif drafter:
        speculation["model"] = drafter.name
        if drafter.revision:
            speculation["revision"] = drafter.revision
    if method.name.startswith("ngram") and speculation.keys().isdisjoint(_NGRAM_DEFAULTS):
        speculation.update(_NGRAM_DEFAULTS)
    if on_cpu:
        for key in _GPU_ONLY_KEYS:
            speculation.pop(key, None)
    return speculation
