"""The manifests fit Kubernetes' schemas, and they, the image and the compose file fit the service."""

import re

import kubernetes_validate
import pytest
import yaml

from app.settings import Settings
from tests.serving import ROOT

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
