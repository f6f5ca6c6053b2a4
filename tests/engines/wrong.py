"""The classic mistake: after a rejection, sample from the target and not from the residual."""

from foredraft.engine.cpu.step import sampling
from foredraft.engine.cpu.worker import CpuWorker

right = sampling._verify


def wrong(logits, proposal, positions, temperature, seed):
    *accepted, _ = right(logits, proposal, positions, temperature, seed)
    at = len(accepted)
    return [*accepted, sampling._draw(logits[at], temperature, seed, positions[at])]


class WrongWorker(CpuWorker):
    def load_model(self, *args, **kwargs):
        sampling._verify = wrong
        super().load_model(*args, **kwargs)
