"""The kinds of hardware, and how a Ray node shows which one it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ACCELERATOR_LABEL = "ray.io/accelerator-type"
HARDWARE_LABEL = "foredraft/hardware"  # for GPUs that Ray cannot name, such as a virtualised MI300X
_ACCELERATOR_RESOURCE_PREFIX = "accelerator_type:"
_GIB = 1 << 30


@dataclass(frozen=True)
class Hardware:
    """A kind of hardware that a pool of replicas can run on."""

    name: str
    accelerator_types: tuple[str, ...] = ()  # Ray's names for its cards
    gpu_bytes: int | None = None  # the memory of one GPU, if the kind says how much that is


MI300X = Hardware("mi300x", ("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF"), 192 * _GIB)
MI355X = Hardware("mi355x", ("AMD-Instinct-MI355X-OAM",), 288 * _GIB)
CUDA = Hardware("cuda")
CPU = Hardware("cpu")
OTHER_GPU = Hardware("gpu")  # what `auto` finds on any other card; vLLM picks its platform
NAMED = {kind.name: kind for kind in (MI300X, MI355X, CUDA, CPU)}  # the kinds that a config can name
_GPUS_BEST_FIRST = (MI355X, MI300X, CUDA, OTHER_GPU)
_CARDS_OF_OTHER_MAKERS = (  # the GPUs that Ray can name and that are not NVIDIA's
    *MI300X.accelerator_types,
    *MI355X.accelerator_types,
    "AMD-Instinct-MI50",
    "AMD-Instinct-MI100",
    "AMD-Instinct-MI210",
    "AMD-Instinct-MI250X",
    "AMD-Instinct-MI250X-MI250",
    "AMD-Instinct-MI300A",
    "AMD-Instinct-MI308X",
    "AMD-Instinct-MI308X-OAM",
    "AMD-Instinct-MI325X-OAM",
    "AMD-Instinct-MI350X-OAM",
    "AMD-Radeon-HD-7900",
    "AMD-Radeon-R9-200-HD-7900",
    "Intel-GPU-Max-1100",
    "Intel-GPU-Max-1550",
)


@dataclass(frozen=True)
class Node:
    """One machine of the Ray cluster."""

    id: str
    name: str
    hardware: Hardware
    gpus: int
    cpus: int


def identify(resources: Mapping[str, float], labels: Mapping[str, str]) -> Hardware:
    """Return a node's kind of hardware, from its Ray resources and labels."""
    if not resources.get("GPU"):
        return CPU
    labelled = labels.get(HARDWARE_LABEL, "").lower()
    if labelled in NAMED:
        return NAMED[labelled]
    cards = _accelerator_types(resources, labels)
    for kind in (MI300X, MI355X):
        if cards.intersection(kind.accelerator_types):
            return kind
    # Ray puts the maker in the name of AMD's and Intel's cards, and not in that of NVIDIA's.
    has_other_maker = any(card.startswith(("AMD", "Intel")) for card in cards)
    if cards and not has_other_maker:
        return CUDA
    return OTHER_GPU


def _accelerator_types(resources: Mapping[str, float], labels: Mapping[str, str]) -> set[str]:
    """Return Ray's names for a node's cards, which it gives as resources, as a label, or as both."""
    cards = set()
    for resource in resources:
        if resource.startswith(_ACCELERATOR_RESOURCE_PREFIX):
            cards.add(resource.removeprefix(_ACCELERATOR_RESOURCE_PREFIX))
    if labels.get(ACCELERATOR_LABEL):
        cards.add(labels[ACCELERATOR_LABEL])
    return cards


def resolve(name: str, nodes: Sequence[Node]) -> Hardware:
    """Return the hardware that a config means by `name`. `auto` is the best kind that the nodes have.

    A head that offers no cores is one that its owner keeps free of work. While no other node has joined it,
    `auto` therefore means whichever GPU comes.
    """
    if name != "auto":
        return NAMED[name]
    present = {node.hardware for node in nodes}
    for kind in _GPUS_BEST_FIRST:
        if kind in present:
            return kind
    if nodes and not any(node.cpus for node in nodes):
        return OTHER_GPU
    return CPU


def selectors(hardware: Hardware) -> list[dict[str, str]]:
    """Return Ray label selectors, any of which finds this hardware, even on nodes that are yet to join.

    As in `identify`, our label counts for more than the card.
    """
    if hardware.accelerator_types:
        cards = f"in({','.join(hardware.accelerator_types)})"
    elif hardware == CUDA:
        # NVIDIA's cards have too many names to list, so this excludes the other makers' instead.
        cards = f"!in({','.join(_CARDS_OF_OTHER_MAKERS)})"
    else:
        return []
    other_kinds = [kind for kind in NAMED.values() if kind != hardware]
    by_card = {ACCELERATOR_LABEL: cards, HARDWARE_LABEL: f"!in({_label_values(other_kinds)})"}
    by_label = {HARDWARE_LABEL: f"in({_label_values([hardware])})"}
    return [by_card, by_label]


def _label_values(kinds: Sequence[Hardware]) -> str:
    """Return these kinds as a selector's list, in small letters and in capitals, which differ to Ray."""
    return ",".join(f"{kind.name},{kind.name.upper()}" for kind in kinds)
