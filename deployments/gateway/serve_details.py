"""What the gateway and `foredraft apply` read of Serve's details of an application.

The fields have the names that they have in `ray.serve.schema`. Serve's own models cannot read the details
back, since the controller leaves out the fields that were never set.
"""

from typing import Self

from pydantic import BaseModel
from ray.serve.config import HTTPOptions

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import TARGET
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import RunningReplica

_ANY_INTERFACE = ("0.0.0.0", "::")
# A replica serves while it takes new settings, and while its node drains, until Serve stops it.
_RUNNING_STATES = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
# If a new replica has failed a health check, only these words of its message say that Serve has given up.
_STOPPED_ROLLOUT = "The update is stopped"


class ReplicaDetails(BaseModel):
    """One replica. It has no node until Ray has placed it."""

    replica_id: str
    state: str  # such as STARTING, RUNNING or STOPPING
    node_id: str | None = None
    node_ip: str | None = None
    pid: int | None = None
    actor_name: str | None = None
    version: str | None = None  # changes with anything that restarts or reconfigures it

    @property
    def is_recovering(self) -> bool:
        """Whether a restarted controller has yet to learn its state. It goes on with what it was doing."""
        return self.state == "RECOVERING"


class DeploymentOptions(BaseModel):
    """What is read of a deployment's options."""

    user_config: object = None


class DeploymentDetails(BaseModel):
    """One deployment: the gateway, a pool of targets, or the drafters."""

    status: str = ""  # such as UPDATING, HEALTHY, UNHEALTHY or DEPLOY_FAILED
    status_trigger: str = ""
    message: str = ""
    target_num_replicas: int = 0  # how many replicas Serve wants
    target_version: str | None = None  # the one that they should have
    deployment_config: DeploymentOptions = DeploymentOptions()
    replicas: list[ReplicaDetails] = []
    is_complete: bool = True  # not one of Serve's fields: False if replicas may be missing from the list

    @classmethod
    def of_unlisted(cls, running: list[RunningReplica]) -> Self:
        """Return the details of a deployment of which only the running replicas can be seen.

        While a new config is being built, and after that has failed, Serve lists no deployment, though their
        replicas run on and are replaced if they die. It does not scale meanwhile, so a pool at zero cannot be
        woken, and must not count as scaled to zero.
        """
        replicas = [
            ReplicaDetails(
                replica_id=each.id,
                state="RUNNING",
                node_id=each.node_id,
                node_ip=each.node_ip,
                actor_name=each.actor_name,
            )
            for each in running
        ]
        return cls(status="UPDATING", target_num_replicas=len(replicas), replicas=replicas, is_complete=False)

    @property
    def failed_to_start(self) -> bool:
        """Whether Serve has given up starting its replicas."""
        has_given_up = self.status_trigger == "REPLICA_STARTUP_FAILED" or _STOPPED_ROLLOUT in self.message
        return self.status == "DEPLOY_FAILED" and has_given_up

    @property
    def cause(self) -> str:
        """The cause in Serve's message: the text of a `DeployError`, or else the last line."""
        message = self.message.strip()
        _, marker, cause = message.rpartition(f"{DeployError.__name__}: ")
        return cause if marker else message.rpartition("\n")[-1]

    @property
    def running(self) -> list[ReplicaDetails]:
        """The replicas that take requests."""
        return [replica for replica in self.replicas if replica.state in _RUNNING_STATES]

    @property
    def may_answer(self) -> bool:
        """Whether any replica may be running, even if Serve does not know so just now."""
        is_recovering = any(replica.is_recovering for replica in self.replicas)
        return bool(self.running) or is_recovering or not self.is_complete

    @property
    def is_scaled_to_zero(self) -> bool:
        return self.is_complete and self.target_num_replicas == 0


class ApplicationDetails(BaseModel):
    """One application. It is empty until the controller has first answered."""

    status: str = ""
    message: str = ""
    route_prefix: str | None = None
    deployments: dict[str, DeploymentDetails] = {}

    def deployment(self, name: str) -> DeploymentDetails:
        """Return a deployment's details, which are empty if Serve does not list it."""
        return self.deployments.get(name) or DeploymentDetails(is_complete=False)

    @property
    def has_targets(self) -> bool:
        """Whether it is one of Foredraft's applications, and no door."""
        return GATEWAY in self.deployments and any(name.startswith(TARGET) for name in self.deployments)

    @property
    def applications_behind(self) -> list[str]:
        """The applications that this one is the door to, if it is a door."""
        match self.deployment(GATEWAY).deployment_config.user_config:
            case {"door": {"applications": [*names]}}:
                return names
        return []

    @property
    def is_foredrafts(self) -> bool:
        return self.has_targets or bool(self.applications_behind)

    @property
    def can_serve(self) -> bool:
        """Whether a target is running. A pool that has scaled to zero counts, since a request wakes it."""
        pools = [pool for name, pool in self.deployments.items() if name.startswith(TARGET)]
        return any(pool.is_scaled_to_zero or pool.running for pool in pools)


class HttpDetails(BaseModel):
    """Where Serve's HTTP proxy listens."""

    host: str | None = None
    port: int = 8000
    ssl_certfile: str | None = None

    @property
    def listens_beyond_loopback(self) -> bool:
        host = self.host if "host" in self.model_fields_set else HTTPOptions().host
        if host is None or host in ("localhost", "::1"):
            return False
        return not host.startswith("127.")

    @property
    def url(self) -> str:
        """The address at which a client on the proxy's machine reaches it."""
        scheme = "https" if self.ssl_certfile else "http"
        if self.host is None or self.host in _ANY_INTERFACE:
            return f"{scheme}://127.0.0.1:{self.port}"
        if ":" in self.host:
            return f"{scheme}://[{self.host}]:{self.port}"
        return f"{scheme}://{self.host}:{self.port}"


class InstanceDetails(BaseModel):
    """All of Serve. An application is parsed only by the gateway that belongs to it."""

    http_options: HttpDetails | None = None
    applications: dict[str, object] = {}
