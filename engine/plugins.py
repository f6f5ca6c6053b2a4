"""vLLM's entry points into Foredraft. They change nothing in a vLLM that Foredraft did not start.

vLLM calls `cpu_platform` and `register` in every one of its processes, wherever Foredraft is installed. So
each acts only on environment variables that Foredraft sets, and imports vLLM only then.
"""

import os

from foredraft.engine.failures import FILE_VARIABLE, record_first_cause
from foredraft.engine.startup import EXPECTED, hide_warnings

PLATFORM_VARIABLE = "FOREDRAFT_PLATFORM"

_PLATFORMS = {
    "cpu": "foredraft.engine.cpu.platform.ForedraftCpuPlatform",
    # These only build configurations, for `foredraft check`.
    "mi300x": "foredraft.engine.preview.rocm.DescribedInstinct",
    "mi355x": "foredraft.engine.preview.rocm.DescribedInstinct",
    "cuda": "foredraft.engine.preview.cuda.DescribedCuda",
}
_CONFIGS_MODULE = "foredraft.engine.speculator_configs"


def cpu_platform() -> str | None:
    """The platform class that Foredraft has asked for in this process, if any."""
    if FILE_VARIABLE in os.environ:  # an engine or a rank can fail before vLLM calls `register` in it
        record_first_cause()
    return _PLATFORMS.get(os.environ.get(PLATFORM_VARIABLE, ""))


def register() -> None:
    """Register Foredraft's speculative methods, and on the CPU platform its choice of models."""
    started_by_a_replica = FILE_VARIABLE in os.environ
    if started_by_a_replica:
        record_first_cause()
        register_methods()
    if os.environ.get(PLATFORM_VARIABLE) == "cpu":
        from foredraft.engine.cpu.models import prefer_native_models

        prefer_native_models()


def register_methods() -> None:
    """Tell vLLM of the speculative methods in `engine/speculator_configs.py`."""
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    from foredraft.drafters.methods import METHODS
    from foredraft.engine.names import LONG_CONTEXT_METHOD, remote_method

    hide_warnings(EXPECTED)
    register_speculative_method(LONG_CONTEXT_METHOD, f"{_CONFIGS_MODULE}.LongContextDraftModel")
    for method in METHODS.values():
        can_be_remote = not method.why_colocated
        if can_be_remote:
            register_speculative_method(remote_method(method), f"{_CONFIGS_MODULE}.{method.name}")


def cpu_environment(threads: int) -> dict[str, str]:
    """What a process must have set before it imports vLLM, to run it on the CPU platform."""
    return {
        PLATFORM_VARIABLE: "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # else vLLM finds no GPU driver and disables Triton
        "HIP_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
