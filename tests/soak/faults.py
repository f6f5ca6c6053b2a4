"""What the soak does to the application while it serves."""

import contextlib
import random
import time

import psutil

from tests.support.changing import applied, kill_controller
from tests.support.processes import frozen, is_alive
from tests.support.serving import write_config
from tests.support.statuses import has_answered

STALL_SECONDS = 10


class Faults:
    """Each public method is one kind of fault. It returns False if it has no victim just now."""

    def __init__(self, app, args, port):
        self.spared = set()  # the pids of the replicas that are left alone
        self._app = app
        self._args = args
        self._port = port
        self._frozen_for_good = []

    def kill_target(self):
        return _kill(self._replica("targets"))

    def kill_engine(self):
        return _kill(self._engine())

    def kill_drafter(self):
        return _kill(self._replica("drafters"))

    def kill_controller(self):
        kill_controller()
        return True

    def freeze_target(self):
        return _freeze(self._replica("targets"))

    def freeze_engine(self):
        return _freeze(self._engine())

    def freeze_drafter(self):
        return _freeze(self._replica("drafters"))

    def freeze_engine_for_good(self):
        """Freeze an engine and leave it so. Its replica must be replaced."""
        engine = self._engine()
        for process in engine:
            process.suspend()
        self._frozen_for_good += engine
        return bool(engine)

    def apply_in_place(self):
        self._args["slo.ttft_ms"] = random.randint(500_000, 600_000)
        self._args["tracing.sample_ratio"] = random.uniform(0.2, 1)
        self._args["tracing.capture_text"] = random.random() < 0.5
        assert "restarts" not in self._apply()
        return True

    def apply_new_drafters(self):
        self._args["drafter.engine_args.max_num_seqs"] = random.randint(64, 255)
        assert "Target keeps running" in self._apply()
        return True

    def apply_new_targets(self):
        self._args["target.engine_args.max_num_seqs"] = random.randint(32, 63)
        assert "Target restarts, a new replica first" in self._apply()
        return True

    def _left_frozen(self):
        return [process for process in self._frozen_for_good if is_alive(process)]

    def _apply(self):
        run = self._app.run
        return applied(write_config(run.folder, self._port, {"llm": self._args}), run.ray_address)

    def _replica(self, pool):
        """A running replica that is not spared and has a working engine, as a list of its one process."""
        for replica in self._app.running(pool):
            if replica["pid"] in self.spared or not has_answered(replica):
                continue
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(replica["pid"])
                engine = process.children(recursive=True)
                is_frozen = any(child in self._left_frozen() for child in engine)
                if pool == "drafters" or (any(map(is_alive, engine)) and not is_frozen):
                    return [process]
        return []

    def _engine(self):
        return [child for replica in self._replica("targets") for child in replica.children(recursive=True)]

    def check_nothing_is_left_frozen(self):
        assert not self._left_frozen(), "a frozen engine outlived its replica"


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(processes)


def _freeze(processes):
    """Stop the processes for longer than the application waits for them, and then let them go on."""
    if not processes:
        return False
    with frozen(*processes):
        time.sleep(STALL_SECONDS * 1.5)
    return True
