"""Which gateway is an application's lead, what it answers, and how the others reach it.

A Serve handle cannot call one given replica, and would count each call as a request. So members call the
lead's actor directly. Ray runs `_settle_here` in that process, where `offer` has left the `Lead`.
"""

import asyncio
import threading
import uuid
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.serve_details import ApplicationDetails, ReplicaDetails
from foredraft.deployments.gateway.sharing.ledger import Ledger
from foredraft.deployments.gateway.sharing.messages import Description, Report, Share, View
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import SERVE_NAMESPACE

if TYPE_CHECKING:
    from ray.actor import ActorHandle

_ANSWER_SECONDS = 1


def choose_lead(application: ApplicationDetails) -> ReplicaDetails | None:
    """Return the running gateway with the lowest id, on which all agree. An outdated one comes last."""
    gateways = application.deployment(GATEWAY)

    def rank(replica: ReplicaDetails) -> tuple[bool, str]:
        return replica.version != gateways.target_version, replica.replica_id

    return min(gateways.running, key=rank, default=None)


def is_lead(application: ApplicationDetails, gateway: str) -> bool:
    lead = choose_lead(application)
    return lead is not None and lead.replica_id == gateway


class Lead:
    """The part of each of an application's own gateways that answers reports, for when it is the lead."""

    def __init__(self, description: Description, overview: Overview) -> None:
        self.description = description
        self._overview = overview
        self._ledger = Ledger()
        self._view = View(uuid.uuid4().hex, description, overview.last_known)
        self._lock = threading.Lock()  # an override of the gateway's environment can give it two event loops

    def settle(self, report: Report) -> Share:
        with self._lock:
            share = self._ledger.settle(report)
            view = self._current_view()
        new_view = None if view.version == report.view_version else view
        return replace(share, view=new_view, is_view_fresh=self._overview.is_first_hand)

    def _current_view(self) -> View:
        application = self._overview.last_known
        if self.description is not self._view.description or application is not self._view.application:
            self._view = View(uuid.uuid4().hex, self.description, application)
        return self._view


_offered: list[Lead] = []


def offer(lead: Lead) -> None:
    """Let other processes reach this one's `Lead`."""
    _offered[:] = [lead]


def _settle_here(actor: object, report: Report) -> Share:
    return _offered[0].settle(report)


class RemoteLead:
    """A caller of whichever gateway leads."""

    def __init__(self) -> None:
        self._actor_name: str | None = None
        self._actor: ActorHandle[object] | None = None

    async def settle(self, lead: ReplicaDetails, report: Report) -> Share:
        """Send a report to this replica. Raises if it is gone, or does not answer in time."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            if self._actor is None or lead.actor_name != self._actor_name:
                self._actor = await asyncio.to_thread(ray.get_actor, lead.actor_name or "", SERVE_NAMESPACE)
                self._actor_name = lead.actor_name
            share: Share = await self._actor.__ray_call__.remote(_settle_here, report)
            return share
