"""What cheaper drafts save and what they lose: the default drafter in int8, and with a pruned vocabulary.

The target answers each prompt, and the drafter then guesses every token of the reply from the true tokens
before it. A pruned vocabulary keeps the lowest ids, which are the tokenizer's commonest merges. The times are
those of the drafter's linear layers on one row.
"""

import statistics
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.limits import time_tries, token_ids
from benchmarks.spread import spread
from benchmarks.turns import mixed_prompts, parser_with_prompt_files
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET
from foredraft.kernels.cpu.capture import Capture
from foredraft.kernels.cpu.linear import PackedLinear, Precision
from tests.engines.lab import open_lab
from tests.support.models import Pair

TOKENS = 96
PRUNED_VOCABULARY = 16_384
ENGINE_ARGS = {"kv_cache_memory_bytes": "1792M", "max_num_batched_tokens": 512, "max_model_len": 1024}


def target_replies(prompts: list[list[int]]) -> list[list[int]]:
    with (
        open_lab(Pair(DEFAULT_TARGET, None), None, threads=2) as lab,
        lab.engine("plain", dtype=None, **ENGINE_ARGS) as engine,
    ):
        return [reply.token_ids for reply in engine.generate(prompts, max_tokens=TOKENS, temperature=0)]


def packed_drafter(precision: Precision, vocabulary: int | None = None) -> tuple[torch.nn.Module, list]:
    """Return the default drafter on Foredraft's linear kernel, and a call of each such layer on one row."""
    revision = DEFAULT_REVISIONS[DEFAULT_DRAFTER]
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_DRAFTER, revision=revision, dtype=torch.float32)
    layers = []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            outputs = vocabulary if module is model.lm_head else None
            module.forward = PackedLinear(module.weight[:outputs].detach(), precision)
            layers.append(partial(module.forward, torch.ones(1, module.in_features)))
    return model, layers


@torch.inference_mode()
def right_guesses(model: torch.nn.Module, prompt: list[int], reply: list[int]) -> list[bool]:
    """Return whether the model guesses each token of a reply from the true tokens before it."""
    logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
    return (logits.argmax(-1) == torch.tensor(reply)).tolist()


@torch.inference_mode()
def measure(prompts, replies, precision: Precision, vocabulary: int | None = None) -> dict:
    """Return the share of the replies' tokens that the drafter guesses, and its milliseconds for one."""
    model, layers = packed_drafter(precision, vocabulary)
    is_right = []
    for prompt, reply in zip(prompts, replies, strict=True):
        is_right += right_guesses(model, prompt, reply)
    one_pass = Capture(lambda: [layer() for layer in layers])
    milliseconds = [1e3 * seconds for _ in range(10) for seconds in time_tries(one_pass.replay)]
    return {"right": statistics.fmean(is_right), "tokens": len(is_right), "pass_ms": spread(milliseconds)}


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--prompts", type=int, default=12)
    options = parser.parse_args()
    prompts = [token_ids(chat) for chat in mixed_prompts(options.files)[: options.prompts]]
    replies = target_replies(prompts)
    print_json(
        {
            "bfloat16": measure(prompts, replies, Precision.BFLOAT16),
            "int8": measure(prompts, replies, Precision.INT8),
            "int8_pruned": measure(prompts, replies, Precision.INT8, PRUNED_VOCABULARY),
        }
    )


if __name__ == "__main__":
    main()
