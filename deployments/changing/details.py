"""What `foredraft apply` reads of Serve's details, beyond what the gateway does."""

from pydantic import BaseModel

from foredraft.deployments.gateway.serve_details import HttpDetails
from foredraft.deployments.ray_internals import RunningReplica


class ReplicaDetails(BaseModel):
    """One replica."""

    replica_id: str
    state: str
    node_id: str | None = None
    version: str | None = None


class DeploymentDetails(BaseModel):
    """One deployment."""

    status: str = ""
    status_trigger: str = ""
    message: str = ""
    target_num_replicas: int = 0
    target_version: str | None = None
    replicas: list[ReplicaDetails] = []

    @classmethod
    def of_unlisted(cls, running: list[RunningReplica]) -> "DeploymentDetails":
        replicas = [
            ReplicaDetails(replica_id=each.id, state="RUNNING", node_id=each.node_id) for each in running
        ]
        return cls(target_num_replicas=len(replicas), replicas=replicas)

    @property
    def failed_to_start(self) -> bool:
        """Whether Serve has given up starting its replicas."""
        return self.status == "DEPLOY_FAILED" and self.status_trigger == "REPLICA_STARTUP_FAILED"


class ApplicationDetails(BaseModel):
    """One application."""

    status: str = ""
    route_prefix: str | None = None
    deployments: dict[str, DeploymentDetails] = {}

    def deployment(self, name: str) -> DeploymentDetails:
        return self.deployments.get(name) or DeploymentDetails()


class InstanceDetails(BaseModel):
    """All of Serve."""

    http_options: HttpDetails | None = None
    applications: dict[str, object] = {}
