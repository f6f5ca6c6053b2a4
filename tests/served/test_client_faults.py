"""The Python client on a cluster that freezes, dies and is replaced. No call hangs, and no process ends."""

import contextlib
import socket
import subprocess
import sys
import time

import psutil
import pytest
import ray

import foredraft
from tests.support.models import CHECKPOINTS
from tests.support.processes import frozen
from tests.support.ray_client_server import RayClientServer
from tests.support.serving import ServeRun, free_port, write_config

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

TINY = {
    "model": str(CHECKPOINTS / "target"),
    "speculation": {"method": "none"},
    "target": {"engine_args": {"kv_cache_memory_bytes": "64M", "max_model_len": 1024, "max_num_seqs": 8}},
}
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
RAYS_PATIENCE_SECONDS = 75  # Ray would end a driver 60 s after the head's death


class Cluster:
    """A cluster with one application, and the three addresses that reach it."""

    def __init__(self, run, server):
        self._run = run
        self._server = server
        self.addresses = [run.ray_address, server.address, f"{run.url}/llm"]

    def processes(self):
        if self._run.process.poll() is not None:
            return []
        parent = psutil.Process(self._run.process.pid)
        return [parent, *parent.children(recursive=True), *self._server.processes()]

    def kill(self):
        processes = self.processes()
        for end in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        self._run.process.wait()


@contextlib.contextmanager
def running_cluster(folder, http_port, client_port):
    folder.mkdir()
    with ServeRun(folder, [write_config(folder, http_port, {"llm": TINY})], http_port) as run:
        run.wait_until_ready("/llm")
        with RayClientServer(run, client_port) as server:
            cluster = Cluster(run, server)
            try:
                yield cluster
            finally:
                cluster.kill()  # one that has been frozen is slow to shut down


@contextlib.contextmanager
def bystander(cluster):
    """Another process, which holds a client of each kind until it is told to exit."""
    program = f"""
import faulthandler, foredraft
clients = [foredraft.Client(address) for address in {cluster.addresses}]
print([client.generate("Hi", max_tokens=1).completion_tokens for client in clients], flush=True)
input()
faulthandler.dump_traceback_later(40)  # shows where an exit hangs
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "[1, 1, 1]\n"
            yield process
        finally:
            process.kill()


def exit_status(process):
    process.communicate("\n", timeout=45)
    return process.returncode


def begun_streams(clients, **options):
    for client in clients:
        client.generate("Hi", max_tokens=1)
    streams = [client.stream("Once", **ENDLESS, **options) for client in clients]
    for stream in streams:
        next(stream)
    return streams


@pytest.fixture(autouse=True)
def leave_ray():
    yield
    ray.shutdown()


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_connecting_ends_where_nothing_listens_or_answers(scheme):
    with pytest.raises(foredraft.UnavailableError, match="no Ray cluster at"):
        foredraft.Client(f"{scheme}127.0.0.1:{free_port()}", timeout=None)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(foredraft.TimedOutError):
        foredraft.Client(f"{scheme}127.0.0.1:{listener.getsockname()[1]}", timeout=1)
    assert not ray.is_initialized()


def test_a_frozen_cluster_times_out_and_serves_again_when_it_thaws(tmp_path):
    with running_cluster(tmp_path / "run", free_port(), free_port()) as cluster, bystander(cluster) as other:
        clients = [foredraft.Client(address) for address in cluster.addresses]
        streams = begun_streams(clients, timeout=3)
        with frozen(*cluster.processes()):
            for stream, client, address in zip(streams, clients, cluster.addresses, strict=True):
                with pytest.raises(foredraft.TimedOutError):
                    list(stream)
                with pytest.raises(foredraft.TimedOutError):
                    client.generate("Hi", timeout=0.5)
                with pytest.raises(foredraft.TimedOutError):
                    foredraft.Client(address, timeout=0.5).status()
            assert exit_status(other) == 1  # it cannot take leave of the head
        for client in clients:
            assert client.generate("Hi", max_tokens=1, timeout=60).completion_tokens == 1


def test_a_killed_cluster_fails_calls_that_have_no_timeout_and_ends_no_process(tmp_path):
    with running_cluster(tmp_path / "run", free_port(), free_port()) as cluster, bystander(cluster) as other:
        clients = [foredraft.Client(address, timeout=None) for address in cluster.addresses]
        streams = begun_streams(clients)
        cluster.kill()
        killed_at = time.monotonic()
        for stream, client in zip(streams, clients, strict=True):
            with pytest.raises(foredraft.UnavailableError):
                list(stream)
            with pytest.raises(foredraft.UnavailableError):
                client.status()
            assert "gave up" in str(client.batch(["Hi"] * 2000)[-1])
        time.sleep(max(killed_at + RAYS_PATIENCE_SECONDS - time.monotonic(), 0))
        assert exit_status(other) == 0


def test_clients_from_outside_reach_the_cluster_that_replaces_a_dead_one(tmp_path):
    ports = (free_port(), free_port())
    with running_cluster(tmp_path / "first", *ports) as first:
        _, remote, http = (foredraft.Client(address) for address in first.addresses)
        first.kill()
    with running_cluster(tmp_path / "second", *ports) as second:
        with pytest.raises(foredraft.UnavailableError, match="start a new process"):
            foredraft.Client(second.addresses[0])
        for client in (remote, http):
            assert client.generate("Hi", max_tokens=1, timeout=60).completion_tokens == 1


def test_a_driver_that_has_left_one_cluster_joins_another_under_the_same_job_id(tmp_path):
    job_ids = set()
    for name in ("first", "second"):
        with running_cluster(tmp_path / name, free_port(), free_port()) as cluster:
            with foredraft.Client(cluster.addresses[0]) as client:
                assert client.generate("Hi", max_tokens=1, timeout=60).completion_tokens == 1
            job_ids.add(ray.get_runtime_context().get_job_id())
            ray.shutdown()
    assert len(job_ids) == 1
