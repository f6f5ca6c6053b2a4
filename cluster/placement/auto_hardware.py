"""What to tell a user whose `hardware: auto` was settled before any GPU node had joined."""

from collections.abc import Sequence

from foredraft.cluster.config import Config
from foredraft.cluster.placement.hardware import CPU, Node, resolve


def uses_auto_hardware(config: Config) -> bool:
    """Whether the nodes decide the hardware of any pool."""
    return "auto" in config.hardware or config.drafter.hardware == "auto"


def describe_auto_hardware(config: Config, nodes: Sequence[Node]) -> str | None:
    """Say what `auto` came to on these nodes. None if it found a GPU, or if the config names its hardware."""
    if not uses_auto_hardware(config) or any(node.gpus for node in nodes):
        return None
    if resolve("auto", nodes) == CPU:
        return (
            "hardware: no node has a GPU, so `auto` means the CPU, even if GPU nodes join later. "
            "To wait for them, name their kind, as in `hardware: mi300x`."
        )
    return (
        "hardware: no node offers a GPU or a core, so `auto` waits for a node with any GPU. "
        "If the workers will have none, set `hardware: cpu`."
    )
