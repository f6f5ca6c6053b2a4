"""The classic mistake: accept a draft with its own probability, and else sample afresh from the target."""

import torch

from foredraft.engine.worker.verifier import MatchingSampler
from tests.engines.worker import Worker


class WrongSampler(MatchingSampler):
    """A verifier that may draw the very draft that it has just rejected."""

    def _draw(self, logits, inputs, positions, row_slots):
        drafts = inputs.roll(-1).long()  # [rows]
        chances = logits.softmax(-1).nan_to_num(1)  # [rows, vocab]
        kept = (drafts >= 0) & (torch.rand_like(chances[:, 0]) < chances[range(len(drafts)), drafts])
        kept &= row_slots == row_slots.roll(-1)  # a request's last row has no draft after it
        kept[-1] = False
        return torch.where(kept, drafts, chances.multinomial(1)[:, 0])


class WrongWorker(Worker):
    """A worker that verifies with the `WrongSampler`."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        runner.rejection_sampler = WrongSampler(runner.sampler, runner.speculative_config, runner.device)
