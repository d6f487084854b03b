"""Reading models: weights, functions, what callers may name, and the messages for files that fail."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

from ops import OpError
from ops.graph.graph import Declared
from ops.graph.model import ModelError
from ops.inprocess import Function
from ops.onnx.loading import load_model
from tests.ops.graph.building import loaded, model, node, normal, save, scaling, value

X = np.array([1, -2, 3], np.float32)


def refusal(proto, tmp_path):
    path = save(proto, tmp_path / "bad.onnx")
    with pytest.raises(ModelError) as raised:
        load_model(path)
    assert str(path) in str(raised.value)
    return str(raised.value)


def test_one_message_names_all_the_ops_that_are_lacking(tmp_path):
    branch = helper.make_graph([node("Unmet", "x", "u")], "branch", [], [value("u")])
    function = helper.make_function(
        "local", "F", ["a"], ["b"], [node("Unheard", "a a a", "b")], [helper.make_opsetid("", 20)]
    )
    nodes = [
        node("Absent", "x x x", "a"),
        node("Relu", "a", "b"),
        node("Relu", "b", "c", domain="com.example"),
        node("If", "c", "d", then_branch=branch, else_branch=branch),
        node("F", "d", "e", domain="local"),
        node("Bernoulli", "x", "f"),
        node("Sqr", "e", "y"),
        node("Constant", "", "text", value=onnx.numpy_helper.from_array(np.array(["text"], object))),
    ]
    message = refusal(model(nodes, ["x"], ["y"], {"w": np.complex64(1)}, functions=[function]), tmp_path)
    assert "lacks: Absent, Sqr, Unheard, Unmet, com.example.Relu." in message


@pytest.mark.parametrize(
    ("proto", "words"),
    [
        (scaling(1, opset=6), "opset 6"),
        (scaling(1, opset=30), "opset 30"),
        (model([node("Relu", "x", "y")], ["x"], ["z"]), "No node gives 'z'"),
        (model([node("Relu", "w", "y")], ["x"], ["y"]), "Node 0 (Relu): No input or node gives 'w'"),
        (model([node("Relu", "x", "y z")], ["x"], ["y"]), "has 2 outputs"),
        (model([node("Relu", "x", "y", alpha=1.0)], ["x"], ["y"]), "no attribute 'alpha'"),
        (model([node("Add", "x y", "y")], ["x"], ["y"]), "cycle"),
        (model([node("Softmax", "", "y")], ["x"], ["y"], opset=11), "not valid in opset 11"),
        (model([node("Relu", "x", "y")], [value("x", np.complex64)], ["y"]), "'x' has the type COMPLEX64"),
        (model([], [helper.make_tensor_sequence_value_info("x", 1, None)], ["x"]), "not declared as a tensor"),
        (model([node("Add", "a b", "y")], [], ["y"], {"a": X, "b": X[:2]}), "cannot broadcast"),
        (model([node("Add", "x w", "y")], ["x"], ["y"], {"w": np.complex64(1)}), "'w' has the type COMPLEX64"),
        (onnx.ModelProto(), "no outputs"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_faulty_model_is_refused_with_its_cause(proto, words, tmp_path):
    assert words in refusal(proto, tmp_path)


def test_a_cut_file_is_refused(tmp_path):
    (path := tmp_path / "cut.onnx").write_bytes(scaling(1).SerializeToString()[:30])
    with pytest.raises(ModelError, match="not an ONNX file"):
        load_model(path)


def test_sparse_weights_and_constants():
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    flat, by_axis = (
        helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array(indices)), [2, 3])
        for indices in ([1, 5], [[0, 0], [1, 2]])
    )
    proto = model([node("Constant", "", "c", sparse_value=by_axis), node("Add", "w c", "y")], [], ["y"])
    proto.graph.sparse_initializer.append(flat)
    assert loaded(proto).run([])["y"].tolist() == [[5, 5, 0], [0, 0, 14]]


def layer():
    nodes = [node("Transpose", "w", "wt"), node("MatMul", "x wt", "h"), node("Tanh", "h", "y")]
    inputs = [value("x", shape=["batch", 3]), value("w", shape=[4, 3])]
    return model(nodes, inputs, [value("y", shape=["batch", None])], {"w": normal(4, 3), "unused": X})


def test_callers_see_only_inputs_and_outputs():
    function = loaded(layer())
    graph, float32 = function.graph, np.dtype(np.float32)
    assert ([*graph.inputs], [*graph.names]) == (["x"], ["y"])
    assert graph.declared == {"x": Declared(float32, ("batch", 3)), "y": Declared(float32, ("batch", None))}
    assert [*function.gradient([normal(2, 3)]).gradients] == ["x"]
    for hidden in ("w", "wt", "h"):
        with pytest.raises(OpError, match="There is no input or value"):
            function.gradient([normal(2, 3)], wrt=[hidden])
    with pytest.raises(OpError, match="There is no input 'w'"):
        function.run({"x": normal(2, 3), "w": normal(4, 3)})


def test_exposed_weights_and_inner_values_have_gradients_even_through_what_was_folded():
    x, w = normal(2, 3), normal(4, 3)
    function = loaded(layer(), expose_internals=True)
    assert {*function.graph.names} == {"y", "w", "unused", "wt", "h"}
    assert [*function.gradient([x]).gradients] == ["x"]
    dh = 1 / np.cosh(x @ w.T) ** 2
    expected = {"h": dh, "wt": x.T @ dh, "w": dh.T @ x, "unused": 0 * X, "x": dh @ w}
    for name, gradient in function.gradient([x], wrt=[*expected]).gradients.items():
        np.testing.assert_allclose(gradient, expected[name], 1e-5, 1e-6)


@pytest.mark.parametrize("expose_internals", [False, True])
def test_what_follows_from_weights_is_computed_at_load(expose_internals):
    function = loaded(layer(), expose_internals)
    weights = function.graph.weights.values()
    assert len(weights) == (3 if expose_internals else 1)
    assert any(np.array_equal(weight, normal(4, 3).T) for weight in weights)
    assert all(not weight.flags.writeable and weight.base is None for weight in weights)
    assert len(function.plan([normal(2, 3)]).program) == 2


def test_a_loaded_model_holds_its_weights_once(tmp_path):
    weight = normal(1 << 20)
    path = save(model([node("Mul", "x w", "y")], ["x"], ["y"], {"w": weight}), tmp_path / "m.onnx")
    load_model(path)

    def messages():
        gc.collect()
        return sum(type(x) in (onnx.ModelProto, onnx.GraphProto, onnx.NodeProto, TensorProto) for x in gc.get_objects())

    before = messages()
    tracemalloc.start()
    graph = load_model(path)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(graph.weights) == 1
    assert held < 1.1 * weight.nbytes
    assert messages() == before


def test_inputs_are_held_against_their_declaration():
    function = loaded(model([node("Add", "a b", "y")], [value(name, shape=["n", 3]) for name in "ab"], ["y"]))
    assert function.run([normal(5, 3), normal(1, 3)])["y"].shape == (5, 3)
    for b, words in [
        (normal(5, 4), r"'b' must have the shape \[n, 3\]"),
        (normal(5, 3, dtype=np.float64), "'b' must be float32"),
        (normal(2, 3), "The dimension 'n' is 5 in the input 'a', but 2 in 'b'"),
    ]:
        with pytest.raises(OpError, match=words) as raised:
            function.run([normal(5, 3), b])
        assert raised.value.loc == ("inputs", "b")


def local_function(name, inputs, outputs, nodes, opset=20, **fields):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, **fields)


def referring(node, name, outer):
    node.attribute.append(AttributeProto(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT))
    return node


def test_local_functions_nest_and_take_attributes_and_optional_inputs():
    leak = local_function(
        "Leak",
        "x low",
        "y inner",
        [referring(node("LeakyRelu", "x", "inner"), "alpha", "slope"), node("Clip", "inner low", "y")],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    passing = referring(node("Leak", "x", "inner", domain="local"), "slope", "first")
    twice = local_function(
        "Twice", "x", "y", [passing, node("Leak", "inner", "y", domain="local")], attributes=["first"]
    )
    nodes = [
        node("Twice", "x", "inner", domain="local", first=0.25),
        node("Twice", "x", "plain", domain="local"),
        node("Leak", "x low", "clipped leaked", domain="local"),
    ]
    outputs = ["inner", "plain", "clipped", "leaked"]
    proto = model(nodes, ["x"], outputs, {"low": np.float32(-0.75)}, functions=[leak, twice])
    assert [y[1] for y in loaded(proto).run([X]).values()] == [-0.25, -0.5, -0.75, -1]


def test_a_function_that_calls_itself_is_refused(tmp_path):
    function = local_function("F", "x", "y", [node("F", "x", "y", domain="local")])
    proto = model([node("F", "x", "y", domain="local")], ["x"], ["y"], functions=[function])
    assert "'F' calls itself" in refusal(proto, tmp_path)


def test_a_function_op_whose_body_depends_on_inferred_types():
    nodes = [node("Cast", "x", "wide", to=TensorProto.DOUBLE), node("Attention", "wide wide wide", "y")]
    function = loaded(model(nodes, [value("x", shape=["b", 2, "n", 4])], [value("y", np.float64)], opset=23))
    x = normal(3, 2, 5, 4)
    scores = np.exp(x.astype(float) @ x.swapaxes(2, 3) / 2)
    np.testing.assert_allclose(function.run([x])["y"], scores / scores.sum(3, keepdims=True) @ x, 1e-5)


def test_half_precision_weights_are_widened_once_at_load():
    x, w = normal(2, 300, dtype=np.float16), normal(300, 300, dtype=np.float16)
    inputs, outputs = ([value(name, np.float16)] for name in "xy")
    function = loaded(model([node("MatMul", "x w", "y")], inputs, outputs, {"w": w}), expose_internals=True)
    seed = normal(2, 300, dtype=np.float16, seed=1)
    function.gradient([x], {"y": seed})
    tracemalloc.start()
    function.gradient([x], {"y": seed})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < w.nbytes
    result = function.gradient([x], {"y": seed}, ["x", "w"])
    x, w, seed = (array.astype(float) for array in (x, w, seed))
    expected = (x @ w, seed @ w.T, x.T @ seed)
    for actual, wanted in zip((*result.outputs.values(), *result.gradients.values()), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.astype(np.float16), 1e-3, 1e-4, strict=True)


@pytest.mark.parametrize("form", ["raw", "listed", "constant", "transposed"])
def test_loading_holds_little_more_than_the_weights(form, tmp_path):
    weights = {f"w{k}": normal(256, 256, seed=k) for k in range(24)}
    nodes = [node("Transpose" if form == "transposed" else "Identity", name, f"m{name}") for name in weights]
    proto = model([*nodes, node("Sum", " ".join(["x", *(f"m{name}" for name in weights)]), "y")], ["x"], ["y"])
    for name, array in weights.items():
        tensor = helper.make_tensor(name, TensorProto.FLOAT, array.shape, array, raw=form != "listed")
        if form == "constant":
            proto.graph.node.insert(0, node("Constant", "", name, value=tensor))
        else:
            proto.graph.initializer.append(tensor)
    path, total = save(proto, tmp_path / "m.onnx"), sum(weights.values())
    load_model(path)
    tracemalloc.start()
    try:
        graph, (_, peak) = load_model(path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size
    result = Function(graph).run([np.zeros((), np.float32)])["y"]
    np.testing.assert_allclose(result, total.T if form == "transposed" else total, 0, 1e-5)
    for cut in (100, 70_000, path.stat().st_size - 70_000):
        (damaged := tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:cut])
        with pytest.raises(ModelError, match="not an ONNX file"):
            load_model(damaged)
