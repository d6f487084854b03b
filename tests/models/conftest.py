import httpx
import pytest

from opserve import Client


class Counting(httpx.HTTPTransport):
    def __init__(self):
        super().__init__()
        self.paths = []

    def handle_request(self, request):
        self.paths.append(request.url.path)
        return super().handle_request(request)


@pytest.fixture
def transport():
    return Counting()


@pytest.fixture
def client(server, transport):
    with Client(server.url, transport=transport) as opened:
        yield opened
