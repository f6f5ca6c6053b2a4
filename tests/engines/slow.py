"""Workers that give a tiny model the costs of a large one."""

import time

from tests.engines.worker import Worker


class SlowWorker(Worker):
    """A worker whose steps leave a tiny drafter time to spare."""

    def execute_model(self, scheduled, *args, **kwargs):
        rows = scheduled.total_num_scheduled_tokens
        if rows:
            time.sleep(self.seconds(rows))
        return super().execute_model(scheduled, *args, **kwargs)

    def seconds(self, rows):
        return 0.06


class RowBoundWorker(SlowWorker):
    """A worker on which every draft has a price, which stands clear of a busy machine's noise."""

    def seconds(self, rows):
        return 0.008 + 0.0014 * rows


class SleepyWorker(SlowWorker):
    """A worker that needs so little of a core that several replicas do not slow each other."""

    def seconds(self, rows):
        return 0.15
