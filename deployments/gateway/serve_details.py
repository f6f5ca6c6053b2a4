"""What the gateway reads of Serve's details of an application.

The fields have the names that they have in `ray.serve.schema`. Serve's own models cannot read the details
back, since the controller leaves out the fields that were never set.
"""

from pydantic import BaseModel
from ray.serve.config import HTTPOptions

from foredraft.cluster.placement.pools import TARGET

_ANY_INTERFACE = ("0.0.0.0", "::")
# A replica serves while it takes new settings, and while its node drains, until Serve stops it.
_RUNNING_STATES = ("RUNNING", "UPDATING", "PENDING_MIGRATION")


class ReplicaDetails(BaseModel):
    """One replica. It has no node until Ray has placed it."""

    replica_id: str
    state: str  # such as STARTING, RUNNING or STOPPING
    node_id: str | None = None
    node_ip: str | None = None
    pid: int | None = None

    @property
    def is_recovering(self) -> bool:
        """Whether a restarted controller has yet to learn its state. It goes on with what it was doing."""
        return self.state == "RECOVERING"


class DeploymentDetails(BaseModel):
    """One deployment: the gateway, a pool of targets, or the drafters."""

    status: str = ""  # such as UPDATING, HEALTHY, UNHEALTHY or DEPLOY_FAILED
    message: str = ""
    target_num_replicas: int = 0  # how many replicas Serve wants
    replicas: list[ReplicaDetails] = []
    is_complete: bool = True  # not one of Serve's fields: False if replicas may be missing from the list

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
    def can_serve(self) -> bool:
        """Whether a target is running. A pool that has scaled to zero counts, since a request wakes it."""
        pools = [pool for name, pool in self.deployments.items() if name.startswith(TARGET)]
        return any(pool.is_scaled_to_zero or pool.running for pool in pools)


class HttpDetails(BaseModel):
    """Where Serve's HTTP proxy listens."""

    host: str | None = None
    port: int = 8000

    @property
    def listens_beyond_loopback(self) -> bool:
        host = self.host if "host" in self.model_fields_set else HTTPOptions().host
        if host is None or host in ("localhost", "::1"):
            return False
        return not host.startswith("127.")

    @property
    def url(self) -> str:
        """The address at which a client on the proxy's machine reaches it."""
        if self.host is None or self.host in _ANY_INTERFACE:
            return f"http://127.0.0.1:{self.port}"
        if ":" in self.host:
            return f"http://[{self.host}]:{self.port}"
        return f"http://{self.host}:{self.port}"


class InstanceDetails(BaseModel):
    """All of Serve. An application is parsed only by the gateway that belongs to it."""

    http_options: HttpDetails | None = None
    applications: dict[str, object] = {}
