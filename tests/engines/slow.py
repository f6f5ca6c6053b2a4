"""A worker that takes as long to verify as a large model would, so that a tiny drafter has time to spare."""

import time

from tests.engines.worker import Worker


class SlowWorker(Worker):
    def execute_model(self, scheduled, *args, **kwargs):
        time.sleep(0.06 * bool(scheduled.total_num_scheduled_tokens))
        return super().execute_model(scheduled, *args, **kwargs)
