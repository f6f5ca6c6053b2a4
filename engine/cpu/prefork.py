"""Import vLLM for the engine's process while the replica is importing it for itself.

An import takes a third of the start-up time on a CPU. vLLM spawns its engine afresh from a Ray actor,
because an actor cannot fork. A fork server is a clean process that can, and it imports `preload.py` first.

Relies on vLLM's `get_mp_context` reading the start method as an attribute of `vllm.envs`.
"""

import multiprocessing
import multiprocessing.forkserver


def start_fork_server() -> None:
    """Start the fork server, and make vLLM start its engine from there.

    Call this after setting the engine's environment, which the server keeps, and before importing vLLM.
    """
    multiprocessing.set_forkserver_preload(["foredraft.engine.cpu.preload"])
    multiprocessing.forkserver.ensure_running()
    use_start_method("forkserver")


def use_start_method(method: str) -> None:
    """Make vLLM start its processes by this method of `multiprocessing`."""
    import vllm.envs

    # The environment variable takes only "fork" and "spawn".
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = method  # type: ignore[assignment]
