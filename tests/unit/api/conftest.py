import threading

import pytest

import foredraft
from tests.unit.api.server import LoopbackServer


@pytest.fixture
def server():
    with LoopbackServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    with foredraft.Client(server.url) as client:
        yield client
