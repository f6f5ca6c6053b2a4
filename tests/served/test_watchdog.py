"""The watchdog, beside real processes that stand in for a replica and for its engine."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.processes import is_alive
from tests.support.serving import wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]

FROZEN_SECONDS = 1
REPLICA = f"""
import asyncio, subprocess, sys, time
from foredraft.deployments.watchdog import Watchdog

async def main(stage):
    watchdog = Watchdog({FROZEN_SECONDS})
    print(subprocess.Popen(["sleep", "60"]).pid, flush=True)
    if stage != "loading":
        watchdog.start_beating()
    if stage == "serving":
        await asyncio.sleep(60)
    time.sleep(60)

asyncio.run(main(sys.argv[1]))
"""


@contextlib.contextmanager
def replica_and_engine(stage):
    with subprocess.Popen([sys.executable, "-c", REPLICA, stage], stdout=subprocess.PIPE) as replica:
        family = [psutil.Process(replica.pid), psutil.Process(int(replica.stdout.readline()))]
        try:
            yield family
        finally:
            for process in filter(is_alive, family):
                process.kill()


def wait_until_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), what="the replica and its engine to end")


def test_a_replica_is_left_alone_while_it_loads_or_serves_and_ended_with_its_engine_once_stopped():
    with replica_and_engine("loading") as loading, replica_and_engine("serving") as serving:
        time.sleep(2 * FROZEN_SECONDS)
        assert all(map(is_alive, loading + serving))
        loading[0].suspend()
        serving[0].suspend()
        wait_until_gone(loading + serving)


def test_a_replica_whose_loop_is_stuck_is_ended():
    with replica_and_engine("stuck") as family:
        wait_until_gone(family)


def test_an_engine_ends_with_a_killed_replica():
    with replica_and_engine("loading") as (replica, engine):
        replica.kill()
        wait_until_gone([engine])
