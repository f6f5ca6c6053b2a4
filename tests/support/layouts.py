"""The trained drafters, laid out as other libraries and authors publish theirs.

The checkpoints in `tests/checkpoints/` are in the format of `speculators`. These have the same weights, with
the configuration and the tensor names of another format.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import CHECKPOINTS


class Drafter:
    """A trained drafter with a plain configuration, as everyone but `speculators` writes it.

    Each method but `save` changes the drafter and returns it.
    """

    def __init__(self, method, architecture, **settings):
        stored = json.loads((CHECKPOINTS / method / "config.json").read_text())
        self.config = stored["transformer_layer_config"] | {"architectures": [architecture], **settings}
        self.weights = load_file(CHECKPOINTS / method / "model.safetensors")

    def without_setting(self, key):
        del self.config[key]
        return self

    def borrowing(self):
        """Drop its embedding and its head, which are then the target's."""
        for name in list(self.weights):
            if "embed" in name or "lm_head" in name:
                del self.weights[name]
        return self

    def with_modules_renamed(self, **new_names):
        for old, new in new_names.items():
            self.weights[f"{new}.weight"] = self.weights.pop(f"{old}.weight")
        return self

    def with_tensor(self, name, *shape):
        self.weights[name] = torch.ones(shape, dtype=torch.bfloat16)
        return self

    def save(self, folder):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, Path(folder, "model.safetensors"))
        return str(folder)


def eagle3(**settings):
    """The EAGLE-3 drafter, stating no layer ids."""
    return Drafter(
        "eagle3", "LlamaForCausalLMEagle3", draft_vocab_size=32, norm_before_residual=True, **settings
    )


def eagle3_with_layers(**settings):
    """The EAGLE-3 drafter, stating its layer ids where vLLM reads them."""
    return eagle3(eagle_aux_hidden_state_layer_ids=[1, 2, 3], **settings)


def dflash(architecture="DFlashDraftModel", **settings):
    block = {"block_size": 5, "mask_token_id": 255, "target_layer_ids": [0, 1, 2]}
    return Drafter("dflash", architecture, **block, **settings).borrowing()


def first_eagle():
    """An untrained drafter of the first EAGLE: one layer over a token and the target's last hidden state."""
    drafter = Drafter("eagle3", "LlamaForCausalLM")
    kept_parts = ("mlp", "post_attention", "embed")
    drafter.weights = {
        name: tensor for name, tensor in drafter.weights.items() if any(part in name for part in kept_parts)
    }

    torch.manual_seed(0)
    for projection in ("q_proj", "k_proj", "v_proj", "o_proj"):
        drafter.weights[f"layers.0.self_attn.{projection}.weight"] = torch.randn(64, 64) / 8
    drafter.weights["fc.weight"] = torch.randn(64, 128) / 8
    return drafter


def _eagle3_without_rope():
    return eagle3_with_layers(max_position_embeddings=128).without_setting("rope_parameters")


def _eagle3_with_nested_layers():
    return eagle3(eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]})


def _eagle3_with_speculators_key():
    return eagle3(aux_hidden_state_layer_ids=[1, 2, 3])


def _muse_glimmer_dflash():
    drafter = dflash("MuseGlimmerAssistantModel", model_type="muse_glimmer_assistant", sliding_window=1024)
    return drafter.with_modules_renamed(fc="encoder.fc", hidden_norm="encoder.output_norm_enc")


def _specforge_dspark():
    nested = {
        "mask_token_id": 255,
        "target_layer_ids": [0, 1, 2],
        "projector_type": "dspark",
        "markov_rank": 8,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    return Drafter("dspark", "DSparkDraftModel", block_size=4, dflash_config=nested).borrowing()


# Each layout's method, and a function that makes it. It drafts exactly as that method's checkpoint does.
PUBLISHED = {
    "no rope key and a short context": ("eagle3", _eagle3_without_rope),
    "layer ids in eagle_config": ("eagle3", _eagle3_with_nested_layers),
    "layer ids under the key of speculators": ("eagle3", _eagle3_with_speculators_key),
    "an architecture and tensor names of its own": ("dflash", _muse_glimmer_dflash),
    "its heads in dflash_config": ("dspark", _specforge_dspark),
}


def target_holding(folder, method, subfolder):
    """Copy the trained target to `folder`, with the drafter of this method in a subfolder."""
    shutil.copytree(CHECKPOINTS / "target", folder)
    shutil.copytree(CHECKPOINTS / method, Path(folder, subfolder))
    return str(folder)
