"""The trained drafters, laid out as other libraries and authors publish theirs."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import CHECKPOINTS


class Drafter:
    """A plain configuration, as everyone but `speculators` writes it, with the trained weights."""

    def __init__(self, method, architecture, **settings):
        stored = json.loads((CHECKPOINTS / method / "config.json").read_text())
        self.config = stored["transformer_layer_config"] | {"architectures": [architecture], **settings}
        self.weights = load_file(CHECKPOINTS / method / "model.safetensors")

    def without(self, *keys):
        for key in keys:
            del self.config[key]
        return self

    def borrowing(self):
        """Its embedding and its head are then the target's."""
        self.weights = {k: v for k, v in self.weights.items() if "embed" not in k and "lm_head" not in k}
        return self

    def renamed(self, **names):
        for old, new in names.items():
            self.weights[f"{new}.weight"] = self.weights.pop(f"{old}.weight")
        return self

    def adding(self, name, *shape):
        self.weights[name] = torch.ones(shape, dtype=torch.bfloat16)
        return self

    def save(self, folder):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, Path(folder, "model.safetensors"))
        return str(folder)


def eagle3(**settings):
    plain = {"draft_vocab_size": 32, "norm_before_residual": True}
    return Drafter("eagle3", "LlamaForCausalLMEagle3", **plain, **settings)


def eagle3_with_layers(**settings):
    return eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 3], **settings)


def dflash(architecture="DFlashDraftModel", **settings):
    block = {"block_size": 5, "mask_token_id": 255, "target_layer_ids": [0, 1, 2]}
    return Drafter("dflash", architecture, **block, **settings).borrowing()


def specforge_dspark():
    nested = {
        "mask_token_id": 255,
        "target_layer_ids": [0, 1, 2],
        "projector_type": "dspark",
        "markov_rank": 8,
    }
    nested |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return Drafter("dspark", "DSparkDraftModel", block_size=4, dflash_config=nested).borrowing()


def first_eagle():
    """An untrained drafter of the first EAGLE: one layer over a token and the target's last hidden state."""
    drafter = Drafter("eagle3", "LlamaForCausalLM")
    torch.manual_seed(0)
    shapes = {f"layers.0.self_attn.{name}_proj": (64, 64) for name in "qkvo"} | {"fc": (64, 128)}
    kept = {k: v for k, v in drafter.weights.items() if "mlp" in k or "post_attention" in k or "embed" in k}
    drafter.weights = kept | {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}
    return drafter


# Each drafts exactly as the checkpoint of its method does.
PUBLISHED = {
    "no rope key and a short context": (
        "eagle3",
        lambda: eagle3_with_layers(max_position_embeddings=128).without("rope_parameters"),
    ),
    "layer ids in eagle_config": (
        "eagle3",
        lambda: eagle3(eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}),
    ),
    "layer ids under the key of speculators": (
        "eagle3",
        lambda: eagle3(aux_hidden_state_layer_ids=[1, 2, 3]),
    ),
    "an architecture and tensor names of its own": (
        "dflash",
        lambda: dflash(
            "MuseGlimmerAssistantModel", model_type="muse_glimmer_assistant", sliding_window=1024
        ).renamed(fc="encoder.fc", hidden_norm="encoder.output_norm_enc"),
    ),
    "its heads in dflash_config": ("dspark", specforge_dspark),
}


def target_holding(folder, method, subfolder):
    shutil.copytree(CHECKPOINTS / "target", folder)
    shutil.copytree(CHECKPOINTS / method, Path(folder, subfolder))
    return str(folder)
