"""What a Target and a Drafter replica both do before they load a model.

vLLM reads much of its environment as it is imported, so all of this comes before that import.
"""

import hmac
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ray import serve

from foredraft.cluster.config.http_options import VLLM_KEY_VARIABLE
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments import ray_internals
from foredraft.deployments.launch import Launch
from foredraft.deployments.log_file import keep_log_file
from foredraft.deployments.start_attempt import StartAttempt
from foredraft.deployments.startup import preflight
from foredraft.deployments.watchdog import Watchdog
from foredraft.drafters.checkpoints.download import download
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.causes import cause_of
from foredraft.engine.failures import diagnose
from foredraft.engine.launch.options import pool_environment
from foredraft.engine.names import SECRET_VARIABLE
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment

_CLUSTER_KEY_NAME = "foredraft/drafter-secret"  # in Ray's key-value store
_SECRET_BYTES = 32
_OPTIONS_THAT_CHOOSE_FILES = ("load_format", "ignore_patterns", "model_weights", "draft_load_config")
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"

logger = logging.getLogger(__name__)


@asynccontextmanager
async def starting(launch: Launch) -> AsyncIterator[Pair]:
    """Prepare this replica, and yield its checkpoints. The body of the `with` statement loads them.

    Faults that may pass are waited out. Any failure is recorded for the next replica, and is a `DeployError`.
    """
    keep_log_file()
    watchdog = Watchdog()
    attempt = StartAttempt(launch)
    await attempt.begin()
    try:
        yield await _prepare_patiently(launch, attempt)
    except Exception as error:
        # The body raises a `DeployError` in place of what it met, which says more about the outlook.
        cause = diagnose(error.__context__ or error)
        message = cause_of(error).text
        attempt.fail(message, cause.outlook)
        raise DeployError(message) from (None if isinstance(error, DeployError) else error)
    attempt.succeed()
    watchdog.start_beating()


async def _prepare_patiently(launch: Launch, attempt: StartAttempt) -> Pair:
    pair = await attempt.patiently(partial(prepare_replica, launch, drafter_secret()))
    if attempt.follows_hub_failure:  # vLLM needs more of the hub than is downloaded here
        for checkpoint in (pair.target, pair.drafter):
            await attempt.patiently(checkpoint.require_hub)
    attempt.stop_waiting()
    return pair


def drafter_secret() -> bytes:
    """Return the secret that admits this application's targets to its drafters.

    It depends only on the cluster and the application's name, so replicas of any two configs share it.
    """
    ray_internals.store_put(_CLUSTER_KEY_NAME, secrets.token_bytes(_SECRET_BYTES), overwrite=False)
    cluster_key = ray_internals.store_get(_CLUSTER_KEY_NAME)
    assert cluster_key is not None
    return hmac.digest(cluster_key, serve.get_replica_context().app_name.encode(), "sha256")


def prepare_replica(launch: Launch, secret: bytes) -> Pair:
    """Set this process's environment, and return the checked checkpoints of the target and the drafter.

    Raises `DeployError` if the models do not fit each other, or cannot be loaded on this node. If that is a
    `PassingError`, it may be called again.
    """
    _set_environment(launch, secret)

    pair = Pair.open(launch.config, launch.base)
    findings = review(pair)
    findings.require()
    for advice in findings.advice:
        logger.warning("%s", advice)

    checkpoints = pair.loaded_by(launch.spec.is_drafter)
    if launch.on_cpu:
        preflight.check_memory(pair, [launch.spec])
    else:
        _require_gpus(launch.spec)
    for checkpoint in checkpoints:
        if _loads_the_usual_files(launch):
            download(checkpoint)
        if launch.on_cpu:
            checkpoint.read_ahead()

    models = " and ".join(checkpoint.location for checkpoint in checkpoints)
    logger.info("Loading %s on %s.", models or "the MTP head", _describe_hardware(launch))
    return pair


def _loads_the_usual_files(launch: Launch) -> bool:
    """Return whether no option has vLLM choose other files of a repository than its safetensors."""
    options = [*launch.spec.pool.engine_args, *launch.config.speculation.options]
    return not any(option.startswith(_OPTIONS_THAT_CHOOSE_FILES) for option in options)


def _describe_hardware(launch: Launch) -> str:
    name = launch.spec.hardware.name
    if launch.on_cpu and launch.spec.gpus > 0:
        return f"{name} (rehearsed on the CPU)"
    return name


def _set_environment(launch: Launch, secret: bytes) -> None:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if launch.cpu_threads is not None:
        os.environ.update(cpu_environment(launch.cpu_threads))
    else:
        os.environ.pop(PLATFORM_VARIABLE, None)
        if "HIP_VISIBLE_DEVICES" in os.environ:  # Ray sets only this on AMD, and vLLM refuses a mismatch
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(pool_environment(launch.config, launch.spec.pool))
    os.environ.pop(VLLM_KEY_VARIABLE, None)  # the gateway guards the routes, and sends a target no key
    os.environ[SECRET_VARIABLE] = secret.hex()


def _require_gpus(spec: DeploymentSpec) -> None:
    """Raise unless PyTorch sees the GPUs that Ray gave this replica.

    They are counted in another process, since HIP reads its environment once and vLLM has yet to finish that.
    """
    counting = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if counting.returncode:
        _, _, last_line = counting.stderr.strip().rpartition("\n")
        raise RuntimeError(f"counting the GPUs ended with code {counting.returncode}: {last_line}")
    visible = int(counting.stdout.split()[-1])
    if visible < max(spec.gpus, 1):
        raise DeployError(
            f"hardware: Ray gave this replica {spec.needs()}, but PyTorch sees {visible}; "
            "check its driver, or set `rehearsal: true` to compute on the CPU"
        )
