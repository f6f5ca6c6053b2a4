"""Give each token its own adapter's embedding, in a model that vLLM runs on Transformers.

Such a model embeds ids of the shape [1, tokens]. vLLM's LoRA embedding takes the first dimension for the
tokens, so it would look all of them up in the adapter of the batch's first token.

Relies on that layer being right for ids of the shape [tokens].
"""

from torch import Tensor, nn
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA


class FlatteningEmbedding(VocabParallelEmbeddingWithLoRA):
    """vLLM's LoRA embedding, for ids of any shape."""

    def forward(self, x: Tensor) -> Tensor:  # [..., width]
        embedded = super().forward(x.reshape(-1))  # [tokens, width]
        return embedded.view(*x.shape, embedded.shape[-1])


def flatten_embeddings(model: nn.Module) -> None:
    """Make each LoRA embedding a `FlatteningEmbedding`, in place, since vLLM's LoRA manager holds it too."""
    for layer in model.modules():
        if type(layer) is VocabParallelEmbeddingWithLoRA:
            layer.__class__ = FlatteningEmbedding
