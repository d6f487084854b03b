"""Safe by default: the key, the Host, the Origin, CORS and the refusal to start."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from app.settings import Settings
from tests.calling import client_of, connected, head, reply_on
from tests.serving import ROOT, environment, serving

KEY = "a-key-for-these-tests"
PAGE = "https://notebook.example"
CALL = {"inputs": [[-1, 2]]}


@pytest.fixture(scope="module")
def keyed():
    with serving(api_key=KEY + "\n", cors_origins=PAGE) as running:
        yield running


@pytest.fixture(scope="module")
def stranger(keyed):
    with client_of(keyed) as client:
        yield client


@pytest.mark.parametrize("given", [None, "", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}"])
def test_a_missing_or_wrong_key_gets_401(stranger, given):
    reply = stranger.post("/v1/ops/Relu", json=CALL, headers={} if given is None else {"authorization": given})
    assert (reply.status_code, reply.json()["code"]) == (401, "unauthorized")
    assert reply.headers["www-authenticate"] == "Bearer"
    assert KEY[:-1] not in reply.text


@pytest.mark.parametrize("scheme", ["Bearer", "bearer"])
def test_the_key_admits_a_caller_under_any_host_name(stranger, scheme):
    reply = stranger.post("/v1/ops/Relu", json=CALL, headers={"authorization": f"{scheme} {KEY}", "host": "a.example"})
    assert reply.json()["outputs"][0]["data"] == [0, 2]


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    "path", ["/metrics", "/openapi.json", "/v1/ops", "/v1/models", "/v1/graph", "/v2", "/v2/models/Relu/infer", "/none"]
)
def test_the_key_guards_every_route(stranger, method, path):
    assert stranger.request(method, path).status_code == 401


def test_a_path_cannot_climb_out_of_the_static_pages(stranger):
    assert stranger.get("/static/%2e%2e/metrics").status_code == 404


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_health_checks_need_no_key(stranger, path):
    assert stranger.get(path).json() == {"status": "ok"}


def test_the_key_is_checked_before_the_body_is_read(keyed):
    with connected(keyed, head("/v1/ops/Relu", 1 << 20, {"expect": "100-continue"})) as caller:
        assert caller.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:1", "127.8.8.8", "[::1]:8000"])
def test_without_a_key_loopback_hosts_are_served(http, host):
    assert http.post("/v1/ops/Relu", json=CALL, headers={"host": host, "origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize("host", ["a.example", "localhost.a.example", "127.0.0.1.a.example:80", "0.0.0.0", ""])
def test_without_a_key_other_hosts_get_403(server, host):
    with connected(server, head("/v1/ops/Relu", 1 << 20, {"host": host})) as caller:
        reply = reply_on(caller)
    assert (reply.status_code, reply.json()["code"]) == (403, "foreign_host")


@pytest.mark.parametrize("origin", [PAGE, "null", "http://127.0.0.1:1", "http://localhost.a.example"])
def test_without_a_key_other_origins_get_403_and_no_cors(http, origin):
    for method in ("POST", "OPTIONS"):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        reply = http.request(method, "/v1/ops/Relu", json=CALL, headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (403, "foreign_origin")
        assert "access-control-allow-origin" not in reply.headers


def test_cors_admits_just_the_configured_origin(stranger):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in ((PAGE, PAGE), ("https://other.example", None)):
        preflight = stranger.options("/v1/ops/Relu", headers=asking | {"origin": origin})
        reply = stranger.post("/v1/ops/Relu", json=CALL, headers={"origin": origin, "authorization": f"Bearer {KEY}"})
        assert [each.headers.get("access-control-allow-origin") for each in (preflight, reply)] == [allowed] * 2
    assert stranger.post("/v1/ops/Relu", json=CALL, headers={"origin": PAGE}).status_code == 401


def test_no_auth_serves_any_host_and_origin():
    with serving("--no-auth") as running, client_of(running) as client:
        reply = client.post("/v1/ops/Relu", json=CALL, headers={"host": "a.example", "origin": PAGE})
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers


def test_it_refuses_to_start_unguarded_on_another_address():
    command = [sys.executable, "-m", "app", "serve", "--host", "0.0.0.0", "--port", "0"]
    ended = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert "OPSERVE_API_KEY" in ended.stderr
    assert "--no-auth" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "a.example"])
def test_other_addresses_need_a_key_or_no_auth(host):
    for blank in (None, " "):
        with pytest.raises(ValidationError, match="OPSERVE_API_KEY"):
            Settings(host=host, api_key=blank)
    assert Settings(host=host, no_auth=True).host == Settings(host=host, api_key=KEY).host == host


def test_settings_never_show_the_key():
    assert KEY not in repr(Settings(api_key=KEY))
    with pytest.raises(ValidationError, match="contradict") as refusal:
        Settings(api_key=KEY, no_auth=True)
    assert KEY not in str(refusal.value)
