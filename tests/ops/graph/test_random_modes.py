"""On random graphs, every way to a derivative gives the same one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ops import OpError
from ops.inprocess import Function
from ops.transforms import batch
from tests.ops.graph.building import normal
from tests.ops.graph.test_random_graphs import SIDE, SMOOTH, graphs, inputs_and_seeds

seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)
# All the directions in one pass, in a few, or one by one.
chunks = st.sampled_from([1 << 20, 1500, 1])
sources = st.sampled_from(["a", "row", "scalar"])


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, 0, tolerance * (1 + np.abs(expected).max()), strict=True)


def with_one_output(built):
    built.outputs = built.outputs[-1:]
    return Function(built), built.outputs[0], *inputs_and_seeds(built, np.float64)


def in_chunks(size, call, *inputs, **fields):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "CHUNK_BYTES", size)
        return call(*inputs, **fields)


@seeded
@given(graphs(SMOOTH), sources, chunks)
def test_first_derivatives_agree(built, x, chunk):
    function, y, inputs, seeds = with_one_output(built)
    direction = {x: normal(*inputs[x].shape, dtype=np.float64, seed=20)}
    jacobian = in_chunks(chunk, function.gradient, inputs, wrt=[x], jacobian=True).gradients[x]
    close(np.tensordot(seeds[y], jacobian, 2), function.gradient(inputs, seeds).gradients[x])
    close(np.tensordot(jacobian, direction[x], inputs[x].ndim), function.jvp(inputs, direction).tangents[y])
    basis = np.eye(inputs[x].size).reshape(-1, *inputs[x].shape)
    columns = in_chunks(chunk, function.jvp, inputs, {x: basis}, stacked=True).tangents[y]
    close(np.moveaxis(columns, 0, -1).reshape(jacobian.shape), jacobian)


@seeded
@given(graphs(SMOOTH), sources, chunks)
def test_second_derivatives_agree(built, x, chunk):
    function, (inputs, seeds) = Function(built), inputs_and_seeds(built, np.float64)
    direction = normal(*inputs[x].shape, dtype=np.float64, seed=20)
    full, diagonal, trace = (
        in_chunks(chunk, function.gradient, inputs, seeds, [x], hessian=kind).hessians[x]
        for kind in ("full", "diagonal", "trace")
    )
    matrix = full.reshape(inputs[x].size, -1)
    close(matrix, matrix.T)
    close(diagonal.ravel(), np.diag(matrix))
    close(trace, np.trace(matrix))
    product = function.gradient(inputs, seeds, [x], tangents={x: direction}).gradient_tangents[x]
    close(product, np.tensordot(full, direction, inputs[x].ndim))
    ahead, behind = (
        function.gradient(inputs | {x: np.asarray(inputs[x] + step * direction)}, seeds).gradients[x]
        for step in (1e-6, -1e-6)
    )
    close(product, (ahead - behind) / 2e-6, 1e-6)


@settings(seeded, max_examples=60)
@given(graphs(SMOOTH), chunks)
def test_per_sample_is_right_or_refused(built, chunk):
    function, _, inputs, seeds = with_one_output(built)
    try:
        each = in_chunks(chunk, function.gradient, inputs, wrt=["b"], jacobian=True, per_sample=True).gradients["b"]
    except OpError as error:
        assert (error.code, error.loc[0]) == ("samples_not_independent", "nodes")
        return
    whole = function.gradient(inputs, wrt=["b"], jacobian=True).gradients["b"]
    close(np.einsum("noi,nm->nomi", each, np.eye(SIDE)), whole)
    hessian = function.gradient(inputs, seeds, ["b"], hessian="full").hessians["b"]
    for kind, subscripts in {"full": "ninj->nij", "trace": "nini->n"}.items():
        found = in_chunks(chunk, function.gradient, inputs, seeds, ["b"], hessian=kind, per_sample=True)
        close(found.hessians["b"], np.einsum(subscripts, hessian))
