"""A tiny random target, and a drafter that agrees with it often but not always."""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SMALL_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Pair:
    target: str
    drafter: str | None


CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"  # made by train.py
TRAINED = {
    "mtp": Pair(str(CHECKPOINTS / "mtp"), None),
    "gemma4_mtp": Pair(str(CHECKPOINTS / "gemma4"), str(CHECKPOINTS / "gemma4_assistant")),
    **{
        name: Pair(str(CHECKPOINTS / "target"), str(CHECKPOINTS / name))
        for name in ("eagle3", "dflash", "dspark")
    },
}


def byte_tokenizer():
    tokens = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokens.pre_tokenizer, tokens.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    return PreTrainedTokenizerFast(tokenizer_object=tokens, chat_template=template)


def make_tiny_pair(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config).to(torch.bfloat16)
    with torch.no_grad():
        model.lm_head.weight *= 3  # so that a few tokens hold most of the probability
        for name in ("target", "drafter"):
            model.save_pretrained(folder / name)
            byte_tokenizer().save_pretrained(folder / name)
            for weight in model.parameters():
                weight += 0.008 * torch.randn_like(weight)
    return Pair(str(folder / "target"), str(folder / "drafter"))


# What a user gets, in place of the fixed and exact drafting that the tests' engines have unless they ask.
DEFAULT_SPECULATION = {"num_speculative_tokens": "auto", "lookup": "auto", "quantization": "int8"}
