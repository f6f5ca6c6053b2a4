"""OTLP receivers, for HTTP and for gRPC, that decode with the official protobuf definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


class Received(list):
    """The spans that have arrived, with the headers and the resource that came last."""

    def take(self, request, headers):
        self.headers = {name.lower(): value for name, value in headers}
        for group in request.resource_spans:
            self.resource = {item.key: item.value.string_value for item in group.resource.attributes}
            for scope in group.scope_spans:
                self.extend(scope.spans)


@contextmanager
def collector(path="/v1/traces"):
    """Yields its URL, and what it has `Received`."""
    received = Received()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == path:
                received.take(ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(200)
            self.end_headers()

        def log_message(self, *details):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


@contextmanager
def grpc_collector():
    """The same over gRPC, with its default limit on a message."""
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    received = Received()

    class Servicer(service.TraceServiceServicer):
        def Export(self, request, context):
            received.take(request, context.invocation_metadata())
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", received
    finally:
        server.stop(grace=None).wait()
