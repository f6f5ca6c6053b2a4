"""`foredraft plan`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.output.terminal import JsonFlag, fail, out, print_json, printable
from foredraft.cluster.errors import DeployError, suggest
from foredraft.cluster.placement.hardware import CPU, NAMED, Node

if TYPE_CHECKING:
    from foredraft.deployments.startup.planning import Plan

_GPUS, _CORES = 8, 128  # of a node named on the command line


def parse_nodes(text: str) -> list[Node]:
    nodes: list[Node] = []
    for part in text.lower().replace(" ", "").split(","):
        if not (match := re.fullmatch(r"(\w+)(?::(\d{1,4}))?", part)):
            raise DeployError(f"--nodes: expected KIND:COUNT, such as mi300x:2,mi355x:1, not {part!r}")
        name, count = match.groups("1")
        if name not in NAMED:
            raise DeployError(f"--nodes: unknown hardware {name!r}; {suggest(name, NAMED)}")
        first, kind = sum(node.hardware.name == name for node in nodes), NAMED[name]
        labels = [f"{name}-{index}" for index in range(first, first + int(count))]
        nodes += [Node(label, label, kind, _GPUS * (kind != CPU), _CORES) for label in labels]
    return nodes


def _live_nodes(address: str) -> list[Node]:
    from foredraft.deployments.startup.nodes import running_cluster

    try:
        if nodes := running_cluster(address):
            return nodes
    except ConnectionError:
        pass
    raise DeployError(f"no Ray cluster at {address!r}; start one, or describe one with --nodes mi300x:2")


def _report(plan: "Plan", nodes: list[Node]) -> dict[str, Any]:
    return {
        "fits": not plan.problems,
        "nodes": [{"id": n.id, "name": n.name, "hardware": n.hardware.name, "gpus": n.gpus} for n in nodes],
        "deployments": [
            {
                "name": spec.name,
                "hardware": spec.hardware.name,
                "gpus": spec.gpus,
                "min_replicas": spec.pool.min_replicas,
                "max_replicas": spec.pool.max_replicas,
                "room": plan.placement.room[spec.name],
                "memory_per_gpu": asdict(memory) if (memory := plan.memory.get(spec.name)) else None,
            }
            for spec in plan.specs
        ],
        "replicas": [
            {"deployment": seat.deployment, "replica": seat.replica, "node": seat.node.id, "gpus": seat.gpus}
            for seat in plan.placement.seats
        ],
        "problems": plan.problems,
        "notes": plan.notes,
    }


def _draw(plan: "Plan", nodes: list[Node]) -> None:
    cells: dict[tuple[Node, int], list[str]] = {}
    numbers = {"T": 0, "D": 0}
    for seat in plan.placement.seats:
        letter = seat.deployment[0]
        for gpu in seat.gpus:
            cells.setdefault((seat.node, gpu), []).append(f"{letter}{numbers[letter]}")
        numbers[letter] += 1

    def cell(names: list[str]) -> Text:
        return (
            Text("\n".join(names), "cyan" if names[0][0] == "T" else "magenta") if names else Text(".", "dim")
        )

    if widest := max((node.gpus for node in nodes), default=0):
        grid = Table("node", "kind", *(f"GPU{gpu}" for gpu in range(widest)), box=None, pad_edge=False)
        for node in nodes:
            name = node.name if node.id == node.name else f"{node.name} {node.id[:6]}"
            if node.gpus:
                grid.add_row(
                    printable(name),
                    node.hardware.name,
                    *(cell(cells.get((node, g), [])) for g in range(node.gpus)),
                )
        out.print(grid, "\nT: a target's rank   D: a drafter   .: free\n", sep="")

    pools = Table(
        "deployment",
        "kind",
        "GPUs",
        "replicas",
        "weights/GPU",
        "KV/GPU",
        "KV tokens",
        box=None,
        pad_edge=False,
    )
    for spec in plan.specs:
        sizes = ["-"] * 3
        if memory := plan.memory.get(spec.name):
            sizes = [f"{max(size, 0) / 2**30:.1f} GiB" for size in (memory.weight_bytes, memory.kv_bytes)]
            sizes.append(f"{memory.kv_tokens:,}")
        replicas = "-".join(map(str, dict.fromkeys((spec.pool.min_replicas, spec.pool.max_replicas))))
        pools.add_row(spec.name, spec.hardware.name, f"{spec.gpus:g}", replicas, *sizes)
    out.print(pools)
    for note in plan.notes:
        out.print(printable(note))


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
        parsed = read_config(config, app)
        fleet = _live_nodes(address) if nodes is None else parse_nodes(nodes)
        result = make_plan(parsed, fleet, Path.cwd())
    except DeployError as error:
        fail(error)
    if as_json:
        print_json(_report(result, fleet))
    else:
        _draw(result, fleet)
    if result.problems:
        fail("it does not fit.\n" + "\n".join(result.problems))
