"""A common mistake gets a message that says what to do instead."""

import pytest

from opserve import ArgumentError, Client, InvalidRequestError, node
from tests.command import opserve

MISWIRED = '''
from ops import GO, Node, op

@op("Flip(X) -> Y", shape=lambda x: x.shape[::-1], gradient=Node("Neg", GO(0)), example=[[1.0]])
def flip(x):
    """The negated transpose."""
    return -x.T
'''


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as opened:
        yield opened


def test_a_derivatives_keyword_on_the_wrong_verb(client):
    dense, x = client.model("dense"), [[1, 2, 3]]
    for call in (lambda: dense(x, hessian=True), lambda: dense.run(x=x, hessian="full")):
        with pytest.raises(ArgumentError, match=r"hessian= is a keyword of gradient\(\)"):
            call()
    with pytest.raises(ArgumentError, match=r"tangents= is a keyword of jvp\(\)"):
        dense(x, tangents=x)
    with pytest.raises(InvalidRequestError, match=r"hessian is a field .* /gradient"):
        client.op("Exp")(x, hessian=True)
    assert "option of `opserve gradient`" in opserve("run", "Exp", "1", "--hessian", "full").stderr


def test_an_input_given_as_an_attribute_and_the_reverse(client):
    with pytest.raises(InvalidRequestError, match=r"'axes'. It is an input: .* at position 1"):
        client.op("ReduceSum")([[1, 2]], axes=[1])
    with pytest.raises(InvalidRequestError, match=r"Node 0 .* It is an input"):
        client.graph([node("ReduceSum", "x", "y", axes=[0])])(x=[1, 2])
    with pytest.raises(InvalidRequestError, match=r"'keepdims'. It is an attribute"):
        client.op("ReduceSum")({"data": [1, 2], "keepdims": 0})


@pytest.mark.parametrize("constant", [2, 0.5, [1, 2], {"dtype": "float64", "data": 2}])
def test_a_number_among_a_nodes_inputs(client, constant):
    with pytest.raises(InvalidRequestError, match="Give a constant a name among the graph's inputs") as refusal:
        client.graph([node("Mul", ["x", constant], "y")])(x=1)
    assert refusal.value.loc == ("nodes", 0, "inputs", 1)


def test_a_hidden_name_gets_the_hint_that_any_unknown_one_does(client, models_folder):
    details = set()
    for name in ("w", "q"):
        with pytest.raises(InvalidRequestError, match="only with --expose-internals") as refusal:
            client.model("dense").gradient([[1, 2, 3]], wrt=name)
        details.add(refusal.value.detail.replace(repr(name), ""))
    assert len(details) == 1
    command = ("gradient", models_folder / "dense.onnx", "[[1, 2, 3]]", "--wrt")
    assert "--expose-internals" in opserve(*command, "w").stderr
    assert "--expose-internals" not in opserve(*command, "q", "--expose-internals").stderr


@pytest.mark.parametrize("question", [["gradient"], ["run", "--tangent", "[[1, 1, 1], [1, 1, 1]]"]])
def test_a_gradient_of_the_wrong_shape_is_blamed_on_its_op(tmp_path, question):
    (tmp_path / "flip.py").write_text(MISWIRED)
    finished = opserve(*question, "Flip", "[[1, 2, 3], [4, 5, 6]]", "--plugin", tmp_path / "flip.py")
    assert finished.stderr == "opserve: The gradient maker of Flip gives the shape [3, 2] for X, which has [2, 3].\n"
