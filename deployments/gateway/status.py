"""Gather the `Status` of an application, which `/foredraft/status` answers.

It joins three sources: Serve's details of the replicas, what each replica says of itself, and the scaling
policy's latest decisions.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence

from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config.http_options import key_warnings, option_warnings
from foredraft.cluster.placement.pools import REGISTRY, DeploymentSpec
from foredraft.cluster.status import (
    LEARNING_ALARM,
    SILENT_ALARM,
    SILENT_REGISTRY_ALARM,
    STALLED_ALARM,
    DrafterInfo,
    DrafterStatus,
    LearningStatus,
    ReplicaStatus,
    RoutingStatus,
    ScalingStatus,
    Status,
    TargetReport,
    TargetStatus,
)
from foredraft.deployments.autoscaling import last_decision
from foredraft.deployments.background import FailureLog, SharedCall
from foredraft.deployments.broadcast import Answer, ask_replicas
from foredraft.deployments.exposition import Exposition
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.sharing.member import Member
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.start_records import StartRecords

_STORE_SECONDS = 2  # to wait for the scaling policy's decisions


class StatusCollector:
    """The source of one application's `Status`. Call `update` before `collect`."""

    def __init__(self, overview: Overview, router: Router, member: Member) -> None:
        self._overview = overview
        self._router = router
        self._member = member
        self._handles: dict[str, DeploymentHandle[object]] = {}
        self._scaling: dict[str, ScalingStatus] = {}
        self._delays: list[str] = []
        self._scaling_failures = FailureLog("Reading the scaling decisions")
        self._scaling_read = SharedCall(self._read_scaling)

    def update(self, description: Description, handles: Mapping[str, DeploymentHandle[object]]) -> None:
        """Follow a config. `handles` has a handle for each of its pools, by the pool's name."""
        self._config = description.config
        self._specs = description.specs
        self._registry_specs = [spec for spec in self._specs if spec.name == REGISTRY]
        self._warnings = option_warnings(description.config)
        if not description.needs_key:
            self._warnings += key_warnings(os.environ)
        for name in handles.keys() - self._handles.keys():
            # `options` connects a handle, which it could not do later while the controller is away.
            self._handles[name] = handles[name].options()

    async def collect(self) -> Status:
        """Return the status now. The counts of requests are those of all the gateways."""
        router = self._router
        application = await self._overview.application()
        target_specs = [spec for spec in self._specs if spec.is_target]
        drafter_specs = [spec for spec in self._specs if spec.is_drafter]
        target_reports, drafter_reports, learning_reports = await asyncio.gather(
            self._ask(application, target_specs, TargetReport),
            self._ask(application, drafter_specs, DrafterInfo),
            self._ask(application, self._registry_specs, LearningStatus),
        )
        learning = next(iter(learning_reports.values()), None)
        targets = _join(_replicas(application, target_specs), target_reports, TargetStatus)
        drafters = _join(_replicas(application, drafter_specs), drafter_reports, DrafterStatus)
        await self._scaling_read.wait(_STORE_SECONDS)
        await router.refresh_replicas()  # a slow replica may have held up the answers
        census = await self._member.census()

        config = self._config
        return Status(
            app=self._overview.app_name,
            ready=router.can_serve,
            model=config.model,
            placement=config.placement,
            rehearsal=config.rehearsal,
            method=config.speculation.method,
            drafter_model=config.speculation.checkpoint,
            proposal_length=config.speculation.num_speculative_tokens,
            targets=targets,
            drafters=drafters,
            scaling=self._scaling,
            alarms=describe_alarms(targets, router.silent_ids) + self._learning_alarms(learning),
            waiting=describe_waiting(application, self._specs) + self._delays,
            failures=describe_failures(application),
            warnings=self._warnings,
            stale=self._describe_staleness(),
            routing=RoutingStatus(requests_by_reason=census.requests_by_reason, last=router.status().last),
            ongoing_requests=census.ongoing_requests,
            rejected_requests=census.rejected_requests,
            gateways=sorted(census.gateways, key=lambda gateway: (gateway.app, gateway.id)),
            learning=learning,
        )

    async def learning_metrics(self, application: ApplicationDetails) -> list[Exposition]:
        """Return the registry's metrics, if the application learns."""
        answers = await self._ask(application, self._registry_specs, Exposition, method="metrics")
        return list(answers.values())

    def _learning_alarms(self, learning: LearningStatus | None) -> list[str]:
        if learning is not None:
            return [LEARNING_ALARM + problem for problem in learning.problems]
        return [LEARNING_ALARM + SILENT_REGISTRY_ALARM] if self._registry_specs else []

    async def _ask(
        self,
        application: ApplicationDetails,
        specs: Sequence[DeploymentSpec],
        report_type: type[Answer],
        method: str = "status",
    ) -> dict[str, Answer]:
        """Return what the replicas of these deployments say of themselves, by their ids."""
        running = [spec.name for spec in specs if application.deployment(spec.name).may_answer]
        questions = [ask_replicas(self._handles[name], method, report_type) for name in running]
        reports: dict[str, Answer] = {}
        for answers in await asyncio.gather(*questions):
            reports.update(answers)
        return reports

    def _describe_staleness(self) -> list[str]:
        """Return a sentence for each part of the gateway's knowledge that it cannot bring up to date."""
        of_replicas = self._overview.describe_staleness()
        sentences = [of_replicas] if of_replicas else []
        of_polls = self._router.failures.cause
        if of_polls:
            sentences.append(f"Routing goes by old figures, since polling fails ({of_polls})")
        of_lead = self._member.failures.cause
        if of_lead:
            sentences.append(
                f"The counts of requests are one gateway's, since the lead does not answer ({of_lead})"
            )
        if self._scaling_failures.cause:
            sentences.append(f"The scaling decisions cannot be read ({self._scaling_failures.cause})")
        return sentences

    async def _read_scaling(self) -> None:
        with self._scaling_failures.guard():
            self._scaling = await asyncio.to_thread(self._scaling_decisions)
            self._delays = await asyncio.to_thread(self._start_delays, await self._overview.application())

    def _start_delays(self, application: ApplicationDetails) -> list[str]:
        """Return a sentence for each starting replica that waits out a fault. It blocks on Ray's store."""
        lines = []
        for spec in self._specs:
            records = StartRecords(self._overview.app_name, spec.name)
            for replica in application.deployment(spec.name).replicas:
                if replica.state == "STARTING" and replica.node_id:
                    delay = records.delay(replica.node_id, replica.replica_id)
                    if delay:
                        lines.append(f"{spec.name}: replica {replica.replica_id} {delay}")
        return lines

    def _scaling_decisions(self) -> dict[str, ScalingStatus]:
        """Return the latest decision for each deployment that scales. It blocks on Ray's store."""
        decisions = {}
        for spec in self._specs:
            pool = spec.under(self._config).pool
            if pool.min_replicas < pool.max_replicas:
                decision = last_decision(self._overview.app_name, spec.name)
                if decision is not None:
                    decisions[spec.name] = decision
        return decisions


def _replicas(application: ApplicationDetails, specs: Sequence[DeploymentSpec]) -> list[ReplicaStatus]:
    """Return what Serve knows of each replica of these deployments."""
    return [
        ReplicaStatus(
            id=replica.replica_id,
            deployment=spec.name,
            state=replica.state,
            hardware=spec.hardware.name,
            gpus=spec.gpus,
            node=replica.node_id,
            host=replica.node_ip,
            pid=replica.pid,
        )
        for spec in specs
        for replica in application.deployment(spec.name).replicas
    ]


def _join(
    replicas: list[ReplicaStatus],
    reports: Mapping[str, TargetReport | DrafterInfo],
    joined_type: type[TargetStatus | DrafterStatus],
) -> list[ReplicaStatus]:
    """Add to each replica its own report, if it gave one."""
    joined = []
    for replica in replicas:
        report = reports.get(replica.id)
        if report is None:
            joined.append(replica)
        else:
            joined.append(joined_type.model_validate(replica.model_dump() | report.model_dump()))
    return joined


def describe_alarms(targets: Sequence[ReplicaStatus], silent_ids: Sequence[str]) -> list[str]:
    """Return what is wrong with each target, after its id."""
    alarms = []
    for target in targets:
        if isinstance(target, TargetStatus):
            if target.stalled:
                alarms.append(f"{target.id}: {STALLED_ALARM}")
            if target.alarm:
                alarms.append(f"{target.id}: {target.alarm}")
        elif target.id in silent_ids:
            alarms.append(f"{target.id}: {SILENT_ALARM}")
    return alarms


def describe_waiting(application: ApplicationDetails, specs: Sequence[DeploymentSpec]) -> list[str]:
    """Return a sentence for each deployment that has replicas to which Ray has given no node."""
    lines = []
    for spec in specs:
        replicas = application.deployment(spec.name).replicas
        unplaced = [replica for replica in replicas if replica.state == "STARTING" and not replica.node_id]
        if unplaced:
            noun = "replica" if len(unplaced) == 1 else "replicas"
            lines.append(f"{spec.name}: {len(unplaced)} {noun} waiting for {spec.needs()}")
    return lines


def describe_failures(application: ApplicationDetails) -> list[str]:
    """Return the cause of each failed deployment, and that of a config which could not be built."""
    lines = []
    deployments = application.deployments
    has_failed_deployment = any(each.status == "DEPLOY_FAILED" for each in deployments.values())
    if application.status == "DEPLOY_FAILED" and not has_failed_deployment:
        lines.append(f"The latest config was not deployed: {application.message.strip()}")
    for name, deployment in deployments.items():
        if deployment.status in ("DEPLOY_FAILED", "UNHEALTHY") and deployment.cause:
            lines.append(f"{name}: {deployment.cause}")
    return lines
