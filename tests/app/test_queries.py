"""A query that a route does not take is refused, since ignoring it would answer another question."""

import re

import pytest

from app.main import COMPUTING_ROUTES, DESCRIBING_ROUTERS

ROUTES = [("POST", route.path) for route in COMPUTING_ROUTES]
ROUTES += [(min(route.methods), route.path) for router in DESCRIBING_ROUTERS for route in router.routes]


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_refuses_an_unknown_query(http, method, path):
    name = "Neg" if "/ops/" in path else "dense"
    url = re.sub(r"\{name.*?\}", name, path).replace("{version}", "1")
    reply = http.request(method, f"{url}?version=secret")
    assert reply.status_code == 422
    assert "'version'" in reply.json()["error" if path.startswith("/v2") else "detail"]
    assert "secret" not in reply.text


@pytest.mark.parametrize("query", ["jacobian=true", "jacobian", "jacobian=", "j%61cobian=%ff"])
def test_a_query_is_refused_for_a_body_that_is_remembered(http, query):
    request = {"inputs": [{"dtype": "float32", "shape": [1], "data": "AACAPw=="}]}
    for _ in range(4):
        assert http.post("/v1/ops/Exp/gradient?", json=request).status_code == 200
    problem = http.post(f"/v1/ops/Exp/gradient?{query}", json=request).json()
    assert (problem["code"], problem["loc"]) == ("unknown_query", ["query", "jacobian"])


def test_the_list_of_ops_takes_its_own_parameters_once(http):
    assert http.get("/v1/ops?q=xor&family=logic").json()["ops"][0]["name"] == "Xor"
    assert "Did you mean 'family'?" in http.get("/v1/ops?q=xor&famly=logic").json()["detail"]
    assert http.get("/v1/ops?family=logic&family=math").json()["loc"] == ["query", "family"]
