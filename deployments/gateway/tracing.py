"""Tell a gateway's tracer, which knows nothing of Serve or of the API, what becomes of each call."""

import socket
from collections.abc import Mapping

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import base_names
from foredraft.cluster.status import GatewayStatus
from foredraft.deployments.gateway.lines import IncomingReply
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.messages import Body, Call, Head, Part, RefusalError
from foredraft.deployments.routes import ROUTES
from foredraft.telemetry.tracing.gateway_trace import GatewayTrace
from foredraft.telemetry.tracing.gateway_tracer import GatewayTracer
from foredraft.telemetry.tracing.span import Attributes


def tracer_for(app: str, description: Description, gateway: GatewayStatus) -> GatewayTracer:
    """Return the tracer of an application's requests, in its own gateway or in a door's."""
    resource: Attributes = {
        "service.instance.id": gateway.id,
        "host.name": socket.gethostname(),
        "host.id": gateway.node or "",
        "foredraft.application": app,
        "foredraft.role": "gateway",
    }
    return GatewayTracer(description.tracing, description.config.slo, resource)


def begin_trace(
    tracer: GatewayTracer, call: Call, request: Mapping[str, object], config: Config | None
) -> GatewayTrace:
    """Begin the trace of a call. `config` is that of its model, if it has one."""
    attributes: Attributes = {"http.route": call.path, "gen_ai.operation.name": ROUTES[call.path].operation}
    model = request.get("model")
    if config is not None:
        attributes["foredraft.method"] = config.speculation.method
        model = model or base_names(config)[0]
    return tracer.start(call.headers, model, attributes)


def note_part(trace: GatewayTrace, part: Part) -> None:
    """Note a part of a target's reply."""
    trace.note_taken()
    if isinstance(part, Head):
        trace.status = part.status
    elif isinstance(part, Body):
        trace.note_body(part.data)
        if part.tokens:
            trace.note_tokens()
    else:  # an unstreamed reply shows its first token only by this notice
        trace.note_tokens()


def note_line(trace: GatewayTrace, reply: IncomingReply) -> None:
    """Note, as an attempt ends, whether its target had connected. It may have done so and sent nothing."""
    if reply.has_line:
        trace.note_taken()


def note_refusal(trace: GatewayTrace, refusal: RefusalError) -> None:
    trace.note_refusal(refusal.status, str(refusal))
