"""The manifests fit Kubernetes' schemas, and they, the image and the compose file fit the service."""

import json
import re
import runpy
import socket
import subprocess
import types

import httpx
import kubernetes_validate
import pytest
import yaml

from app import allocator
from app.settings import MIB, Settings
from tests.calling import reply_on
from tests.serving import ROOT, environment, serving, wait_until

MANIFESTS = {
    (manifest := yaml.safe_load(path.read_text()))["kind"]: manifest
    for path in sorted((ROOT / "deploy" / "kubernetes").glob("*.yaml"))
}
POD = MANIFESTS["Deployment"]["spec"]["template"]
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = re.sub(r"#.*", "", (ROOT / "Dockerfile").read_text())


def validate(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)


@pytest.mark.parametrize("kind", ["Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"])
def test_each_manifest_fits_its_schema(kind):
    validate(MANIFESTS[kind])


def test_the_schema_check_notices_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(MANIFESTS["Service"] | {"spec": {"prots": []}})


def test_the_manifests_select_the_same_pods():
    selectors = [MANIFESTS[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodDisruptionBudget")]
    assert [*selectors, MANIFESTS["Service"]["spec"]["selector"]] == [POD["metadata"]["labels"]] * 3
    target = MANIFESTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == MANIFESTS["Deployment"]["metadata"]["name"]


def test_the_probes_ask_for_paths_that_answer(http):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert http.get(POD["spec"]["containers"][0][probe]["httpGet"]["path"]).status_code == 200


@pytest.mark.parametrize(
    ("variables", "grace"),
    [
        (
            {each["name"]: each.get("value", "from a secret") for each in POD["spec"]["containers"][0]["env"]},
            POD["spec"]["terminationGracePeriodSeconds"],
        ),
        (COMPOSE["opserve"]["environment"], int(COMPOSE["opserve"]["stop_grace_period"].removesuffix("s"))),
    ],
    ids=["kubernetes", "compose"],
)
def test_a_deployment_has_a_key_and_time_to_drain(variables, grace):
    given = dict(re.findall(r"(OPSERVE_\w+)=(\S+)", DOCKERFILE)) | variables | {"OPSERVE_MODELS": ROOT}
    settings = Settings(**{name.removeprefix("OPSERVE_").lower(): value for name, value in given.items()})
    assert settings.api_key
    assert grace > settings.drain_seconds + settings.max_seconds + settings.stall_seconds


def test_nothing_is_open_by_default():
    assert not re.search("no.auth|api.key", DOCKERFILE, re.IGNORECASE)
    assert COMPOSE["opserve"]["environment"]["OPSERVE_API_KEY"].startswith("${OPSERVE_API_KEY:?")
    published = [port for service in COMPOSE.values() for port in service.get("ports", ())]
    assert [port.partition(":")[0] for port in published] == ["127.0.0.1"]


def test_the_folder_of_models_is_never_taken_for_a_volume():
    (mount,) = COMPOSE["opserve"]["volumes"]
    assert (mount["type"], mount["target"], mount["read_only"]) == ("bind", "/models", True)


@pytest.mark.parametrize(
    ("given", "run"),
    [
        (["serve"], ["serve"]),
        (["--no-auth"], ["serve", "--no-auth"]),
        (["--models", "/my models; $HOME"], ["serve", "--models", "/my models; $HOME"]),
        (["serve", "--no-auth"], ["serve", "--no-auth"]),
        (["run", "Neg", "-1"], ["run", "Neg", "-1"]),
        (["--version"], ["--version"]),
        (["--help"], ["--help"]),
    ],
)
def test_flags_after_the_images_name_go_to_serve(tmp_path, given, run):
    (tmp_path / "opserve").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "opserve").chmod(0o755)
    entrypoint = json.loads(re.search("ENTRYPOINT (.*)", DOCKERFILE.replace("\\\n", ""))[1])
    variables = environment()
    variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
    assert subprocess.check_output([*entrypoint, *given], env=variables, text=True).splitlines() == run


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "addresses"), [("0.0.0.0", ["127.0.0.1"]), ("::", ["127.0.0.1", "[::1]"]), ("::1", ["[::1]"])]
)
def test_the_health_check_finds_the_service(monkeypatch, host, addresses):
    if ":" in host and not has_ipv6():
        pytest.skip("This machine has no IPv6.")
    is_ready = runpy.run_path(ROOT / "deploy" / "healthcheck.py")["is_ready"]
    with serving("--host", host, api_key="a-key-for-this-test", drain_seconds=30) as server:
        for address in addresses:
            assert httpx.get(f"http://{address}:{server.port}/healthz", trust_env=False).status_code == 200
        monkeypatch.setenv("OPSERVE_HOST", host)
        monkeypatch.setenv("OPSERVE_PORT", str(server.port))
        assert is_ready("opserve\0serve\0")
        monkeypatch.setenv("OPSERVE_HOST", "0.0.0.0")
        monkeypatch.setenv("OPSERVE_PORT", "overridden")
        command = f"opserve\0serve\0--host\0{host}\0--port={server.port}\0"
        assert is_ready(command)
        server.process.terminate()
        wait_until(lambda: not is_ready(command))


def test_an_idle_connection_is_kept_for_the_time_that_is_set():
    with serving(keep_alive_seconds=1) as server, socket.create_connection(("127.0.0.1", server.port), 30) as caller:
        for _ in range(2):
            caller.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert reply_on(caller).status_code == 200
        assert caller.recv(1) == b""


@pytest.mark.parametrize(("most", "threshold"), [(32 * MIB, 32 * MIB), (1 << 31, 128 * MIB)], ids=["2.34", "2.35"])
def test_each_glibc_gets_the_highest_mmap_threshold_that_it_takes(monkeypatch, most, threshold):
    taken, mmap_threshold = {}, -3

    def mallopt(option, value):
        if option == mmap_threshold and value > most:
            return 0
        taken[option] = value
        return 1

    monkeypatch.setattr(allocator, "_glibc", types.SimpleNamespace(mallopt=mallopt))
    allocator.keep_freed_memory(512 * MIB)
    assert taken[mmap_threshold] == threshold
