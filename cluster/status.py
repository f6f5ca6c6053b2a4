"""The status of a running application: what replicas report, and what `/foredraft/status` answers.

Users store this JSON and programs read it, so a field keeps its name and its meaning. A new field needs a
default, so that the files of earlier releases still open.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Tag

from foredraft.cluster.versions import Version

# The alarms that the gateway raises about a target.
STALLED_ALARM = "its engine has stalled, so it gets no requests"
SILENT_ALARM = "it has stopped answering the gateway"
# And about an application that learns. Each of those begins with the first.
LEARNING_ALARM = "learning: "
SILENT_REGISTRY_ALARM = "the registry does not answer, so each replica keeps the version that it has"


class StatusModel(BaseModel):
    """A part of the status. It cannot be changed, and it ignores the keys of later releases."""

    model_config = ConfigDict(frozen=True)


class CapacityStatus(StatusModel):
    """How many tokens a second a target can commit within the SLO, and what stops it from doing more."""

    tokens_per_second: int | float
    batch: int
    limit: str  # batch, tpot, ttft, unreachable or unmeasured


class MeasuredCosts(StatusModel):
    """What a target has learnt about its rounds. `foredraft simulate replica` replays it."""

    batches: list[int]  # the largest batch size of each tier
    lengths: list[int]  # the proposal lengths that it chooses among
    chosen: list[int]  # the proposal length of each tier
    round_seconds: list[list[float]]  # [batches, lengths]
    survival: list[float]  # the share of rounds that accept each position
    prefill_token_seconds: float
    # [batches, lengths]: what a request commits in `round_seconds`, with trimming and lookups.
    round_tokens: list[list[float]] | None = None
    largest_batch: int | None = None  # that has been timed; the costs of larger ones are extrapolated


class SteeringStatus(StatusModel):
    """What a target's policies have decided, and why."""

    proposal_length: int
    length_reason: str
    length_changes: int
    probe_rounds: int
    alarm: str | None
    demand_tokens_per_second: float
    capacity: CapacityStatus
    costs: MeasuredCosts | None  # None until a round has been timed
    # Of the latest rounds, over plain steps that were timed at their batch sizes.
    speedup: float | None = None


class AdapterStatus(StatusModel):
    """How speculation has fared on the requests for one name: a LoRA adapter's, or the target's own."""

    requests: int = 0
    rounds: int = 0
    proposed: int = 0
    accepted: int = 0


class SamplingStatus(StatusModel):
    """A target's part in learning: the version of the drafter that it uses, and what it has sampled."""

    version: int
    sampled_requests: int
    sampled_tokens: int
    dropped_requests: int  # that were sampled, and that the trainer could not take


class EngineStatus(SteeringStatus):
    """A target's engine: its limits, its policies, and its counts since it started.

    The counts from `rounds` to `right_first_drafts` are copied by name from `Totals` in
    `telemetry/records.py`.
    """

    max_model_len: int
    async_scheduling: bool | None
    ongoing_requests: int
    rounds: int
    proposed: int
    accepted: int
    committed: int
    rounds_without_drafter: int
    drafter_timeouts: int
    overlap_hits: int
    overlap_misses: int
    lookup_rounds: int = 0
    lookup_proposed: int = 0
    lookup_accepted: int = 0
    first_drafts: int = 0
    right_first_drafts: int = 0
    dropped_spans: int
    stalled: bool = False  # it has had work for `limits.stall_s`, and has taken no step
    adapters: dict[str, AdapterStatus] = {}  # by name, with the target's own; empty if it has no adapters
    learning: SamplingStatus | None = None


class TargetReport(EngineStatus):
    """What a Target replica says of itself."""

    id: str
    drafter: str | None  # the Drafter replica that it is connected to


class OverlapStatus(StatusModel):
    """How often a drafter's proposals were ready before its targets asked for them."""

    hits: int
    misses: int
    fan_out: int  # how many outcomes it last drafted ahead for


class DraftServerStatus(StatusModel):
    """A drafter's targets, its memory, and its counts since it started."""

    targets: dict[str, str]  # the node of each connected Target replica
    requests: int
    kv_blocks_used: int
    kv_blocks: int
    slots: int
    busy_seconds: float
    evictions: int
    passes: int
    shared_passes: int  # forward passes that answered several targets
    feature_rows: int
    feature_bytes: int
    cached_tokens: int
    skipped_tokens: int
    overlap: OverlapStatus | None


class DrafterInfo(DraftServerStatus):
    """What a Drafter replica says of itself. Targets find their drafter by it."""

    id: str
    node: str
    host: str
    port: int
    pairing_key: str = ""  # it can draft for the targets that have the same one
    version: int | None = None  # of its weights, if the application learns


class ReplicaStatus(StatusModel):
    """What Serve knows of a replica. It is all there is of one that is starting, or that did not answer."""

    id: str
    deployment: str
    state: str
    hardware: str
    gpus: int | float
    node: str | None
    host: str | None
    pid: int | None


class TargetStatus(TargetReport, ReplicaStatus):
    """A Target replica that answered."""


class DrafterStatus(DrafterInfo, ReplicaStatus):
    """A Drafter replica that answered."""


def _whether_it_answered(replica: object) -> str:
    """Tell the kinds of replica apart by one key, so that a faulty report is an error and not a silence."""
    fields = replica if isinstance(replica, Mapping) else getattr(replica, "__dict__", {})
    has_report = "ongoing_requests" in fields or "requests" in fields
    return "answered" if has_report else "silent"


_Silent = Annotated[ReplicaStatus, Tag("silent")]
_AnyTarget = Annotated[
    Annotated[TargetStatus, Tag("answered")] | _Silent, Discriminator(_whether_it_answered)
]
_AnyDrafter = Annotated[
    Annotated[DrafterStatus, Tag("answered")] | _Silent, Discriminator(_whether_it_answered)
]


class ScalingStatus(StatusModel):
    """The scaling policy's latest decision for one deployment."""

    replicas: int
    reason: str
    # What keeps the pool from its SLO, if scaling cannot mend it: `bounds`, `prompts` or `latency`.
    shortfall: str | None = None
    shortfall_reason: str | None = None


class RoutingStatus(StatusModel):
    """Why the gateways sent requests where it did."""

    requests_by_reason: dict[str, int]
    last: str


class GatewayStatus(StatusModel):
    """One gateway that serves the application, and its counts of that application's requests."""

    id: str
    app: str  # the application whose replica it is, which may be a door
    node: str | None = None
    host: str | None = None
    pid: int | None = None
    ongoing_requests: int = 0
    rejected_requests: int = 0
    requests_by_reason: dict[str, int] = {}
    dropped_spans: int = 0  # of its own


class TrainerReport(StatusModel):
    """What the Trainer replica says of itself."""

    activity: str  # such as "training", or "waiting for traffic"
    problem: str | None = None
    steps: int = 0
    loss: float | None = None
    buffered_requests: int = 0
    buffered_bytes: int = 0
    held_out_requests: int = 0
    candidates: int = 0  # that it has judged
    last_verdict: str | None = None


class LearningStatus(StatusModel):
    """What the Registry replica knows: the versions of the drafter, and how learning stands."""

    id: str
    directory: str
    in_use: int
    pinned: int | None
    versions: list[Version]
    trainer: TrainerReport | None  # None while it does not report
    problems: list[str]


class Status(StatusModel):
    """A whole application."""

    app: str
    ready: bool
    model: str
    placement: str
    rehearsal: bool
    method: str
    drafter_model: str | None
    proposal_length: int | Literal["auto"]
    targets: list[_AnyTarget]
    drafters: list[_AnyDrafter]
    scaling: dict[str, ScalingStatus]  # by deployment
    alarms: list[str]
    waiting: list[str]
    failures: list[str]
    warnings: list[str] = []  # about options of the config that have no effect
    stale: list[str] = []  # what the gateway cannot bring up to date, and why
    routing: RoutingStatus
    ongoing_requests: int
    rejected_requests: int
    gateways: list[GatewayStatus] = []  # the counts above are their sums
    learning: LearningStatus | None = None  # None if it does not learn, or if its registry does not answer


class DoorStatus(StatusModel):
    """A door, which serves several applications from one endpoint."""

    app: str
    ready: bool  # some application is
    applications: dict[str, Status]
    absent: dict[str, str]  # the applications that it cannot serve, and why
    warnings: list[str]
