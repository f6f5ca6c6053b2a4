"""The EAGLE-3 model of `speculators`, built to compute what a pair's drafter computes in vLLM."""

import json
from typing import cast

import torch
from torch import Tensor, nn

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair, borrowable
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names
from foredraft.drafters.learning.settings import training_config
from foredraft.drafters.learning.weights import NEVER_CHANGED, Weights, drafted_ids, plain_name
from foredraft.drafters.training_packages import use_training_packages

_HEAD = "lm_head.weight"


def read_weights(checkpoint: Checkpoint) -> Weights:
    """Return all of a drafter's tensors, by the names that `speculators` gives them."""
    return {plain_name(name): tensor for name, tensor in read_tensors(checkpoint, tensor_names(checkpoint))}


class TrainedDrafter:
    """A pair's drafter as a model to train, with the frozen parts of its target.

    As in `speculators`, the embedding and the head are frozen. Where the head is rows of the target's, the
    drafter learns to produce the target's last hidden state, and so can change its vocabulary at no cost.
    """

    def __init__(self, pair: Pair, device: torch.device, frozen_dtype: torch.dtype) -> None:
        use_training_packages()
        from speculators.models import Eagle3DraftModel, Eagle3SpeculatorConfig

        self.config = training_config(pair)
        self.first = read_weights(pair.drafter)
        self._target_head = _part_of_target(pair.target, "lm_head")  # [vocab, width], on the host
        # Some targets scale their logits, and the drafter is to learn the distribution that results.
        text = pair.target.text
        self._logit_scale = (text.get("logit_scale") or 1) / (text.get("logits_scaling") or 1)
        embedding = _part_of_target(pair.target, "embed_tokens")
        if NEVER_CHANGED in self.first and _are_equal(self.first[NEVER_CHANGED], embedding):
            del self.first[NEVER_CHANGED]  # vLLM lends it the target's

        # The library writes into the dictionaries that it is given.
        settings = Eagle3SpeculatorConfig.from_dict(json.loads(json.dumps(self.config)))
        settings.transformer_layer_config._attn_implementation = "sdpa"
        self.vocab: int = settings.transformer_layer_config.vocab_size
        self.width: int = settings.transformer_layer_config.hidden_size
        self.layers_read = len(settings.eagle_aux_hidden_state_layer_ids)
        self.is_pruned: bool = settings.draft_vocab_size != self.vocab

        model = Eagle3DraftModel(settings)
        model.verifier_norm = nn.Identity()  # vLLM's last hidden state has been through the target's own
        model.embed_tokens.weight.data = self.first.get(NEVER_CHANGED, embedding).to(frozen_dtype)
        model.lm_head.to(frozen_dtype)
        model.verifier_lm_head.to(frozen_dtype)
        self.model = cast(nn.Module, model.to(device))
        self.trained = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self._ids = torch.arange(settings.draft_vocab_size)  # the target's id of each draft token
        self.has_targets_head = True

    def load(self, weights: Weights) -> None:
        """Take a version's weights."""
        with torch.no_grad():
            for name, parameter in self.trained.items():
                parameter.copy_(weights[name])
        ids = drafted_ids(weights["d2t"]) if self.is_pruned else self._ids
        self._use_vocabulary(ids, weights.get(_HEAD))

    def randomise(self) -> None:
        """Take weights to start from nothing with. Every worker comes to the same ones."""
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.trained.values():
                if parameter.dim() == 1:
                    parameter.fill_(1)
                else:
                    parameter.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
        self._use_vocabulary(torch.arange(len(self._ids)), head=None)

    def choose_vocabulary(self, counts: Tensor) -> None:
        """Propose the tokens with the highest `counts`, [vocab]. The present ones win ties."""
        scores = counts.double()
        scores[self._ids] += 0.5
        chosen = scores.sort(descending=True, stable=True).indices[: len(self._ids)]
        self._use_vocabulary(chosen.sort().values, head=None)

    def version(self, trained: Weights) -> Weights:
        """Return all the tensors of a checkpoint that has these `trained` ones, on the host."""
        weights = self.first | {name: tensor.to("cpu", torch.bfloat16) for name, tensor in trained.items()}
        if _HEAD in weights:
            weights[_HEAD] = self.model.get_parameter(_HEAD).to("cpu", torch.bfloat16)
        if self.is_pruned:
            weights["d2t"] = self._ids - torch.arange(len(self._ids))
            weights["t2d"] = torch.zeros(self.vocab, dtype=torch.bool).index_fill(0, self._ids, True)
        return {name: tensor.detach().clone().contiguous() for name, tensor in weights.items()}

    def as_parameters(self, weights: Weights) -> Weights:
        """Return a version's weights in the form in which the model can be called with them."""
        names = [*self.trained, _HEAD] if _HEAD in weights else self.trained
        return {name: weights[name].to(self.model.get_parameter(name)) for name in names}

    def _use_vocabulary(self, ids: Tensor, head: Tensor | None) -> None:
        """Propose these tokens, through `head` or else through the target's rows for them."""
        # A drafter's table may be padded further than its target's.
        targets_rows = self._target_head[ids.clamp(max=len(self._target_head) - 1)]
        self._ids = ids
        self.has_targets_head = head is None or _are_equal(head, targets_rows)
        with torch.no_grad():
            self.model.get_parameter("verifier_lm_head.weight").copy_(targets_rows * self._logit_scale)
            self.model.get_parameter(_HEAD).copy_(targets_rows if head is None else head)


def _part_of_target(target: Checkpoint, part: str) -> Tensor:
    """Return the target's embedding or its head. Only the file that holds it is downloaded."""
    name = borrowable(part, tensor_names(target))
    if name is None:
        raise target.error(f"training needs its {part}, which is absent")
    return dict(read_tensors(target, [name]))[name]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.bfloat16(), second.bfloat16())
