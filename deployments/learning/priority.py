"""How a trainer on the CPU shares its cores with the replicas that serve."""

import os
from contextlib import suppress

from foredraft.deployments.launch import Launch


def yield_to_serving(launch: Launch) -> None:
    """Unless the trainer has cores of its own, let this thread run only on idle ones.

    The threads that it starts from now on inherit that, as PyTorch's do at its first computation.
    """
    shares_cores = any(pool.on_cpu and not pool.is_for_learning for pool in launch.pools)
    if launch.on_cpu and shares_cores and not launch.spec.pool.cpus:
        with suppress(OSError):  # some sandboxes have no such policy
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
