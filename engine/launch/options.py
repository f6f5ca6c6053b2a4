"""The `vllm serve` options that a configuration amounts to. Nothing here imports vLLM.

In `target_options` and `drafter_options` a later entry overrides an earlier one. So each lists Foredraft's
defaults, then the operator's `engine_args`, then what Foredraft must decide. None leaves vLLM's own default.
"""

from typing import Any

import msgspec

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.config.http_options import is_unmet
from foredraft.cluster.config.section import as_mapping, human_number
from foredraft.cluster.engine_settings import SECTION, DisaggregatedSettings, DrafterSkips, EngineSettings
from foredraft.cluster.placement.hardware import CUDA
from foredraft.cluster.placement.memory import UTILISATION
from foredraft.drafters.checkpoints.adapters import located_entries
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal
from foredraft.engine.launch.lengths import is_data_parallel, why_output_depends_on_drafts
from foredraft.engine.launch.proposals import has_model, why_no_lookup, why_not_trimmed
from foredraft.engine.launch.speculation import drafter_speculation, has_int8_drafter, target_speculation
from foredraft.engine.names import BORROWING_LOADER

AS_LONG_AS_FITS = -1  # as `max_model_len`: the model's own context, or as much as the cache holds

_CPU_STEP_TOKENS = 512  # a prefill chunk stalls running streams for this many tokens
_GPU_STEP_TOKENS = 16_384  # what a drafter expects of a target that sets no `max_num_batched_tokens`
_CPU_TARGET_CACHE_BYTES = 1792 << 20  # a context of over 4,096 tokens for the default pair
_CPU_DRAFTER_CACHE_BYTES = 512 << 20
_CPU_DRAFTER_REQUESTS = 256
_GPU_DRAFTER_REQUESTS = 1024
_CPU_DEADLINE_MS = 2000
_GPU_DEADLINE_MS = 100

CPU_DEFAULTS: dict[str, Any] = {
    "enforce_eager": True,
    "async_scheduling": False,  # there is no device whose work the scheduler could overlap
    "max_model_len": AS_LONG_AS_FITS,
    "max_num_seqs": 64,
    "max_num_batched_tokens": _CPU_STEP_TOKENS,
}

# A rehearsal leaves these out, so that a fleet's own configuration can be tried unchanged.
_GPU_ONLY = (
    "dtype",
    "kv_cache_dtype",
    "attention_backend",
    "attention_config",
    "block_size",
    "linear_backend",
    "lora_dtype",
)
# The target's options and variables that its drafter follows.
_FOLLOWED = (
    "trust_remote_code",
    "code_revision",
    "config_format",
    "download_dir",
    "hf_token",
    "max_model_len",
)
_ATTENTION_OPTIONS = ("attention_backend", "attention_config")
_FOLLOWED_ON_THE_SAME_GPUS = (*_ATTENTION_OPTIONS, "block_size")
# The target's options that go into its drafter's in some other way.
_READ_FOR_THE_DRAFTER = (
    "revision",
    "tokenizer",
    "hf_config_path",
    "hf_overrides",
    "dtype",
    "max_num_batched_tokens",
)
_FOLLOWED_VARIABLE_PREFIXES = ("HF_", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")


def target_options(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """The options of a target. On a GPU, vLLM's platform, graphs and asynchronous scheduling stand."""
    config = pair.config
    speculation = target_speculation(pair, on_cpu)
    defaults = _cpu_target_defaults(pair) if on_cpu else {}
    return {
        **defaults,
        "served_model_name": config.model,
        "enable_prompt_tokens_details": True,
        "per_request_spec_decode_metrics": "summary" if speculation else None,
        "distributed_executor_backend": "mp" if config.target.ranks > 1 else None,
        **engine_args(config, config.target),
        "model": pair.target.name,
        "revision": pair.target.revision,
        "lora_modules": located_entries(pair),
        "tensor_parallel_size": config.target.tensor_parallel_size,
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.engine.worker.extension.WorkerExtension",
        "additional_config": _additional_config(pair, on_cpu, is_drafter=False),
    }


def drafter_options(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """The options of an engine whose target is absent, so that only its speculator loads.

    See `drafters/hosting/hosted.py`.
    """
    config = pair.config
    speculation = drafter_speculation(pair, on_cpu)
    own_args = engine_args(config, config.drafter)
    defaults = _drafter_defaults(config, on_cpu)
    requests = human_number(own_args.get("max_num_seqs")) or defaults["max_num_seqs"]
    # The operator's utilisation is of the drafter's share of the GPU, and vLLM's is of the whole GPU.
    utilisation = float(own_args.get("gpu_memory_utilization", UTILISATION)) * config.drafter.gpus
    return {
        **defaults,
        "max_model_len": AS_LONG_AS_FITS,
        "max_num_batched_tokens": _largest_pass(pair, on_cpu, requests),
        "revision": pair.target.revision,
        **_followed_by_the_drafter(config, on_cpu),
        **own_args,
        "gpu_memory_utilization": None if on_cpu else utilisation,
        "model": pair.target.name,
        "hf_overrides": _absent_target_overrides(pair),
        "load_format": BORROWING_LOADER,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "disable_hybrid_kv_cache_manager": True,
        "async_scheduling": False,
        "distributed_executor_backend": "uni",
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.drafters.hosting.runner.DrafterExtension",
        "additional_config": _additional_config(pair, on_cpu, is_drafter=True),
    }


def engine_args(config: Config, pool: Pool) -> dict[str, Any]:
    """The operator's options for `pool`, without those that cannot take effect.

    In a rehearsal, those that only a GPU can take are left out too.
    """
    left_out = _GPU_ONLY if config.rehearsal else ()
    met = {key: value for key, value in pool.engine_args.items() if not is_unmet(key)}
    return {key: value for key, value in met.items() if _option_of(key) not in left_out}


def pool_environment(config: Config, pool: Pool) -> dict[str, str]:
    """The environment variables of `pool`.

    A drafter reads the target's configuration too, so it gets those of the target's that this takes.
    """
    followed = {name: value for name, value in config.target.env.items() if variable_shapes_the_drafter(name)}
    return followed | pool.env


def option_shapes_the_drafter(key: str) -> bool:
    """Whether a key of `target.engine_args` can change what `drafter_options` gives."""
    return _option_of(key) in (*_FOLLOWED, *_FOLLOWED_ON_THE_SAME_GPUS, *_READ_FOR_THE_DRAFTER)


def variable_shapes_the_drafter(name: str) -> bool:
    """Whether a drafter gets this variable of `target.env`."""
    return name.startswith(_FOLLOWED_VARIABLE_PREFIXES)


def cpu_cache_bytes(pool: Pool, is_drafter: bool) -> int:
    """The size of the KV cache of one CPU rank."""
    default = _CPU_DRAFTER_CACHE_BYTES if is_drafter else _CPU_TARGET_CACHE_BYTES
    return human_number(pool.engine_args.get("kv_cache_memory_bytes", default))


def _option_of(key: str) -> str:
    """The option that a key sets: `attention_config` for `attention_config.backend`."""
    option, _, _ = key.partition(".")
    return option


def _drafter_hardware(config: Config) -> str:
    return config.drafter.hardware or config.hardware[0]


def _additional_config(pair: Pair, on_cpu: bool, is_drafter: bool) -> dict[str, object]:
    """The operator's `additional_config`, with a section for the parts of Foredraft that run inside vLLM."""
    pool = pair.config.drafter if is_drafter else pair.config.target
    given = as_mapping(pool.engine_args.get("additional_config"))
    return {**given, SECTION: _engine_settings(pair, on_cpu, is_drafter).as_json()}


def _engine_settings(pair: Pair, on_cpu: bool, is_drafter: bool) -> EngineSettings:
    """The settings that the configuration decides. `configuration.py` adds those that depend on vLLM's."""
    config = pair.config
    may_be_trimmed = why_not_trimmed(pair) is None or config.speculation.verifies_adaptively
    is_search = longest_proposal(pair) > 0 and not has_model(pair)
    # A head costs too little to be worth skipping, and data-parallel engines must keep in step.
    may_skip = config.speculation.method == "draft_model" and not is_data_parallel(pair)
    runs_the_drafter = has_model(pair) and is_drafter == pair.is_remote
    asked_dtype = engine_args(config, config.target).get("dtype")
    settings = EngineSettings(
        uses_confidence=has_model(pair) and may_be_trimmed,
        capture_text=config.tracing.capture_text,
        drafter_skips=DrafterSkips.STEPS_FOR_GOOD if may_skip else DrafterSkips.NOTHING,
        looks_up=not is_drafter and why_no_lookup(pair) is None,
        drops_padding=is_search and why_output_depends_on_drafts(pair) is None,
        int8_drafter=on_cpu and runs_the_drafter and has_int8_drafter(pair),
        float32_products=on_cpu and asked_dtype in ("float32", "float"),
        learns=config.learning is not None,
    )
    if not pair.is_remote:
        return settings

    drafts_on_cpu = on_cpu or _drafter_hardware(config) == "cpu"
    default_deadline_ms = _CPU_DEADLINE_MS if drafts_on_cpu else _GPU_DEADLINE_MS
    settings = msgspec.structs.replace(settings, drafter_skips=DrafterSkips.STEPS_UNTIL_NEEDED)
    return DisaggregatedSettings(
        **msgspec.structs.asdict(settings),
        deadline_ms=config.drafter.deadline_ms or default_deadline_ms,
        overlap=config.drafter.overlap,
        eight_bit_features=config.drafter.eight_bit_features,
        gpu_share=config.drafter.gpus,
    )


def _cpu_target_defaults(pair: Pair) -> dict[str, Any]:
    defaults = CPU_DEFAULTS | {"kv_cache_memory_bytes": _CPU_TARGET_CACHE_BYTES}
    target_args = pair.config.target.engine_args
    if target_args.get("enable_lora"):  # vLLM then wants a step to hold a whole proposal of every request
        step_tokens = human_number(target_args.get("max_num_batched_tokens")) or _CPU_STEP_TOKENS
        whole_proposals = max(step_tokens // (longest_proposal(pair) + 1), 1)
        defaults["max_num_seqs"] = min(defaults["max_num_seqs"], whole_proposals)
    return defaults


def _drafter_defaults(config: Config, on_cpu: bool) -> dict[str, Any]:
    if on_cpu:
        return CPU_DEFAULTS | {
            "kv_cache_memory_bytes": _CPU_DRAFTER_CACHE_BYTES,
            "max_num_seqs": _CPU_DRAFTER_REQUESTS,
        }
    return {"max_num_seqs": _GPU_DRAFTER_REQUESTS, "dtype": config.target.engine_args.get("dtype")}


def _largest_pass(pair: Pair, on_cpu: bool, requests: int) -> int:
    """The rows of a drafter's largest pass: a target's whole step, or a whole proposal for every request."""
    default_step_tokens = _CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS
    asked_step_tokens = human_number(pair.config.target.engine_args.get("max_num_batched_tokens"))
    whole_step = (asked_step_tokens or default_step_tokens) + requests
    whole_proposals = requests * (longest_proposal(pair) + 2)
    return max(whole_step, whole_proposals)


def _followed_by_the_drafter(config: Config, on_cpu: bool) -> dict[str, Any]:
    """The target's options that a colocated drafter would run under too."""
    followed = set(_FOLLOWED)
    # An attention backend belongs to one maker's GPUs.
    drafts_on_cuda = _drafter_hardware(config) == CUDA.name
    has_same_maker = all((hardware == CUDA.name) == drafts_on_cuda for hardware in config.hardware)
    if has_same_maker and not on_cpu:
        followed.update(_FOLLOWED_ON_THE_SAME_GPUS)
    # vLLM refuses a backend that is named in both of these options, so the drafter's own replaces both.
    if any(_option_of(key) in _ATTENTION_OPTIONS for key in config.drafter.engine_args):
        followed.difference_update(_ATTENTION_OPTIONS)
    target_args = engine_args(config, config.target)
    return {key: value for key, value in target_args.items() if _option_of(key) in followed}


def _absent_target_overrides(pair: Pair) -> dict[str, Any]:
    """The `hf_overrides` that turn the target's config.json into that of the absent target."""
    overrides = pair.config.target.hf_overrides
    overrides["architectures"] = ["AbsentTarget"]
    if pair.separate is not None:  # only a native head is quantised as its target is
        overrides["quantization_config"] = None
    return overrides
