"""A gateway's way to the lead of one application, which may be the gateway itself."""

from dataclasses import replace

from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.sharing.lead import Lead, RemoteLead, choose_lead
from foredraft.deployments.gateway.sharing.messages import Report, Share, View


class LeadLink:
    """The sender of one gateway's reports. It keeps the gateway's `Overview` up to date from the answers."""

    def __init__(self, overview: Overview, own_lead: Lead | None = None) -> None:
        """`own_lead` is None in a door, whose gateways never lead."""
        self.view: View | None = None  # the last from another gateway
        self._overview = overview
        self._own_lead = own_lead
        self._remote_lead = RemoteLead()

    async def settle(self, report: Report) -> Share | None:
        """Take a report to the lead, and return its answer, or None if no gateway is running yet."""
        lead = choose_lead(self._overview.last_known)
        if lead is None:
            return None
        if self._own_lead is not None and lead.replica_id == report.gateway.id:
            return self._own_lead.settle(report)

        known_version = None if self.view is None else self.view.version
        try:
            share = await self._remote_lead.settle(lead, replace(report, view_version=known_version))
        except Exception:
            self._overview.distrust()  # there may be a new lead
            raise
        if share.view is not None:
            self.view = share.view
        if self.view is not None and share.is_view_fresh:
            self._overview.take(self.view.application)
        return share
