"""What a gateway and the lead send each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.cluster.config import Config, Tracing
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.cluster.policies.routing import Prefix
from foredraft.cluster.status import GatewayStatus
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.launch import with_absolute_trace_directory

# Some prefixes of one prompt, and the target that it was sent to.
SentPrompt = tuple[Sequence[Prefix], str]


@dataclass(frozen=True)
class Description:
    """What a gateway must know of an application in order to serve it."""

    config: Config
    specs: Sequence[DeploymentSpec]
    needs_key: bool  # whether the application's own gateways ask for an API key
    base: Path = Path()  # what the config's relative paths are relative to

    @property
    def tracing(self) -> Tracing:
        """The config's section, with the same directory that the targets make of it."""
        return with_absolute_trace_directory(self.config, self.base).tracing


@dataclass(frozen=True)
class View:
    """The lead's knowledge of its application. Members take it from there, to spare Serve's controller."""

    version: str
    description: Description
    application: ApplicationDetails


@dataclass(frozen=True)
class Report:
    """One gateway's state, and what has happened in it since its last report."""

    gateway: GatewayStatus
    member: str  # a door's gateway has two while a model that it has taken up again still drains
    room: int = 0  # the sequences that the whole application may hold, as this gateway sees it
    held: int = 0  # the sequences that it has admitted
    waiting: int = 0  # those that wait for this report's answer
    is_admitting: bool = False  # it has lately taken a request
    refusals: int = 0  # of which no target has been told
    requests_by_target: dict[str, int] = field(default_factory=dict)
    streams_by_proxy: dict[str, int] = field(default_factory=dict)
    prompts: Sequence[SentPrompt] = ()
    view_version: str | None = None  # of the last that it was sent
    wants_gateways: bool = False


@dataclass(frozen=True)
class Share:
    """The answer to a report. Its counts and its prompts are those of the other gateways."""

    allowance: int  # the gateway may admit a request while it holds fewer sequences than this
    members: int  # how many gateways there are
    busy_others: int  # how many of the others hold requests
    is_tight: bool  # so little room is left that a gateway should give back at once what it no longer needs
    refusals: int  # for this gateway to tell a target of
    requests_by_target: dict[str, int]
    streams_by_proxy: dict[str, int]
    prompts: Sequence[SentPrompt]
    gateways: Sequence[GatewayStatus] = ()  # all of them, if the report asked
    departed_refusals: int = 0  # the rejected requests of gateways that are gone, if the report asked
    view: View | None = None  # unless the gateway has it
    is_view_fresh: bool = False  # False while the lead cannot reach Serve's controller
