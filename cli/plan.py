"""`foredraft plan`: show where a config's replicas would go, without deploying anything.

The plan is the one that the builder makes when it deploys. This module finds the nodes to plan for, which are
either a live cluster's or described on the command line, and prints the result.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config_file
from foredraft.cli.output.terminal import JsonFlag, fail, out, print_json, printable
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError, suggest
from foredraft.cluster.placement.hardware import CPU, NAMED, Hardware, Node
from foredraft.cluster.placement.pools import TRAINER

if TYPE_CHECKING:
    from foredraft.cluster.placement.memory import MemorySplit
    from foredraft.cluster.placement.pools import DeploymentSpec
    from foredraft.deployments.startup.planning import Plan

# The size of a node that is described on the command line.
_GPUS_PER_NODE = 8
_CORES_PER_NODE = 128

_NODE_GROUP = re.compile(r"(?P<kind>\w+)(?::(?P<count>\d{1,4}))?")
_GIB = 2**30


def plan(
    config: ConfigArgument,
    nodes: Annotated[
        str | None,
        typer.Option(help="Such as mi300x:2,mi355x:1, with 8 GPUs a node. Default: the live cluster."),
    ] = None,
    address: Annotated[str, typer.Option(help="The Ray cluster.")] = "auto",
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a config's replicas would go, and how their memory divides."""
    from foredraft.deployments.startup.planning import make_plan

    try:
        file = read_config_file(config)
        door = file.choose_door(app)
        names = file.choose(app) if door is None else file.applications_meant(door, app)
        configs = {name: file.config(name) for name in names}
        if not configs:
            raise DeployError(f"{config}: it has none of the applications behind {door}")
        fleet = _live_nodes(address) if nodes is None else parse_nodes(nodes)
        if door is not None:
            _plan_in_turn(configs, fleet, as_json)
            return
        result = make_plan(configs[names[0]], fleet, Path.cwd())
    except DeployError as error:
        fail(error)

    if as_json:
        print_json(_as_json(result, fleet))
    else:
        _print_plan(result, fleet)
    if result.problems:
        fail("it does not fit.\n" + "\n".join(result.problems))


def _plan_in_turn(configs: dict[str, Config], fleet: list[Node], as_json: bool) -> None:
    """Plan the applications of a door, each on the GPUs that the minimum of those before it leaves."""
    from foredraft.deployments.startup.planning import make_plan

    documents = {}
    problems = []
    for name, config in configs.items():
        result = make_plan(config, fleet, Path.cwd())
        documents[name] = _as_json(result, fleet)
        problems += [f"{name}: {problem}" for problem in result.problems]
        if not as_json:
            heading = name if len(documents) == 1 else f"\n{name}, on the GPUs that are left"
            out.print(printable(heading), style="bold")
            _print_plan(result, fleet)
        taken = Counter(node for node, _ in _replica_labels(result))
        fleet = [replace(node, gpus=node.gpus - taken[node]) for node in fleet]
    if as_json:
        print_json({"fits": not problems, "problems": problems, "applications": documents})
    if problems:
        fail("it does not fit.\n" + "\n".join(problems))


def parse_nodes(text: str) -> list[Node]:
    """Return the nodes that `--nodes` describes. `mi300x:2` gives the nodes `mi300x-0` and `mi300x-1`."""
    nodes: list[Node] = []
    nodes_of_kind: Counter[str] = Counter()
    for group in text.lower().replace(" ", "").split(","):
        hardware, count = _parse_node_group(group)
        gpus = 0 if hardware == CPU else _GPUS_PER_NODE
        for _ in range(count):
            name = f"{hardware.name}-{nodes_of_kind[hardware.name]}"
            nodes.append(Node(id=name, name=name, hardware=hardware, gpus=gpus, cpus=_CORES_PER_NODE))
            nodes_of_kind[hardware.name] += 1
    return nodes


def _parse_node_group(group: str) -> tuple[Hardware, int]:
    """Return the hardware and the number of nodes in `KIND:COUNT`. A bare `KIND` is one node."""
    match = _NODE_GROUP.fullmatch(group)
    if match is None:
        raise DeployError(f"--nodes: expected KIND:COUNT, such as mi300x:2,mi355x:1, not {group!r}")
    kind = match["kind"]
    if kind not in NAMED:
        raise DeployError(f"--nodes: unknown hardware {kind!r}; {suggest(kind, NAMED)}")
    return NAMED[kind], int(match["count"] or 1)


def _live_nodes(address: str) -> list[Node]:
    """Return the nodes of the Ray cluster at this address."""
    from foredraft.deployments.startup.nodes import running_cluster

    try:
        nodes = running_cluster(address)
    except ConnectionError:
        nodes = None
    if not nodes:
        raise DeployError(f"no Ray cluster at {address!r}; start one, or describe one with --nodes mi300x:2")
    return nodes


def _as_json(plan: "Plan", nodes: list[Node]) -> dict[str, object]:
    """Return what `--json` prints."""
    return {
        "fits": not plan.problems,
        "nodes": [
            {"id": node.id, "name": node.name, "hardware": node.hardware.name, "gpus": node.gpus}
            for node in nodes
        ],
        "deployments": [_deployment_as_json(plan, spec) for spec in plan.specs],
        "replicas": [
            {
                "deployment": placed.deployment,
                "replica": placed.replica,
                "node": placed.node.id,
                "gpus": placed.gpus,
            }
            for placed in plan.placement.seats
        ],
        "gateways": {"min_replicas": plan.gateways.least, "max_replicas": plan.gateways.most},
        "problems": plan.problems,
        "notes": plan.notes,
    }


def _deployment_as_json(plan: "Plan", spec: "DeploymentSpec") -> dict[str, object]:
    memory = plan.memory.get(spec.name)
    return {
        "name": spec.name,
        "hardware": spec.hardware.name,
        "gpus": spec.gpus,
        "min_replicas": spec.pool.min_replicas,
        "max_replicas": spec.pool.max_replicas,
        "room": plan.placement.room[spec.name],
        "memory_per_gpu": _memory_as_json(memory) if memory else None,
    }


def _memory_as_json(memory: "MemorySplit") -> dict[str, int]:
    return {"weight_bytes": memory.weight_bytes, "kv_bytes": memory.kv_bytes, "kv_tokens": memory.kv_tokens}


def _print_plan(plan: "Plan", nodes: list[Node]) -> None:
    gpu_nodes = [node for node in nodes if node.gpus]
    if gpu_nodes:
        out.print(_gpu_grid(plan, gpu_nodes))
        learner = "   L: the trainer" if any(spec.name == TRAINER for spec in plan.specs) else ""
        out.print(f"\nT: a target's rank   D: a drafter{learner}   .: free\n")
    out.print(_deployment_table(plan))
    if plan.gateways.most > 1:
        out.print(f"Gateways: from {plan.gateways.least} to {plan.gateways.most}, spread over the nodes.")
    for note in plan.notes:
        out.print(printable(note))


def _gpu_grid(plan: "Plan", nodes: list[Node]) -> Table:
    """Return a table with a row for each node and a column for each GPU, which names the replicas on it."""
    labels = _replica_labels(plan)
    most_gpus = max(node.gpus for node in nodes)
    gpu_headings = [f"GPU{gpu}" for gpu in range(most_gpus)]
    grid = Table("node", "kind", *gpu_headings, box=None, pad_edge=False)
    for node in nodes:
        # Live nodes are named by their address, which several may share.
        name = node.name if node.id == node.name else f"{node.name} {node.id[:6]}"
        cells = [_gpu_cell(labels.get((node, gpu), [])) for gpu in range(node.gpus)]
        grid.add_row(printable(name), node.hardware.name, *cells)
    return grid


def _replica_labels(plan: "Plan") -> dict[tuple[Node, int], list[str]]:
    """Return the replicas on each GPU of each node. Targets are T0, T1 and so on, and drafters D0, D1."""
    labels: dict[tuple[Node, int], list[str]] = defaultdict(list)
    labelled: Counter[str] = Counter()
    for placed in plan.placement.seats:
        initial = "L" if placed.deployment == TRAINER else placed.deployment[0]
        for gpu in placed.gpus:
            labels[placed.node, gpu].append(f"{initial}{labelled[initial]}")
        labelled[initial] += 1
    return labels


def _gpu_cell(labels: list[str]) -> Text:
    if not labels:
        return Text(".", style="dim")
    colour = "cyan" if labels[0].startswith("T") else "magenta"
    return Text("\n".join(labels), style=colour)


def _deployment_table(plan: "Plan") -> Table:
    """Return a table of each deployment's size, and of how it divides the memory of a GPU."""
    headings = ("deployment", "kind", "GPUs", "replicas", "weights/GPU", "KV/GPU", "KV tokens")
    table = Table(*headings, box=None, pad_edge=False)
    for spec in plan.specs:
        replicas = str(spec.pool.min_replicas)
        if spec.pool.max_replicas != spec.pool.min_replicas:
            replicas += f"-{spec.pool.max_replicas}"
        memory = plan.memory.get(spec.name)
        if memory:
            sizes = [_gibibytes(memory.weight_bytes), _gibibytes(memory.kv_bytes), f"{memory.kv_tokens:,}"]
        else:
            sizes = ["-", "-", "-"]
        table.add_row(spec.name, spec.hardware.name, f"{spec.gpus:g}", replicas, *sizes)
    return table


def _gibibytes(size: float) -> str:
    """Format a number of bytes. A KV cache that has no room is negative, and shows as 0."""
    return f"{max(size, 0) / _GIB:.1f} GiB"
