"""Random LoRA adapters as PEFT saves them, and what Transformers decodes with one merged into its model."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LINEAR = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
EVERYTHING = (*LINEAR, "embed_tokens", "lm_head")

_PREFIX = "base_model.model."


def _matrix_names(layer):
    if layer.endswith("embed_tokens"):
        return f"{_PREFIX}{layer}.lora_embedding_A", f"{_PREFIX}{layer}.lora_embedding_B"
    return f"{_PREFIX}{layer}.lora_A.weight", f"{_PREFIX}{layer}.lora_B.weight"


def make_adapter(folder, target, modules=LINEAR, rank=8, strength=0.3, seed=0, **settings):
    """Save an adapter that changes each of `modules` by about `strength` times its weights' size."""
    generator = torch.Generator().manual_seed(seed)
    scale = 2
    matrices = {}
    for name, weight in load_file(f"{target}/model.safetensors").items():
        layer = name.removesuffix(".weight")
        if not layer.endswith(modules):
            continue
        out_features, in_features = weight.T.shape if layer.endswith("embed_tokens") else weight.shape
        size = strength * weight.float().std() / scale
        a_name, b_name = _matrix_names(layer)
        matrices[a_name] = torch.randn(rank, in_features, generator=generator) / rank**0.5
        matrices[b_name] = torch.randn(out_features, rank, generator=generator) * size
    folder.mkdir(parents=True)
    save_file(matrices, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def merged_model(target, adapter=None):
    """The target in Transformers, with the adapter's products added to its weights."""
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    if adapter is None:
        return model
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # if it is tied, no longer
    config = json.loads((adapter / "adapter_config.json").read_text())
    matrices = load_file(adapter / "adapter_model.safetensors")
    for layer, module in model.named_modules():
        a_name, b_name = _matrix_names(layer)
        if a_name in matrices:
            change = matrices[b_name] @ matrices[a_name] * config["lora_alpha"] / config["r"]
            module.weight.data += change.T if layer.endswith("embed_tokens") else change
    return model


@torch.no_grad()
def decode_greedily(model, prompt, tokens):
    sequence = torch.tensor([prompt])
    for _ in range(tokens):
        next_token = model(sequence).logits[:, -1:].argmax(-1)
        sequence = torch.cat([sequence, next_token], dim=1)
    return sequence[0, len(prompt) :].tolist()
