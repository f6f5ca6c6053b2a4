"""Make the CPU platform configure an engine as a GPU's platform would."""

import contextlib
from unittest.mock import patch

from tests.engines.standin import UNFUSED_WORKER, WORKER


@contextlib.contextmanager
def gpu_configuration():
    """Needed wherever a configuration is built or copied: in the front end, and in each worker."""
    from vllm.v1.attention.backend import AttentionCGSupport

    from foredraft.engine.cpu.attention import PagedBuilder
    from foredraft.engine.cpu.platform import ForedraftCpuPlatform

    update_for_cpu = ForedraftCpuPlatform.check_and_update_config

    def update(config):
        capture_sizes = config.compilation_config.cudagraph_capture_sizes
        update_for_cpu(config)
        config.compilation_config.cudagraph_capture_sizes = capture_sizes
        config.kernel_config.enable_jit_warmup = True
        cache = config.cache_config
        if not cache._extensible_kv_cache_resolved:
            cache.enable_extensible_kv_cache = cache.kv_cache_memory_bytes is None
            cache._extensible_kv_cache_resolved = True

    with (
        patch.object(ForedraftCpuPlatform, "support_static_graph_mode", lambda *_: True),
        patch.object(ForedraftCpuPlatform, "check_and_update_config", staticmethod(update)),
        # As vLLM's Triton and ROCm backends, whose metadata also only refers to the runner's buffers.
        patch.object(PagedBuilder, "_cudagraph_support", AttentionCGSupport.ALWAYS),
    ):
        yield


def configuring(pool):
    """The context in which to build the engine of this pool."""
    is_stand_in = pool.engine_args.get("worker_cls") in (WORKER, UNFUSED_WORKER)
    return gpu_configuration() if is_stand_in else contextlib.nullcontext()
