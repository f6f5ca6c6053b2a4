"""The metrics of an application as a whole, which `/metrics` gives beside those of its targets."""

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from foredraft.deployments.exposition import Exposition, expose
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.sharing.member import Census


def describe_application(app: str, application: ApplicationDetails, census: Census) -> Exposition:
    """Return the counts of replicas and of requests. Every gateway gives the same ones."""
    running = GaugeMetricFamily("foredraft_running_replicas", "Those that serve.", labels=["deployment"])
    wanted = GaugeMetricFamily("foredraft_wanted_replicas", "The count in force.", labels=["deployment"])
    for name, deployment in application.deployments.items():
        running.add_metric([name], len(deployment.running))
        wanted.add_metric([name], deployment.target_num_replicas)

    ongoing = GaugeMetricFamily("foredraft_ongoing_requests", "Admitted and not ended.", labels=["gateway"])
    rejected = CounterMetricFamily("foredraft_rejected_requests", "For a full queue.", labels=["gateway"])
    for gateway in census.gateways:
        ongoing.add_metric([gateway.id], gateway.ongoing_requests)
        rejected.add_metric([gateway.id], gateway.rejected_requests)
    return expose(app, [running, wanted, ongoing, rejected], {"application": app})
