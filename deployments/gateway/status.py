"""The live picture of an application: what `/foredraft/status` answers."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.autoscaling import last_decision
from foredraft.deployments.broadcast import ask_replicas
from foredraft.deployments.gateway.overview import Overview


def _replicas(application: dict[str, Any], spec: DeploymentSpec) -> list[dict[str, Any]]:
    replicas: list[dict[str, Any]] = application.get("deployments", {}).get(spec.name, {}).get("replicas", [])
    return replicas


def waiting_for(application: dict[str, Any], wanted: Sequence[DeploymentSpec]) -> list[str]:
    """A sentence for each deployment that has replicas to which Ray has given no node."""
    lines = []
    for spec in wanted:
        if count := sum(
            not r.get("node_id") and r["state"] == "STARTING" for r in _replicas(application, spec)
        ):
            lines.append(f"{spec.name}: {count} replica{'s' * (count > 1)} waiting for {spec.needs()}")
    return lines


def failures(application: dict[str, Any]) -> list[str]:
    """Each failed deployment's cause, without the traceback that Serve wraps around it."""
    lines = []
    deployments = application.get("deployments", {})
    has_own_failure = any(each["status"] == "DEPLOY_FAILED" for each in deployments.values())
    if application.get("status") == "DEPLOY_FAILED" and not has_own_failure:
        lines.append(f"The latest config was not deployed: {application['message'].strip()}")
    for name, each in deployments.items():
        if each["status"] in ("DEPLOY_FAILED", "UNHEALTHY") and (message := each["message"].strip()):
            _, ours, cause = message.rpartition(f"{DeployError.__name__}: ")
            lines.append(f"{name}: {cause if ours else message.splitlines()[-1]}")
    return lines


async def describe(
    config: Config, wanted: Sequence[DeploymentSpec], pools: Mapping[str, Any], overview: Overview
) -> dict[str, Any]:
    application, running = await overview.application(), await overview.running()
    answers = await asyncio.gather(*(ask_replicas(pools[d.name]) for d in wanted if running.get(d.name)))
    reports = {name: report for pool in answers for name, report in pool.items()}

    def rows(drafters: bool) -> list[dict[str, Any]]:
        return [
            {
                "id": replica["replica_id"],
                "deployment": spec.name,
                "state": replica["state"],
                "hardware": spec.hardware.name,
                "gpus": spec.gpus,
                "node": replica.get("node_id"),
                "host": replica.get("node_ip"),
                "pid": replica.get("pid"),
                **reports.get(replica["replica_id"], {}),
            }
            for spec in wanted
            if spec.is_drafter == drafters
            for replica in _replicas(application, spec)
        ]

    scaled = [d.name for d in wanted if d.pool.min_replicas < d.pool.max_replicas]
    decisions = await asyncio.to_thread(
        lambda: {name: last_decision(overview.app_name, name) for name in scaled}
    )
    targets = rows(drafters=False)
    return {
        "app": overview.app_name,
        "ready": await overview.can_serve(),
        "model": config.model,
        "placement": config.placement,
        "rehearsal": config.rehearsal,
        "method": config.speculation.method,
        "drafter_model": config.speculation.checkpoint,
        "proposal_length": config.speculation.num_speculative_tokens,
        "targets": targets,
        "drafters": rows(drafters=True),
        "scaling": {name: decision for name, decision in decisions.items() if decision},
        "alarms": [f"{target['id']}: {target['alarm']}" for target in targets if target.get("alarm")],
        "waiting": waiting_for(application, wanted),
        "failures": failures(application),
    }
