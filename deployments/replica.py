"""Preparing a replica's process for vLLM, which reads much of its environment as it is imported."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.hardware import Hardware
from foredraft.engine.plugins import cpu_environment


@dataclass(frozen=True)
class Launch:
    """What the application builder hands to a replica."""

    config: Config
    hardware: Hardware
    cpu_threads: int | None  # for each rank; None on a GPU
    base: Path  # what relative model folders are relative to

    @property
    def on_cpu(self) -> bool:
        return self.cpu_threads is not None


def prepare_process(launch: Launch, env: Mapping[str, str]) -> None:
    for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}.items():
        os.environ.setdefault(name, value)
    os.environ.pop("VLLM_API_KEY", None)  # the gateway guards the routes
    if launch.cpu_threads is not None:
        os.environ.update(cpu_environment(launch.cpu_threads))
    elif "HIP_VISIBLE_DEVICES" in os.environ:  # Ray sets only this on AMD, and vLLM refuses a mismatch
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(env)
    logging.getLogger("foredraft").parent = logging.getLogger("ray.serve")
