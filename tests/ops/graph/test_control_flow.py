"""If, Loop and Scan inside models, with sequences and optional values."""

import numpy as np
import onnx.parser
import pytest

from ops.core.errors import LimitError, OpError
from ops.graph.model import ModelError
from ops.inprocess import Function
from ops.runtime.budget import AbandonedError, Budget, current_budget
from opserve import Client
from opserve.client import errors
from tests.ops.graph.building import by_onnxruntime, loaded, normal, save
from tests.ops.graph.differences import assert_near, check_derivatives, check_model
from tests.serving import serving


def parsed(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')


def doubles(*shape):
    return normal(*shape, dtype=np.float64)


X = "double[T, N] x"
CONSTANTS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, double nil = {0}"
ROUNDS = "shape = Shape(x) T = Gather(shape, zero) h0 = Gather(x, zero)"
BODY = "body = round (int64 i, bool go, double[N] h)"
ON = "on = Identity(go)"

SQUEEZED = f"""({X}) => (double[] y) <{CONSTANTS}> {{
    shape = Shape(x) N = Gather(shape, one) single = Equal(N, one)
    z = If(single) <then_branch = a () => (double[] out) {{ out = Squeeze(x, second) }},
                    else_branch = b () => (double[] out) {{ out = Mul(x, x) }}>
    y = Sin(z) }}"""
BY_SIGN = f"""({X}) => (double[] y) <{CONSTANTS}> {{
    sum = ReduceSum <keepdims = 0> (x) positive = Greater(sum, nil)
    y = If(positive) <then_branch = a () => (double[] out) {{ out = Sin(x) }},
                      else_branch = b () => (double[] out) <double w = {{3}}> {{
                          s = Mul(x, sum) out = Mul(s, w) }}> }}"""
RECURRENT = f"""({X}, double[N, N] w) => (double[N] last, double[T, N] all) <{CONSTANTS}> {{ {ROUNDS}
    last, all = Loop(T, "", h0) <{BODY} => (bool on, double[N] next, double[N] kept) {{
        {ON} row = Gather(x, i) mixed = MatMul(h, w) sum = Add(mixed, row) next = Sin(sum) kept = Mul(next, h) }}> }}"""
CONVERGING = f"""({X}) => (double[N] y, double[K, N] all) <{CONSTANTS}, double small = {{0.01}}, bool yes = {{1}}> {{
    {ROUNDS} y, all = Loop("", yes, h0) <{BODY} => (bool on, double[N] next, double[N] kept) <double r = {{0.6}}> {{
        s = Sin(h) next = Mul(s, r) kept = Identity(h) size = ReduceSumSquare <keepdims = 0> (next)
        on = Greater(size, small) }}> }}"""
APPENDING = f"""({X}) => (double[N, K] y) <{CONSTANTS}> {{ {ROUNDS}
    rows = SplitToSequence <keepdims = 0> (x) start = SequenceConstruct(h0)
    last, list = Loop(T, "", h0, start) <body = round (int64 i, bool go, double[N] h, seq(double[N]) old)
        => (bool on, double[N] next, seq(double[N]) new) {{
        {ON} row = SequenceAt(rows, i) s = Sin(h) next = Mul(s, row) half = SequenceInsert(old, s)
        new = SequenceInsert(half, next) }}>
    y = ConcatFromSequence <axis = -1, new_axis = 1> (list) }}"""
GROWING = f"""({X}) => (double[K] y) <{CONSTANTS}> {{ {ROUNDS}
    y = Loop(T, "", h0) <body = round (int64 i, bool go, double[] h) => (bool on, double[] next) {{
        {ON} sum = ReduceSum(h) s = Sin(sum) next = Concat <axis = 0> (h, s) }}> }}"""
BROADCAST_START = f"""({X}) => (double[N] y, double[T] all) <{CONSTANTS}> {{ {ROUNDS}
    y, all = Loop(T, "", nil) <body = round (int64 i, bool go, double[] h) => (bool on, double[] next, double sum) {{
        {ON} row = Gather(x, i) s = Add(h, row) next = Sin(s) sum = ReduceSum <keepdims = 0> (next) }}> }}"""
BRANCHING = f"""({X}) => (double[N] y) <{CONSTANTS}> {{ {ROUNDS}
    y = Loop(T, "", h0) <{BODY} => (bool on, double[N] next) {{
        {ON} row = Gather(x, i) sum = ReduceSum <keepdims = 0> (row) positive = Greater(sum, nil)
        next = If(positive) <then_branch = a () => (double[N] out) {{ root = Sqrt(sum) out = Mul(h, root) }},
                             else_branch = b () => (double[N] out) {{ s = Add(h, row) out = Sin(s) }}> }}> }}"""
GUARDED_INDEX = f"""({X}) => (double[N] y) <{CONSTANTS}> {{ {ROUNDS} twice = Add(T, T)
    y = Loop(twice, "", h0) <{BODY} => (bool on, double[N] next) {{
        {ON} within = Less(i, T)
        next = If(within) <then_branch = a () => (double[N] out) {{ row = Gather(x, i) out = Mul(h, row) }},
                           else_branch = b () => (double[N] out) {{ out = Sin(h) }}> }}> }}"""


def nested(inner_rounds):
    return f"""({X}) => (double[N] y) <{CONSTANTS}> {{ {ROUNDS}
    y = Loop(T, "", h0) <{BODY} => (bool on, double[N] next) {{ {ON}
        next = Loop({inner_rounds}, "", h) <body = inner (int64 j, bool more, double[N] g)
            => (bool still, double[N] out) {{ still = Identity(more)
            a = Gather(x, i) b = Gather(x, j) c = Mul(a, g) d = Add(b, c) out = Sin(d) }}> }}> }}"""


def windowed(rounds):
    return f"""({X}) => (double[N] y) <{CONSTANTS}, int64[1] two = {{2}}> {{ {ROUNDS} fewer = Sub(T, one)
    y = Loop({rounds}, "", h0) <{BODY} => (bool on, double[N] next) {{
        {ON} start = Unsqueeze(i, first) end = Add(start, two) rows = Slice(x, start, end, first)
        sum = ReduceProd <keepdims = 0> (rows, first) s = Add(h, sum) next = Sin(s) }}> }}"""


COUNTING = f"""({X}) => (double[N] y) <{CONSTANTS}, bool yes = {{1}}> {{ {ROUNDS}
    y, end = Loop("", yes, h0, zero) <body = round (int64 i, bool go, double[N] h, int64 k)
        => (bool on, double[N] next, int64 later) {{
        row = Gather(x, k) s = Add(h, row) next = Sin(s) later = Add(k, one) on = Less(later, T) }}> }}"""
SWAPPING = f"""({X}) => (double[N] p, double[N] q) <{CONSTANTS}> {{ {ROUNDS}
    g0 = Constant <value = double[3] {{1, 2, 3}}> ()
    p, q = Loop(T, "", h0, g0) <body = round (int64 i, bool go, double[N] h, double[N] g)
        => (bool on, double[N] a, double[N] b) {{ {ON} a = Identity(g) b = Sin(h) }}> }}"""
SCANNING = f"""({X}) => (double[T] y, double[T, N] all, double[N, T] back) <{CONSTANTS}> {{
    h0 = Gather <axis = 1> (x, zero)
    y, all, back = Scan(h0, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
        scan_output_axes = [1, 0], scan_output_directions = [0, 1],
        body = round (double[T] h, double[T] a, double[T] b) => (double[T] next, double[T] u, double[T] v) {{
            u = Mul(h, a) v = Add(u, b) next = Sin(v) }}> }}"""
EDITING = f"""({X}) => (double[K, N] y, int64 count) <{CONSTANTS}, int64 two = {{2}}, int64 back = {{-2}}> {{
    parts = SplitToSequence(x, two) item = SequenceAt(parts, back) s = Sin(item) more = SequenceInsert(parts, s, one)
    fewer = SequenceErase(more, zero) count = SequenceLength(fewer) y = ConcatFromSequence <axis = 0> (fewer) }}"""
MAPPING = f"""({X}) => (double[T, N] y) {{ rows = SplitToSequence(x)
    mapped = SequenceMap(rows) <body = each (double[1, N] row) => (double[1, N] out) {{ out = Sin(row) }}>
    y = ConcatFromSequence <axis = 0> (mapped) }}"""
OPTIONAL = f"""({X}) => (double[N] y) <{CONSTANTS}> {{ {ROUNDS} none = Optional <type = double[N]> ()
    last = Loop(T, "", none) <body = round (int64 i, bool go, optional(double[N]) h)
        => (bool on, optional(double[N]) next) {{ {ON} row = Gather(x, i) has = OptionalHasElement(h)
        value = If(has) <then_branch = a () => (double[N] out) {{ e = OptionalGetElement(h) out = Mul(e, row) }},
                         else_branch = b () => (double[N] out) {{ out = Sin(row) }}>
        next = Optional(value) }}>
    y = OptionalGetElement(last) }}"""
IN_A_FUNCTION = f"""({X}) => (double[T, N] y) {{ z = local.Twice <slope = 0.5> (x) y = local.Twice <slope = 0.25> (z) }}
    <domain: "local", opset_import: ["": 20]> Twice <slope> (a) => (b) {{ n = Constant <value = int64 {{2}}> ()
    b = Loop(n, "", a) <body = round (int64 i, bool go, double[T, N] h) => (bool on, double[T, N] next) {{
        {ON} f = Constant <value_float: float = @slope> () r = Cast <to = 11> (f) s = Mul(h, a) t = Add(s, r)
        next = Sin(t) }}> }}"""

MODELS = {
    "squeezed": SQUEEZED,
    "by sign": BY_SIGN,
    "recurrent": RECURRENT,
    "converging": CONVERGING,
    "appending": APPENDING,
    "growing": GROWING,
    "broadcast start": BROADCAST_START,
    "branching": BRANCHING,
    "guarded index": GUARDED_INDEX,
    "nested": nested("T"),
    "triangular": nested("i"),
    "windows": windowed("fewer"),
    "a short last window": windowed("T"),
    "counting": COUNTING,
    "swapping": SWAPPING,
    "scanning": SCANNING,
    "editing": EDITING,
    "mapping": MAPPING,
    "optional": OPTIONAL,
    "in a function": IN_A_FUNCTION,
}


def model_named(name):
    return parsed(f"m {MODELS[name]}")


def inputs_of(name, rounds=5):
    return {"x": doubles(rounds, 3)} | ({"w": doubles(3, 3) / 2} if name == "recurrent" else {})


@pytest.mark.parametrize("name", MODELS)
def test_values_agree_with_onnxruntime_and_derivatives_with_differences(name):
    check_model(model_named(name), inputs_of(name))


@pytest.mark.parametrize(("name", "x"), [("squeezed", doubles(4, 1)), ("by sign", -doubles(5, 3))])
def test_the_other_branch(name, x):
    function = loaded(model_named(name))
    function.run(inputs_of(name))
    assert_near(function.run({"x": x})["y"], by_onnxruntime(model_named(name), {"x": x})[0], 1e-12)
    check_derivatives(function, {"x": x})


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("by sign", "converging")])
def test_a_plan_that_needs_only_shapes_is_cached(name):
    function, inputs = loaded(model_named(name)), inputs_of(name)
    assert function.plan(inputs, differentiate=True) is function.plan({k: -x for k, x in inputs.items()}, True)


@pytest.mark.parametrize("name", ["recurrent", "appending", "branching", "broadcast start", "optional", "windows"])
def test_more_rounds_take_the_same_steps_and_linear_work(name):
    function = loaded(model_named(name))
    few, many = (function.plan(inputs_of(name, rounds), differentiate=True) for rounds in (5_000, 50_000))
    assert len(few.program) == len(many.program)
    assert many.work < 10.1 * few.work


COUNTED = f"""m (int64 n, bool start, double[N] x) => (double[N] y, double[K, N] all) {{
    y, all = Loop(n, start, x) <{BODY} => (bool on, double[N] next, double[N] kept) {{
        {ON} next = Add(h, x) kept = Identity(h) }}> }}"""


def test_a_loop_that_keeps_its_own_count_has_a_gradient_of_linear_work():
    function = loaded(model_named("counting"))
    few, many = (function.plan({"x": doubles(rounds, 500)}, differentiate=True) for rounds in (100, 1000))
    assert many.cost.flops < 10.1 * few.cost.flops


def test_an_input_that_counts_the_rounds_is_part_of_the_key():
    function, x = loaded(parsed(COUNTED)), doubles(3)
    for n, start, rounds in [(3, True, 3), (4, True, 4), (4, False, 0), (0, True, 0), (-1, True, 0)]:
        inputs = {"n": np.array(n), "start": np.array(start), "x": x}
        result = function.gradient(inputs, {"y": np.ones(3)})
        assert_near(result.outputs["all"], np.arange(1, rounds + 1)[:, None] * x)
        assert_near(result.gradients["x"], np.full(3, rounds + 1.0))
        assert function.plan(inputs) is function.plan(inputs)


def endless(condition, step="Sin(h)"):
    return parsed(f"""m (double[N] x) => (double[] y) <bool yes = {{1}}, double low = {{-9}}> {{
        y = Loop("", yes, x) <body = round (int64 i, bool go, double[] h) => (bool on, double[] next) {{
            least = ReduceMin <keepdims = 0> (h) on = {condition} next = {step} }}> }}""")


@pytest.mark.parametrize(
    "model",
    [endless("Identity(go)"), endless("Less(low, least)"), endless("Less(low, least)", "Concat <axis = 0> (h, x)")],
    ids=["always true", "by data", "growing"],
)
def test_a_loop_that_never_ends_meets_the_limit_of_work(model):
    with pytest.raises(LimitError, match="OPSERVE_MAX_WORK"):
        Function(loaded(model).graph, Budget(max_work=10**9)).run([doubles(3)])


def test_a_loop_that_never_ends_gets_a_413(tmp_path):
    save(endless("Less(low, least)"), tmp_path / "endless.onnx")
    with serving(models=tmp_path, max_work=2 * 10**9) as server, Client(server.url) as client:
        with pytest.raises(errors.LimitError) as refusal:
            client.model("endless").run(x=doubles(3))
        assert (refusal.value.status, refusal.value.code) == (413, "work_limit")
        assert client.model("endless").run(x=np.array([-10.0]))["y"] == pytest.approx(np.sin(-10.0))


def test_a_loop_stops_when_its_caller_has_gone():
    def reserve(memory, work):
        budget.abandoned = work > 10**8

    budget = Budget(reserve=reserve)
    token = current_budget.set(budget)
    try:
        with pytest.raises(AbandonedError):
            Function(loaded(endless("Less(low, least)")).graph, budget).run([doubles(3)])
    finally:
        current_budget.reset(token)


def by_sample(step):
    return loaded(
        parsed(f"""m (double[B, T, N] x) => (double[B, N] y) <int64 zero = {{0}}> {{ h0 = Gather <axis = 1> (x, zero)
        y = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1], body = round (double[B, N] h, double[B, N] a)
            => (double[B, N] next) {{ u = Mul(h, a) next = {step} }}> }}""")
    )


def test_per_sample_holds_through_a_loop_unless_its_body_mixes_the_samples():
    x, function = doubles(2, 4, 3), by_sample("Sin(u)")
    whole = function.gradient([x], jacobian=True).gradients["x"]
    assert_near(function.gradient([x], jacobian=True, per_sample=True).gradients["x"], whole[[0, 1], :, [0, 1]])
    with pytest.raises(OpError, match=r"body node 1 \(CumSum\).*mixes the samples"):
        by_sample("CumSum(u, zero)").gradient([x], jacobian=True, per_sample=True)


def test_weights_that_a_body_reads_have_gradients():
    model, inputs = model_named("recurrent"), inputs_of("recurrent")
    expected = loaded(model).gradient(inputs).gradients["w"]
    model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop("w"), "w"))
    assert_near(loaded(model, expose_internals=True).gradient(inputs, wrt=["w"]).gradients["w"], expected, 1e-12)


def test_a_scan_of_opset_8_takes_each_sample_for_its_own_length():
    text = """m (int64[2] n, double[2, 3] h, double[2, 4, 3] x) => (double[2, 3] y, double[2, 4, 3] all) {
        y, all = Scan(n, h, x) <num_scan_inputs = 1, directions = [1], body = round (double[3] g, double[3] a)
            => (double[3] next, double[3] u) { u = Mul(g, a) next = Add(u, a) }> }"""
    check_model(parsed(text, opset=8), {"h": doubles(2, 3), "x": doubles(2, 4, 3), "n": np.array([4, 2])})


def test_half_precision_has_its_derivatives_through_a_loop():
    inputs = {name: x.astype(np.float16) for name, x in inputs_of("recurrent").items()}
    half = loaded(parsed("m " + RECURRENT.replace(", double nil = {0}", "").replace("double", "float16")))
    wide = {name: x.astype(np.float64) for name, x in inputs.items()}
    actual = half.gradient(inputs, tangents={"x": inputs["x"]})
    expected = loaded(model_named("recurrent")).gradient(wide, tangents={"x": wide["x"]})
    for field in ("gradients", "gradient_tangents"):
        assert_near(getattr(actual, field)["w"], getattr(expected, field)["w"].astype(np.float16), 3e-2)


@pytest.mark.parametrize("following", ["Identity(h)", "Concat <axis = 0> (h, h)"], ids=["alike", "growing"])
def test_a_node_with_its_own_seed_draws_anew_in_each_round(following):
    function = loaded(
        parsed(f"""m (double[N] x) => (double[K, 1] all) <int64 n = {{4}}> {{
        y, all = Loop(n, "", x) <body = round (int64 i, bool go, double[] h) => (bool on, double[] next, double[1] u) {{
            {ON} u = RandomUniform <shape = [1], dtype = 11, seed = 3.0> () next = {following} }}> }}""")
    )
    first, second = (function.run([doubles(3)])["all"] for _ in range(2))
    assert len(np.unique(first)) == 4
    np.testing.assert_array_equal(first, second)


def test_each_round_draws_anew_and_the_gradient_shares_the_draws():
    function = loaded(
        parsed(f"""m (double[N] x) => (double[N] y, double[K, N] all) <int64 n = {{4}}> {{
        y, all = Loop(n, "", x) <{BODY} => (bool on, double[N] next, double[N] noise) {{
            {ON} noise = RandomUniformLike(x) next = Mul(h, noise) }}> }}""")
    )
    result = function.gradient([doubles(3)], {"y": np.ones(3)})
    assert len(np.unique(result.outputs["all"])) == 12
    assert_near(result.gradients["x"], result.outputs["all"].prod(axis=0), 1e-12)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s = SplitToSequence(x) y = Sin(s)", r"Node 1 \(Sin\): Sin takes tensors"),
        ("s = SplitToSequence(x) y = SequenceAt(s, nine)", "position 9, which is out of range for a sequence of 5"),
        ("s = SequenceEmpty() y = ConcatFromSequence <axis = 0> (s)", "not empty"),
        ("y = SequenceAt(x, nine)", "to be a sequence"),
        ("y = SplitToSequence(x)", "'y' is a sequence"),
        ("o = Optional <type = double[N]> () y = OptionalGetElement(o)", "is empty"),
        ("y = If(x) <then_branch = a () => (x) {}, else_branch = b () => (x) {}>", "cond to be one bool"),
        (
            f'y = Loop(nine, "", x) <{BODY} => (bool go, double[N] next) {{ row = Gather(x, i) next = Add(h, row) }}>',
            r"^Node 0 \(Loop\), body node 0 \(Gather\): ",
        ),
    ],
)
def test_a_fault_names_its_node(nodes, message):
    with pytest.raises(OpError, match=message):
        loaded(parsed(f"m ({X}) => (double[] y) <int64 nine = {{9}}> {{ {nodes} }}")).run([doubles(5, 3)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = If(x) <then_branch = a () => (x) {}>", "wrong inner graphs"),
        ("y = If(x) <then_branch = a () => (x) {}, else_branch = b () => (x, x) {}>", "do not fit"),
        (f'y = Loop("", "", x, x) <{BODY} => (go, h) {{}}>', "do not fit"),
        (f'y = Loop("", "", x) <{BODY} => (go, next) {{ next = local.Unheard(h) }}>', "lacks: local.Unheard"),
    ],
)
def test_a_malformed_node_does_not_load(nodes, message):
    with pytest.raises(ModelError, match=message):
        loaded(parsed(f"m ({X}) => (double[] y) {{ {nodes} }}"))
