"""Callers that a test controls byte by byte, and what the service says of them."""

import contextlib
import http.client
import json
import socket
from pathlib import Path

import httpx
import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

HOLDING_PLUGIN = Path(__file__).with_name("holding_plugin.py")
MSGPACK = {"content-type": "application/msgpack"}


def tensor(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def packed(*arrays, **fields):
    return msgspec.msgpack.encode({"inputs": [tensor(array) for array in arrays], **fields})


def first_output(content):
    assert not content.startswith(b"{"), content
    output = msgspec.msgpack.decode(content)["outputs"][0]
    return np.frombuffer(output["data"], output["dtype"]).reshape(output["shape"])


def head(path, length, headers=None):
    lines = {"host": "localhost", "content-length": length} | (headers or {})
    fields = "".join(f"{name}: {value}\r\n" for name, value in lines.items() if value is not None)
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n".encode()


def holding(mark, **attrs):
    """A whole request to the op Hold."""
    body = json.dumps({"inputs": [[1]], "attrs": {"mark": str(mark), **attrs}}).encode()
    return head("/v1/ops/Hold", len(body)) + body


def connected(server, first_bytes=b""):
    """A socket that has sent these bytes, or as many as the service would take."""
    caller = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    with contextlib.suppress(ConnectionError):
        caller.sendall(first_bytes)
    return caller


def reply_on(caller):
    with http.client.HTTPResponse(caller) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def client_of(server, **options):
    return httpx.Client(base_url=server.url, timeout=30, verify=False, **options)


def samples(client):
    return [
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    ]


def metric(client, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(s.value for s in samples(client) if s.name == f"opserve_{name}" and labels.items() <= s.labels.items())
