"""A worker that tells what its random generator would give, and of which a host may run several engines."""

import os

import numpy as np

from tests.engines.worker import Worker

# While this is set, to any value, vLLM does not ask for a NUMA node for each data-parallel CPU engine.
os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "0"


class SeededWorker(Worker):
    def draw_seed(self):
        """From the generator that gives a request without a seed its own."""
        return int(np.random.randint(2**62))
