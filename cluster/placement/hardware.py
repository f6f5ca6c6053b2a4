"""The kinds of hardware, and how a Ray node shows which one it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ACCELERATOR_LABEL = "ray.io/accelerator-type"
HARDWARE_LABEL = "foredraft/hardware"  # for GPUs that Ray cannot name, such as a virtualised MI300X


@dataclass(frozen=True)
class Hardware:
    name: str
    accelerator_types: tuple[str, ...] = ()
    gpu_bytes: int | None = None


MI300X = Hardware("mi300x", ("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF"), 192 << 30)
MI355X = Hardware("mi355x", ("AMD-Instinct-MI355X-OAM",), 288 << 30)
CUDA = Hardware("cuda")
CPU = Hardware("cpu")
OTHER_GPU = Hardware("gpu")  # what `auto` finds on any other card; vLLM picks its platform
NAMED = {kind.name: kind for kind in (MI300X, MI355X, CUDA, CPU)}


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    hardware: Hardware
    gpus: int
    cpus: int


def identify(resources: Mapping[str, float], labels: Mapping[str, str]) -> Hardware:
    """A node's kind, from its Ray resources and labels."""
    if not resources.get("GPU"):
        return CPU
    if labelled := NAMED.get(labels.get(HARDWARE_LABEL, "").lower()):
        return labelled
    types = {name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")}
    types |= {labels[ACCELERATOR_LABEL]} if labels.get(ACCELERATOR_LABEL) else set()
    for kind in (MI300X, MI355X):
        if types.intersection(kind.accelerator_types):
            return kind
    return CUDA if types and not any(name.startswith(("AMD", "Intel")) for name in types) else OTHER_GPU


def resolve(name: str, nodes: Sequence[Node]) -> Hardware:
    """The hardware that `name` means. `auto` is the best kind that the nodes have."""
    if name != "auto":
        return NAMED[name]
    present = {node.hardware for node in nodes}
    return next((kind for kind in (MI355X, MI300X, CUDA, OTHER_GPU) if kind in present), CPU)


def selectors(hardware: Hardware) -> list[dict[str, str]]:
    """Ray label selectors that each find this hardware, for nodes that are yet to join too."""
    if hardware.accelerator_types:
        return [
            {ACCELERATOR_LABEL: f"in({','.join(hardware.accelerator_types)})"},
            {HARDWARE_LABEL: hardware.name},
        ]
    if hardware == CUDA:
        instinct = ",".join((*MI300X.accelerator_types, *MI355X.accelerator_types))
        return [{ACCELERATOR_LABEL: f"!in({instinct})", HARDWARE_LABEL: f"!in({MI300X.name},{MI355X.name})"}]
    return []
