"""Import vLLM for the engine's process while the replica is importing it for itself.

An import takes a third of the start-up time on a CPU. vLLM spawns its engine afresh from a Ray actor,
because an actor cannot fork; a fork server is a clean process that can. Relies on `get_mp_context` reading
the start method as an attribute of `vllm.envs`.
"""

import multiprocessing
import multiprocessing.forkserver


def use_start_method(method: str) -> None:
    import vllm.envs

    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = method


def start_fork_server() -> None:
    """Call after setting the engine's environment, which the server keeps, and before importing vLLM."""
    multiprocessing.set_forkserver_preload(["foredraft.engine.cpu.preload"])
    multiprocessing.forkserver.ensure_running()
    use_start_method("forkserver")
