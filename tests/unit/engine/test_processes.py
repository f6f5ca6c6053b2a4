"""Signs of work in real processes, which stand in for an engine's."""

import subprocess
import sys
import time

import psutil
import pytest

from foredraft.cluster.policies.stall import Activity
from foredraft.engine.launch.processes import EngineProcesses
from tests.support.processes import is_alive
from tests.support.serving import wait_for

SPIN = "while True: pass"
SLEEP = "time.sleep(60)"
GROW = "kept = [(b'x' * 2**21, time.sleep(0.05)) for _ in range(100)]"
COMPILE = f"subprocess.run([sys.executable, '-S', '-c', {SPIN!r}])"
LOOK_SECONDS = 0.05


@pytest.fixture
def start():
    """Starts a process that runs a line of Python, from when its processes have been listed."""
    started = []

    def start(line, on_cpu=False):
        program = f"import subprocess, sys, time\nprint(flush=True)\ninput()\n{line}"
        core = psutil.Popen(
            [sys.executable, "-S", "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        core.stdout.readline()
        processes = EngineProcesses([core.pid], on_cpu)
        started.append((core, processes))
        core.stdin.write(b"\n")
        core.stdin.flush()
        return core, processes

    yield start
    for core, processes in started:
        processes.kill()
        core.communicate()


def wait_to_see(processes, activity):
    processes.activity()
    time.sleep(LOOK_SECONDS)
    wait_for(lambda: processes.activity() is activity, pause=LOOK_SECONDS)


@pytest.mark.parametrize(("line", "on_cpu"), [(SPIN, True), (GROW, False), (COMPILE, False)])
def test_computing_loading_and_compiling_are_work(start, line, on_cpu):
    _, processes = start(line, on_cpu)
    wait_to_see(processes, Activity.WORKING)
    wait_to_see(processes, Activity.WORKING)  # and not only as it begins


@pytest.mark.parametrize(("line", "on_cpu"), [(SLEEP, True), (SPIN, False)])
def test_waiting_is_no_work_and_neither_is_a_gpus_rank_that_spins(start, line, on_cpu):
    _, processes = start(line, on_cpu)
    for _ in range(4):
        assert processes.activity() is Activity.QUIET
        time.sleep(LOOK_SECONDS)


def test_a_stopped_rank_is_seen_and_is_killed_even_once_its_core_has_died(start):
    core, _ = start("subprocess.run(['sleep', '60'])")
    (rank,) = wait_for(core.children)
    wait_for(lambda: rank.name() == "sleep")
    processes = EngineProcesses([core.pid], on_cpu=False)
    rank.suspend()
    try:
        core.kill()
        core.wait()
        wait_to_see(processes, Activity.HALTED)
    finally:
        processes.kill()
    wait_for(lambda: not is_alive(rank))
