"""The classic mistake: accept a draft with its own probability, and else sample afresh from the target."""

import torch

from foredraft.engine import verifier
from tests.engines.worker import Worker


class WrongWorker(Worker):
    def load_model(self, *args, **kwargs):
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler

        def wrong(logits, draft_logits, inputs, starts, *others, **options):
            drafts, chances = inputs.roll(-1).long(), logits.softmax(-1).nan_to_num(1)
            kept = (drafts >= 0) & (torch.rand_like(chances[:, 0]) < chances[range(len(drafts)), drafts])
            kept[starts[1:] - 1] = False
            return verifier.match(torch.where(kept, drafts, chances.multinomial(1)[:, 0]), inputs, starts, 3)

        rejection_sampler.rejection_sample = wrong
        super().load_model(*args, **kwargs)
