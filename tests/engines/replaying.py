"""A CPU worker that tells whether its target's forward passes are replayed."""

from tests.engines.worker import Worker


class ReplayingWorker(Worker):
    def is_replaying(self):
        forward = self.model_runner.get_model().forward
        return forward._replayable and bool(forward._captures)
