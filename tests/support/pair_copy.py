"""A copy of a trained target and drafter, for a test to put one thing wrong in."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open

from foredraft.cluster.config import parse_config
from foredraft.drafters.checkpoints.pair import Pair
from tests.support.published import CHECKPOINTS, write_zeros

# For each method, the folders of its target and its drafter in `tests/checkpoints/`.
FOLDERS = {
    "mtp": ("mtp", None),
    "gemma4_mtp": ("gemma4", "gemma4_assistant"),
    "draft_model": ("target", "target"),
    "eagle3": ("target", "eagle3"),
    "dflash": ("target", "dflash"),
    "dspark": ("target", "dspark"),
}


class PairCopy:
    """The checkpoints of one method, copied to `target` and `drafter`, with `args` that serve them.

    Each method but `open` changes the copy and returns it.
    """

    def __init__(self, folder, method):
        self.folder = folder
        target, drafter = FOLDERS[method]
        shutil.copytree(CHECKPOINTS / target, folder / "target")
        speculation = {"method": method, "model": None}
        if drafter:
            shutil.copytree(CHECKPOINTS / drafter, folder / "drafter")
            speculation["model"] = str(folder / "drafter")
        self.args = {"model": str(folder / "target"), "hardware": "cpu", "speculation": speculation}

    def open(self):
        return Pair.open(parse_config(self.args), Path())

    def set_args(self, **args):
        self.args.update(args)
        return self

    def set_speculation(self, **keys):
        self.args["speculation"].update(keys)
        return self

    def edit_config(self, which="drafter", **changes):
        """Change keys of a config.json: at its top level if they are there, or else in its decoder's."""
        path = self.folder / which / "config.json"
        config = json.loads(path.read_text())
        decoder = config.get("transformer_layer_config") or config.get("text_config") or config
        for key, value in changes.items():
            section = config if key in config else decoder
            section[key] = value
        path.write_text(json.dumps(config))
        return self

    def remove_tensors(self, part, which="drafter"):
        """Remove each tensor that has `part` in its name. The others keep only their shapes."""
        path = self.folder / which / "model.safetensors"
        with safe_open(path, framework="numpy") as file:
            kept = [name for name in file.offset_keys() if part not in name]
            shapes = {name: file.get_slice(name).get_shape() for name in kept}
        write_zeros(path, shapes)
        return self

    def swap_two_tokens(self):
        path = self.folder / "drafter/tokenizer.json"
        tokenizer = json.loads(path.read_text())
        ids = tokenizer["model"]["vocab"]
        ids.update(a=ids["b"], b=ids["a"])
        path.write_text(json.dumps(tokenizer))
        return self

    def cut_weights_short(self):
        path = self.folder / "drafter/model.safetensors"
        path.write_bytes(path.read_bytes()[:-100])
        return self

    def lose_a_shard(self):
        index = {"weight_map": {"lm_head.weight": "model.safetensors", "x": "model-2.safetensors"}}
        (self.folder / "target/model.safetensors.index.json").write_text(json.dumps(index))
        return self

    def damage_config(self):
        (self.folder / "drafter/config.json").write_text("{")
        return self

    def serve_drafter_as_target(self):
        return self.set_args(model=str(self.folder / "drafter"), speculation="suffix")
