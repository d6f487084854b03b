"""HTTP/1.1 as real clients speak it, with h11 as an independent reader of the replies."""

import json
import socket
import urllib.error
import urllib.request

import h11
import pytest

from tests.serving import serving


def post(number, *headers, version="1.1", target="/v1/ops/Neg"):
    body = f'{{"inputs": [{number}]}}'
    lines = [f"POST {target} HTTP/{version}", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return ("\r\n".join(lines) + f"\r\n\r\n{body}").encode()


@pytest.fixture
def caller(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connected:
        yield connected


def replies(caller, *methods):
    """The status and body of the reply to each request."""
    reader, found = h11.Connection(h11.CLIENT), []
    for method in methods:
        if found:
            reader.start_next_cycle()
        reader.send(h11.Request(method=method, target="/", headers=[("Host", "localhost")]))
        reader.send(h11.EndOfMessage())
        body = b""
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                reader.receive_data(caller.recv(65536))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                status = event.status_code
        found.append((status, body))
    return found


def values(caller, count=1):
    return [json.loads(body)["outputs"][0]["data"] for _, body in replies(caller, *["POST"] * count)]


def test_pipelined_requests_are_answered_in_order(caller):
    caller.sendall(b"".join(map(post, range(1, 9))))
    assert values(caller, 8) == list(range(-1, -9, -1))


def test_a_request_that_arrives_byte_by_byte(caller):
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in post(3, target="http://localhost/v1/ops/N%65g?"):
        caller.sendall(bytes([byte]))
    assert values(caller) == [-3]


def test_an_offer_of_http2_is_declined(caller):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    caller.sendall(post(1, *offer) + post(2, *offer))
    assert values(caller, 2) == [-1, -2]


@pytest.mark.parametrize("request_bytes", [post(1, "Connection: close"), post(1, version="1.0") + b"\r\n"])
def test_a_caller_that_wants_the_connection_closed(caller, request_bytes):
    caller.sendall(request_bytes)
    assert values(caller) == [-1]
    assert caller.recv(1) == b""


def test_continue_is_sent_only_for_a_body_that_is_wanted(caller):
    head, blank, body = post(1, "Expect: 100-continue").partition(b"\r\n\r\n")
    caller.sendall(head + blank)
    assert caller.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    caller.sendall(body)
    assert values(caller) == [-1]
    caller.sendall(head.replace(b"Neg", b"Nag") + blank)
    assert caller.recv(1000).startswith(b"HTTP/1.1 404")


def test_head_has_no_body_and_trailers_are_not_headers(caller):
    chunked = b"POST /v1/ops/Neg HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked += b'5\r\n{"inp\r\n9\r\nuts":[4]}\r\n0\r\nOrigin: http://elsewhere\r\n\r\n'
    caller.sendall(b"HEAD /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n" + chunked + post(5))
    head, *others = replies(caller, "HEAD", "POST", "POST")
    assert head == (404, b"")
    assert [json.loads(body)["outputs"][0]["data"] for _, body in others] == [-4, -5]


@pytest.mark.parametrize(
    "garbage", [b"\x16\x03\x01 hello", post(1, "Transfer-Encoding: chunked"), post(1, "Content-Length: 2")]
)
def test_what_is_not_http(caller, garbage):
    caller.sendall(garbage)
    ((status, body),) = replies(caller, "POST")
    assert (status, json.loads(body)["code"]) == (400, "malformed_request")


def test_a_refusal_reaches_a_caller_that_sends_everything_first():
    with serving(max_body="1MiB") as server, pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{server.url}/v1/ops/Neg", bytes(30 << 20))
    with refusal.value as reply:
        assert reply.status == 413


@pytest.mark.parametrize(
    "after", [b"garbage\r\n", post(3, "Content-Length: 2"), post(3, *["A: b"] * 200), b"CONNECT a:1 HTTP/1.1\r\n\r\n"]
)
def test_a_later_requests_fault_is_not_given_to_an_earlier_one(caller, after):
    caller.sendall(post(1) + post(2) + after)
    assert values(caller, 2) == [-1, -2]


def test_a_long_pipeline_is_answered_up_to_the_limit(caller):
    caller.sendall(b"".join(map(post, range(1, 41))))
    assert values(caller, 16) == list(range(-1, -17, -1))


def test_odd_but_valid_headers(caller):
    caller.sendall(post(1).replace(b"Length: ", b"Length: " + b"0" * 5000) + post(2, "Content-Encoding:"))
    assert values(caller, 2) == [-1, -2]
