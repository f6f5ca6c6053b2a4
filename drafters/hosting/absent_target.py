"""A stand-in for the target, so that vLLM builds a model runner around the drafter alone.

Importing this module registers the model and its loader with vLLM. Relies on vLLM's drafters borrowing
`model.embed_tokens` and `lm_head` from whichever target has them.
"""

from collections.abc import Generator, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsEagle3, SupportsMRoPE

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.checkpoints.pair import borrowable
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names
from foredraft.drafters.hosting.vllm_types import dtype_of
from foredraft.drafters.methods.mtp import is_head

_BORROWABLE_PARTS = ("embed_tokens", "lm_head")


def _borrowed_parts(vllm_config: VllmConfig) -> list[str]:
    """The parts that the drafter takes from the target, because its own checkpoint lacks them."""
    speculation = vllm_config.speculative_config
    assert speculation is not None
    if not speculation.uses_target_hidden_states:
        return []
    if speculation.method == "mtp":
        return list(_BORROWABLE_PARTS)
    own_tensors = tensor_names(checkpoint_of(vllm_config, speculation.draft_model_config))
    return [part for part in _BORROWABLE_PARTS if not any(part in name for name in own_tensors)]


class AbsentTarget(nn.Module, SupportsEagle3, SupportsMRoPE):
    """A model with the target's configuration and the parts that the drafter borrows, but no layers.

    It has no KV cache. Only vLLM's own warm-up ever runs it, and gets zeros.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        target = vllm_config.model_config
        self._width = target.get_hidden_size()
        self._vocab = target.get_vocab_size()
        self._dtype = dtype_of(target)
        self._depth = target.get_total_num_hidden_layers()
        self._checkpoint = checkpoint_of(vllm_config, target)
        self._borrowed = _borrowed_parts(vllm_config)
        self.read_layers: tuple[int, ...] = ()  # those whose hidden states the drafter takes

        self.model = nn.Module()
        if "embed_tokens" in self._borrowed:
            self.model.embed_tokens = VocabParallelEmbedding(self._vocab, self._width)
        if "lm_head" in self._borrowed:
            self.lm_head = ParallelLMHead(self._vocab, self._width)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Read the borrowed parts from the target's checkpoint. `weights` is left unread."""
        loaded: dict[str, VocabParallelEmbedding] = {}  # by the name of its tensor
        for part in self._borrowed:
            layer = self.lm_head if part == "lm_head" else self.model.embed_tokens
            assert isinstance(layer, VocabParallelEmbedding)
            name = borrowable(part, tensor_names(self._checkpoint))
            if not name:
                raise self._checkpoint.error(
                    f"it has no {part} to lend the drafter; use `placement: colocated`"
                )
            if name in loaded:  # the head is tied to the embedding
                layer.weight = loaded[name].weight
            else:
                tensors = dict(read_tensors(self._checkpoint, [name]))
                assert isinstance(layer.weight, nn.Parameter)
                layer.weight_loader(layer.weight, tensors[name])
            loaded[name] = layer

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.read_layers = layers

    def get_eagle3_default_aux_hidden_state_layers(self) -> tuple[int, ...]:
        """A low, a middle and a high layer, as vLLM's own models choose them."""
        return 2, self._depth // 2, self._depth - 3

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: object) -> tuple[Tensor, int]:
        """The positions of plain text, [3, tokens], and no offset for the tokens that follow."""
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:  # [tokens, width]
        return input_ids.new_zeros(input_ids.shape[-1], self._width, dtype=self._dtype)

    def forward(
        self, input_ids: Tensor, positions: Tensor, **unused: object
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """The last hidden state, and those of the read layers if there are any. Each is [tokens, width]."""
        zeros = self.embed_input_ids(positions)
        if self.read_layers:
            return zeros, [zeros] * len(self.read_layers)
        return zeros

    def compute_logits(self, hidden_states: Tensor) -> Tensor:  # [tokens, vocab]
        return hidden_states.new_zeros(len(hidden_states), self._vocab)


ModelRegistry.register_model(AbsentTarget.__name__, AbsentTarget)


@register_model_loader("foredraft_borrowed")
class BorrowingLoader(DefaultModelLoader):
    """The loader of the absent target and of a native MTP head. It fetches no other part of the target."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        self._checkpoint = checkpoint_of(vllm_config, model_config)
        return super().create_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Generator[tuple[str, Tensor]]:
        """Yield the tensors of an MTP head, and those that it borrows. The absent target reads its own."""
        names = tensor_names(self._checkpoint)
        borrowed = {borrowable(part, names) for part in _BORROWABLE_PARTS}
        wanted = [name for name in names if name in borrowed or is_head(name, self._checkpoint)]
        yield from read_tensors(self._checkpoint, wanted)
