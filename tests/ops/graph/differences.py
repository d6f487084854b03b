"""A float64 model held against onnxruntime's values, and each order of derivative against differences of the last."""

import numpy as np

from tests.ops.graph.building import by_onnxruntime, loaded, normal

STEP = 1e-6


def assert_near(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def check_derivatives(function, inputs):
    floats = [name for name, x in inputs.items() if x.dtype == np.float64]
    outputs = {name: y for name, y in function.run(inputs).items() if y.dtype == np.float64}
    seeds = {name: normal(*y.shape, dtype=np.float64, seed=k) for k, (name, y) in enumerate(outputs.items())}
    along = {name: normal(*inputs[name].shape, dtype=np.float64, seed=9 + k) for k, name in enumerate(floats)}
    ahead, behind = (
        function.gradient(inputs | {name: inputs[name] + step * x for name, x in along.items()}, seeds)
        for step in (STEP, -STEP)
    )
    result = function.gradient(inputs, seeds, tangents=along)
    for name, y in outputs.items():
        assert_near(result.outputs[name], y, 1e-12)
        assert_near(result.tangents[name], (ahead.outputs[name] - behind.outputs[name]) / (2 * STEP))
    for name in floats:
        assert_near(result.gradient_tangents[name], (ahead.gradients[name] - behind.gradients[name]) / (2 * STEP))
    assert_near(
        sum(np.vdot(result.gradients[name], x) for name, x in along.items()),
        sum(np.vdot(result.tangents[name], seed) for name, seed in seeds.items()),
        1e-10,
    )
    first = floats[0]
    hessian = function.gradient(inputs, seeds, [first], hessian="full").hessians[first]
    product = function.gradient(inputs, seeds, [first], tangents={first: along[first]}).gradient_tangents[first]
    assert_near(np.tensordot(hessian, along[first], along[first].ndim), product, 1e-10)
    diagonal = function.gradient(inputs, seeds, [first], hessian="diagonal").hessians[first]
    assert_near(diagonal.ravel(), hessian.reshape(diagonal.size, diagonal.size).diagonal(), 1e-10)
    both = function.gradient(inputs, {name: np.stack([x, -2 * x]) for name, x in seeds.items()}, stacked=True)
    for name in floats:
        assert_near(both.gradients[name], np.stack([result.gradients[name], -2 * result.gradients[name]]), 1e-10)


def check_model(model, inputs):
    function = loaded(model)
    for actual, expected in zip(function.run(inputs).values(), by_onnxruntime(model, inputs), strict=True):
        assert_near(actual, expected, 1e-12)
    check_derivatives(function, inputs)
