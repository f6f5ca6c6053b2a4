"""Training on several GPUs, or on several sets of cores, through Ray Train.

Ray Train reserves the workers, joins them in a process group, and has them share their gradients. Each holds
a `DeviceLearner` with its share of the examples, and does what the `WorkerGroup` tells all of them. They
connect to it directly, so that no example passes through Ray's object store a second time.
"""

import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.connection import Client as connect
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from multiprocessing.context import AuthenticationError
from pathlib import Path
from statistics import fmean
from typing import TypeVar, cast

import ray
from ray.exceptions import RayError

from foredraft.cluster.placement.hardware import HARDWARE_LABEL, selectors
from foredraft.cluster.policies.gate import Replay
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.priority import yield_to_serving
from foredraft.drafters import training_packages
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.buffer import BufferLimits, Contents
from foredraft.drafters.learning.examples import Encoded
from foredraft.drafters.learning.learner import CheckpointFiles, NotANumberError, Trained
from foredraft.engine.launch.options import pool_environment

_POLL_SECONDS = 1
_STOP_SECONDS = 10
_KEY_BYTES = 32
_LEAST_CORES = 0.01
_COLLECTIVE = ("train", "choose_vocabulary")

Result = TypeVar("Result")


class WorkerError(Exception):
    """A worker has died, or could not start. The group is of no further use."""


@dataclass(frozen=True)
class _Job:
    """What each worker starts from."""

    launch: Launch
    limits: BufferLimits
    address: tuple[str, int]  # of the group
    key: bytes


@dataclass(frozen=True)
class _Order:
    """A call of a learner's method."""

    method: str
    arguments: tuple[object, ...] = ()


class WorkerGroup:
    """A `Learner` that is several workers. Making it waits until Ray has room for them."""

    def __init__(self, launch: Launch, limits: BufferLimits) -> None:
        training_packages.require_training_packages()
        self._connections: list[Connection] = []  # by rank
        paths = [str(training_packages.FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = pool_environment(launch.config, launch.spec.pool) | {"PYTHONPATH": os.pathsep.join(paths)}
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as listener:
            job = _Job(launch, limits, listener.getsockname(), secrets.token_bytes(_KEY_BYTES))
            fit = ray.remote(_fit).options(num_cpus=0, max_retries=0, runtime_env={"env_vars": variables})
            self._fitting = fit.remote(job)
            try:
                self._admit(listener, job.key, launch.spec.pool.ranks)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        """End the workers, which Ray Train then frees."""
        for connection in self._connections:
            connection.close()
        _, running = ray.wait([self._fitting], timeout=_STOP_SECONDS)
        if running:
            ray.cancel(self._fitting, force=True)

    def add(self, examples: Sequence[tuple[int, Encoded]]) -> None:
        workers = len(self._connections)
        shares = [[each for each in examples if each[0] % workers == rank] for rank in range(workers)]
        self._give([_Order("add", (share,)) for share in shares])

    def contents(self) -> Contents:
        parts = self._ask_all(Contents, "contents")
        return Contents(
            requests=sum(part.requests for part in parts),
            tokens=sum(part.tokens for part in parts),
            held_out=sum(part.held_out for part in parts),
            bytes=sum(part.bytes for part in parts),
            can_train=all(part.can_train for part in parts),
        )

    def start_from(self, weights: bytes | None) -> None:
        self._ask_all(object, "start_from", weights)

    def choose_vocabulary(self) -> None:
        self._ask_all(object, "choose_vocabulary")

    def train(self, steps: int) -> Trained:
        parts = self._ask_all(Trained, "train", steps)
        return Trained(steps, sum(part.tokens for part in parts), fmean(part.loss for part in parts))

    def checkpoint(self) -> CheckpointFiles:
        return cast(CheckpointFiles, self._give([_Order("checkpoint")])[0])

    def convert(self, offered: CheckpointFiles) -> CheckpointFiles:
        return cast(CheckpointFiles, self._give([_Order("convert", (offered,))])[0])

    def replay(self, weights: bytes | None) -> list[Replay]:
        return [replay for part in self._ask_all(list, "replay", weights) for replay in part]

    def save_state(self, file: Path) -> None:
        self._give([_Order("save_state", (file,))])

    def load_state(self, file: Path) -> None:
        self._ask_all(object, "load_state", file)

    def _ask_all(self, kind: type[Result], method: str, *arguments: object) -> list[Result]:
        return cast(list[Result], self._give([_Order(method, arguments)] * len(self._connections)))

    def _give(self, orders: list[_Order]) -> list[object]:
        """Give the first workers an order each. Return their answers, or raise the first one's error."""
        connections = self._connections[: len(orders)]
        try:
            for connection, order in zip(connections, orders, strict=True):
                connection.send(order)
            answers = [self._receive(connection) for connection in connections]
        except (EOFError, OSError):
            raise WorkerError("a worker of Ray Train has died") from None
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def _receive(self, connection: Connection) -> object:
        while not connection.poll(_POLL_SECONDS):  # it may be waiting for a worker that has died
            self._require_running()
        return connection.recv()

    def _admit(self, listener: socket.socket, key: bytes, workers: int) -> None:
        listener.settimeout(_POLL_SECONDS)
        by_rank: dict[int, Connection] = {}
        while len(by_rank) < workers:
            self._require_running()
            with suppress(TimeoutError, AuthenticationError, EOFError):
                connection = Connection(listener.accept()[0].detach())
                deliver_challenge(connection, key)
                answer_challenge(connection, key)
                by_rank[connection.recv()] = connection
        self._connections = [by_rank[rank] for rank in range(workers)]

    def _require_running(self) -> None:
        ended, _ = ray.wait([self._fitting], timeout=0)
        if not ended:
            return
        try:
            cause = ray.get(self._fitting)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
        raise WorkerError(f"Ray Train has stopped: {cause}")


def _fit(job: _Job) -> str:
    """Run the workers until they end, and return why they did. This process can import Ray Train."""
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchConfig, TorchTrainer

    spec = job.launch.spec
    workers = spec.pool.ranks
    resources = {"CPU": (spec.pool.cpus or 0) / workers, "GPU": spec.gpus / workers}
    if not any(resources.values()):  # a placement group must reserve something
        resources["CPU"] = _LEAST_CORES
    scaling = ScalingConfig(  # type: ignore[call-arg]  # mypy sees the class of Ray Train's first version
        num_workers=workers,
        use_gpu=spec.gpus > 0,
        resources_per_worker={name: amount for name, amount in resources.items() if amount},
        placement_strategy="STRICT_PACK",
        label_selector=_selector(job.launch),
    )
    with tempfile.TemporaryDirectory(prefix="foredraft-") as storage:
        trainer = TorchTrainer(
            partial(_work, job),
            scaling_config=scaling,
            torch_config=TorchConfig(backend="gloo" if spec.on_cpu else "nccl"),
            run_config=RunConfig(storage_path=storage),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            return str(error).strip().splitlines()[-1]
    return "its workers have ended"


def _selector(launch: Launch) -> dict[str, str] | None:
    """Return the selector for the trainer's hardware. Ray Train takes one, so it must suit this cluster."""
    choices = selectors(launch.spec.hardware)
    if not choices:
        return None
    by_card, by_label = choices
    labels = [node.get("Labels", {}).get(HARDWARE_LABEL, "") for node in ray.nodes() if node["Alive"]]
    return by_label if launch.spec.hardware.name in map(str.lower, labels) else by_card


def _work(job: _Job) -> None:
    """Be one worker, until the group hangs up."""
    import ray.train.torch
    import torch

    from foredraft.drafters.learning.training import DeviceLearner, Teamwork

    import_module("speculators")
    launch = job.launch
    yield_to_serving(launch)
    context = ray.train.get_context()
    if launch.cpu_threads is not None:
        torch.set_num_threads(launch.cpu_threads)
    device = torch.device("cpu") if launch.on_cpu else ray.train.torch.get_device()
    share_gradients = torch.nn.parallel.DistributedDataParallel
    team = Teamwork(device, context.get_world_rank(), context.get_world_size(), share_gradients)
    learner = DeviceLearner(Pair.open(launch.config, launch.base), job.limits, team)

    with suppress(EOFError, ConnectionError), connect(job.address, authkey=job.key) as connection:
        connection.send(team.rank)
        while True:
            order: _Order = connection.recv()
            try:
                answer = getattr(learner, order.method)(*order.arguments)
            except (NotANumberError, ValueError, OSError) as error:
                # If one worker left a collective alone, the others would wait for it.
                if order.method in _COLLECTIVE and not isinstance(error, NotANumberError):
                    raise
                answer = error
            connection.send(answer)
