"""vLLM's entry points into Foredraft. They change nothing in a vLLM that Foredraft did not start."""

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


def cpu_platform() -> str | None:
    """The platform class that Foredraft has asked for in this process, if any."""
    return _PLATFORMS.get(os.environ.get(PLATFORM_VARIABLE, ""))


def register() -> None:
    if FILE_VARIABLE in os.environ:  # a replica started this engine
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
    register_speculative_method(
        LONG_CONTEXT_METHOD, "foredraft.engine.speculator_configs.LongContextDraftModel"
    )
    for method in METHODS.values():
        if not method.why_colocated:
            register_speculative_method(
                remote_method(method), f"foredraft.engine.speculator_configs.{method.name}"
            )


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
