"""Workers that give a tiny model the costs of a large one."""

import time

from tests.engines.worker import Worker


class SlowWorker(Worker):
    """It leaves a tiny drafter time to spare."""

    def execute_model(self, scheduled, *args, **kwargs):
        time.sleep(self.seconds(scheduled.total_num_scheduled_tokens))
        return super().execute_model(scheduled, *args, **kwargs)

    def seconds(self, rows):
        return 0.06 * bool(rows)


class RowBoundWorker(SlowWorker):
    """Every draft has a price."""

    def seconds(self, rows):
        return (0.004 + 0.0007 * rows) * bool(rows)
