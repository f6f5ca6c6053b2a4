"""A stand-in for a GPU, which switches back on what the CPU platform switches off.

vLLM's own GPU code runs on it: memory profiling, the extensible KV cache, every warm-up, and graph capture
and replay. It finds faults in order and bookkeeping. It has no real streams, allocator or compiler, so it
says nothing about speed, true memory use, or the GPU's kernels.
"""

WORKER = "tests.engines.standin.worker.StandInWorker"
UNFUSED_WORKER = "tests.engines.standin.worker.UnfusedWorker"
MEMORY_VARIABLE = "STAND_IN_MEGABYTES"  # the size of the device

# The engine options that undo Foredraft's defaults for a CPU. Piecewise graphs would need a compiler.
GPU_DEFAULTS = {
    "worker_cls": WORKER,
    "enforce_eager": False,
    "kv_cache_memory_bytes": None,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}
