"""The field `seed`, through every interface."""

import json

import numpy as np
import pytest

from opserve import Client, node
from tests.calling import MSGPACK, first_output, packed
from tests.command import opserve

X = np.ones(32)
NODES = [
    node("RandomNormalLike", "x", "own", seed=5),
    node("RandomNormalLike", "x", "noise"),
    node("Mul", ["x", "noise"], "y"),
]


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def test_a_repeated_body_draws_afresh(http):
    replies = [http.post("/v1/ops/RandomNormalLike", content=packed(X), headers=MSGPACK) for _ in range(8)]
    assert len({first_output(reply.content).tobytes() for reply in replies}) == 8


def test_the_seed_of_a_reply_repeats_it(client):
    target = client.graph(NODES, ["own", "y"])
    first, second = target.run(X), target.run(X)
    assert first["y"].tolist() != second["y"].tolist()
    assert first["own"].tolist() == second["own"].tolist()
    again = target.gradient(X, seed=first.seed)
    assert again.seed == first.seed
    np.testing.assert_equal(dict(again.outputs), dict(first))
    np.testing.assert_array_equal(again.gradients["x"], first["y"])
    np.testing.assert_array_equal(target(X, seed=first.seed)[1], target.seeded(first.seed)(X)[1])


def test_a_chosen_seed_overrides_that_of_a_node(client):
    target = client.graph(NODES, ["own"])
    assert target(X, seed=0).tolist() == target(X, seed=0).tolist() != target(X, seed=1).tolist()


def test_a_reply_has_a_seed_only_if_something_was_drawn(client):
    assert client.graph([*NODES, node("Neg", "x", "z")], ["z"]).run(X, seed=1).seed is None
    assert client.op("Dropout").run(X, 0.5, False).seed is None


@pytest.mark.parametrize("seed", [-1, 1.5, "1", True])
def test_a_bad_seed_is_refused(http, seed):
    reply = http.post("/v1/ops/Relu", json={"inputs": [[1]], "seed": seed})
    assert reply.status_code == 422
    assert "seed" in reply.text


def test_the_inference_protocol_repeats_a_draw(http):
    def infer(name, **parameters):
        inputs = [{"name": "input", "datatype": "FP64", "shape": [32], "data": X.tolist()}]
        return http.post(f"/v2/models/{name}/infer", json={"inputs": inputs, "parameters": parameters}).json()

    first = infer("RandomUniformLike")
    assert infer("RandomUniformLike")["outputs"] != first["outputs"]
    assert infer("RandomUniformLike", seed=first["parameters"]["seed"])["outputs"] == first["outputs"]
    assert "parameters" not in infer("Tanh", seed=3)


def test_the_command_draws_as_the_service_does(server, client):
    expected = client.op("RandomNormal").seeded(0)(shape=[3]).tolist()
    for where in ([], ["--url", server.url]):
        reply = json.loads(opserve("run", "RandomNormal", "-a", "shape=[3]", "--seed", 0, "--json", *where).stdout)
        assert (reply["seed"], np.float32(reply["outputs"][0]["data"]).tolist()) == (0, expected)
