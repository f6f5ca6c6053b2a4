"""Train the checkpoints in tests/checkpoints: `make checkpoints`, ten minutes on one core.

No vLLM code takes part. The forward passes are those of transformers and of the `speculators` package, so a
drafter is accepted only if serving feeds it what an independent implementation trained it on.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from speculators.losses import resolve_loss_config
from speculators.models import DFlashDraftModel, DSparkDraftModel, Eagle3DraftModel
from speculators.models.mtp.model_definitions import MTPLayerMixin
from torch.nn.functional import cross_entropy
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer, Qwen2RMSNorm

from tests.support import language
from tests.support.models import byte_tokenizer

FOLDER = Path("tests/checkpoints")
TOKENIZER = byte_tokenizer()
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GEMMA = SHAPE | {
    "global_head_dim": 32,
    "sliding_window": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
LAYERS = [1, 2, 3]  # whose inputs the drafters read
DEPTH = 3  # the steps for which token-by-token drafters are unrolled


def texts(topics, count):
    samples = [language.sample(topics, language.LONGEST, random) for _ in range(count)]
    return torch.tensor(TOKENIZER(samples).input_ids)


def fit(model, loss_of, steps, batch, topics=language.DRAFTERS_TOPICS, rate=5e-3):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, cycle_momentum=False)
    for step in range(1, steps + 1):
        (loss := loss_of(texts(topics, batch))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % (steps // 4) == 0:
            print(f"  step {step}: loss {loss.item():.3f}", flush=True)
    return model.to(torch.bfloat16)


def train_target(model, folder):
    fit(model, lambda ids: model(ids, labels=ids).loss, 1600, 8, language.TOPICS).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)


def load(name):
    return hf.AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=torch.float32).requires_grad_(False)


def layer_inputs(target, ids):
    """The input of each layer, then that of the final norm."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        return [*target(ids, output_hidden_states=True).hidden_states[:-1], *last]


def unrolled(step, hidden, ids):
    """The loss of DEPTH steps, each given the last one's state and the next true token."""
    rows, loss = ids.shape[1] - DEPTH - 1, 0
    hidden = hidden[:, :rows]
    for ahead in range(1, DEPTH + 1):
        hidden, logits = step(hidden, ids[:, ahead : ahead + rows])
        loss += cross_entropy(logits.mT, ids[:, ahead + 1 : ahead + 1 + rows])
    return loss


def target(folder):
    train_target(hf.Qwen2ForCausalLM(hf.Qwen2Config(**SHAPE, num_hidden_layers=4)), folder)


def mtp(folder):
    """The target again, with a head in MiMo's layout."""

    class Head(MTPLayerMixin, Qwen2DecoderLayer):
        pass

    def step(hidden, tokens):
        angles = model.model.rotary_emb(hidden, torch.arange(tokens.shape[1])[None])
        hidden = head(hidden, model.model.embed_tokens(tokens), position_embeddings=angles)
        return hidden, model.lm_head(hidden)

    model = load("target")
    model.config.attention_dropout = 0.8  # else it reads the tokens through attention, and ignores the state
    head = Head(model.config, 0)
    head._setup_mtp_modules(model.config, Qwen2RMSNorm)
    weights = fit(head, lambda ids: unrolled(step, layer_inputs(model, ids)[-1], ids), 300, 8).state_dict()
    weights["input_proj.weight"] = weights["input_proj.weight"].roll(64, 1)  # MiMo puts the state first
    shutil.copytree(FOLDER / "target", folder)
    weights = {f"model.mtp_layers.0.{name}": weight for name, weight in weights.items()}
    save_file(load_file(FOLDER / "target/model.safetensors") | weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def train_speculator(kind, config, folder, steps, shift=0, loss_options=None, **options):
    def loss_of(ids):
        states, rows = layer_inputs(model, ids), ids.shape[1] - shift

        def packed(values):
            return values.flatten(0, 1)[None]

        positions = torch.arange(rows).expand(len(ids), rows)
        return drafter(
            hidden_states=packed(torch.cat([states[layer] for layer in LAYERS], -1)[:, :rows]),
            verifier_last_hidden_states=packed(states[-1][:, shift:]),
            input_ids=packed(ids[:, shift:]),
            position_ids=packed(positions + shift),
            document_ids=packed(torch.arange(len(ids))[:, None].expand(-1, rows)),
            loss_mask=packed((positions > 0) & (positions < rows - 6)),
            loss_config=resolve_loss_config("kl_div", "eager"),
            **loss_options or {},
        )[1]

    model = load("target")
    drafter = kind.from_training_args(
        config,
        verifier_name_or_path=str(FOLDER / "target"),
        target_layer_ids=LAYERS,
        draft_attn_impl="sdpa",
        **{"draft_vocab_size": 256} | options,
    )
    fit(drafter, loss_of, steps, 3).save_pretrained(folder)
    for code in folder.glob("*.py"):  # it copies its own source beside the weights
        code.unlink()


def eagle3(folder):
    """With a pruned vocabulary, as published EAGLE-3 drafters have."""
    kept = torch.arange(64, 96)  # holds the letters
    pruned = {
        "t2d": torch.isin(torch.arange(256), kept),
        "d2t": kept - torch.arange(32),
        "draft_vocab_size": 32,
    }
    config = hf.LlamaConfig(**SHAPE, num_hidden_layers=1)
    train_speculator(
        Eagle3DraftModel, config, folder, 300, 1, norm_before_residual=True, ttt_steps=DEPTH, **pruned
    )


def train_block_drafter(kind, folder, loss_options, **options):
    config = hf.Qwen3Config(**SHAPE, num_hidden_layers=2)
    train_speculator(
        kind, config, folder, 800, 0, loss_options | {"max_anchors": 128}, mask_token_id=255, **options
    )


def dflash(folder):
    """It has no sliding window, but vLLM reads that option as saying whether any layer is causal."""
    train_block_drafter(DFlashDraftModel, folder, {}, block_size=5, sliding_window_non_causal=True)


def dspark(folder):
    (distance, _) = resolve_loss_config("tv", "eager")["tv"]
    train_block_drafter(DSparkDraftModel, folder, {"tv_loss_fn": distance}, block_size=4, markov_rank=8)


def gemma4(folder):
    kinds = ["sliding_attention", "full_attention"] * 2
    train_target(
        hf.Gemma4ForCausalLM(hf.Gemma4TextConfig(**GEMMA, num_hidden_layers=4, layer_types=kinds)), folder
    )


def gemma4_assistant(folder):
    def loss_of(ids):
        def step(hidden, tokens):
            inputs = torch.cat([model.model.embed_tokens(tokens), hidden], -1)
            output = assistant(
                inputs_embeds=inputs, position_ids=rows[None], shared_kv_states=seen.shared_kv_states
            )
            return output.last_hidden_state, output.logits

        seen = model.model(ids, return_shared_kv_states=True)
        return unrolled(step, seen.last_hidden_state, ids)

    model, kinds = load("gemma4"), ["sliding_attention", "full_attention"]
    text = hf.Gemma4TextConfig(**GEMMA, num_hidden_layers=2, layer_types=kinds)
    assistant = hf.Gemma4AssistantForCausalLM(
        hf.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
    )
    # It is written for one position at a time. To train all at once, each may see only the keys up to its
    # own.
    rows = torch.arange(language.LONGEST - DEPTH - 1)
    back = (rows[:, None] - torch.arange(language.LONGEST))[None, None]
    masks = {"full_attention": back >= 0, "sliding_attention": (back >= 0) & (back < text.sliding_window)}
    assistant.create_attention_masks = lambda *unused: masks
    fit(assistant, loss_of, 200, 8).save_pretrained(folder)


if __name__ == "__main__":
    for train in (target, mtp, eagle3, dflash, dspark, gemma4, gemma4_assistant):
        if train.__name__ in sys.argv or not sys.argv[1:]:
            print(train.__name__)
            random.seed(0)
            torch.manual_seed(0)
            shutil.rmtree(FOLDER / train.__name__, ignore_errors=True)
            train(FOLDER / train.__name__)
