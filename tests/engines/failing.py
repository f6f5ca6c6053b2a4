"""Workers of which the last rank fails as it loads, while any others wait for it."""

import os
import signal

from tests.engines.worker import Worker


class _FailingWorker(Worker):
    def load_model(self, **options):
        parallel = self.vllm_config.parallel_config
        is_last_rank = self.rank == parallel.world_size - 1
        is_last_engine = parallel.world_size > 1 or parallel.data_parallel_index == 1
        if is_last_rank and is_last_engine:
            self.fail()
        super().load_model(**options)


class RaisingWorker(_FailingWorker):
    def fail(self):
        raise ValueError("this rank's weights have the wrong shape")


class KilledWorker(_FailingWorker):
    def fail(self):
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
