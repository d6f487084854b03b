"""What the generic checks miss in matrix products, Einsum and Det."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError, Spec
from ops.core.call import Call
from ops.core.registry import find
from ops.core.sample import Draw
from ops.inprocess import bind, gradient, run
from ops.runtime import blas
from ops.testing.sampling import sample_of


def call(name, *shapes, dtype="f4", output_count=None, **attrs):
    op = find(name)
    return Call(op, [Spec(np.dtype(dtype), shape) for shape in shapes], op.read_attrs(attrs), output_count)


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_matmul_and_einsum_agree_with_numpy(dtype):
    draw = Draw(0)
    for _ in range(100):
        sample = sample_of(find("MatMul"), draw, np.dtype(dtype))
        assert_allclose(run("MatMul", *sample.inputs)[0], np.matmul(*sample.inputs), atol=1e-12)
        sample = sample_of(find("Einsum"), draw, np.dtype(dtype))
        expected = np.einsum(sample.attrs["equation"], *sample.inputs)
        assert_allclose(run("Einsum", *sample.inputs, **sample.attrs)[0], expected, atol=1e-12)


def test_einsum_gradient_of_a_trace_lies_on_the_diagonal():
    (dx,) = gradient("Einsum", np.ones((2, 3, 3)), equation="...ii->...").gradients.values()
    assert_array_equal(dx, [np.eye(3)] * 2)


def test_einsum_costs_follow_the_order_of_contraction():
    chain = call("Einsum", (1000, 1000), (1000, 1000), (1000,), equation="ij,jk,k->i")
    assert chain.flops == 4 * 1000**2
    ring = call("Einsum", *[(100, 100)] * 6, equation="ab,ac,ad,bc,bd,cd->")
    assert ring.work >= 2 * 100**4
    assert ring.scratch >= 4 * 100**3


def test_einsum_of_many_operands():
    letters = "abcdefghijklmnopqrstu"
    equation = ",".join(letters[index : index + 2] for index in range(20))
    (power,) = run("Einsum", *[[[1.0, 1.0], [1.0, 0.0]]] * 20, equation=equation)
    assert power[0, 1] == 6765  # The 20th Fibonacci number.


@pytest.mark.parametrize("equation", ["ij->ii", "ij->k", "i.j", "...i...", "ijk", "ii", "ij,j", "i1", "ij->i->j"])
def test_einsum_refuses_a_bad_equation(equation):
    with pytest.raises(OpError) as caught:
        run("Einsum", np.ones((2, 3)), equation=equation)
    assert caught.value.code in ("invalid_attribute", "shape_mismatch")


def test_integer_products_are_exact_and_priced_higher():
    big = 2**53 + 1
    assert run("Gemm", [[big]], [[1]], [[1]], alpha=-3.0, beta=2.0)[0].tolist() == [[2 - 3 * big]]
    shapes = [(500, 500)] * 2
    assert call("MatMul", *shapes, dtype="i8").work > 50 * call("MatMul", *shapes).work


def test_gemm_does_not_read_c_when_beta_is_zero():
    result = gradient("Gemm", [[2.0]], [[3.0]], [np.nan], beta=0.0)
    assert result.outputs["Y"].tolist() == [[6]]
    assert result.gradients["C"].tolist() == [0]


def test_fc_costs_are_those_of_caffe2():
    assert call("FC", (4, 8), (5, 8), (5,)).flops == 340
    inputs = [np.ones(shape, "f4") for shape in ((4, 8), (5, 8), (4, 5))]
    cost = bind("FCGradient", inputs, {}, 3).plan(inputs).cost
    assert (cost.flops, cost.params_bytes) == (660, 160)


def test_det_is_exact_where_the_pivots_are_and_does_not_overflow_early():
    assert run("Det", [np.diag([2.0, 4.0]), np.diag([2.0**500, -3.0])])[0].tolist() == [8, -3 * 2.0**500]
    assert_allclose(run("Det", np.diag([1e200, 1e200, 1e-200, 1e-200]))[0], 1, 1e-12)


def test_det_gradient_of_singular_matrices():
    x = np.array([np.arange(1.0, 10).reshape(3, 3), np.ones((3, 3)), np.diag([2.0, 0, 3]), np.diag([2.0, 5, 3])])
    cofactors = [[[-3, 6, -3], [6, -12, 6], [-3, 6, -3]], np.zeros((3, 3)), np.diag([0, 6, 0]), np.diag([15, 6, 10])]
    assert_allclose(gradient("Det", x).gradients["X"], cofactors, atol=1e-12)
    assert gradient("Det", [[0.0]]).gradients["X"].tolist() == [[1]]


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_det_gradient_where_the_determinant_leaves_the_range(unit):
    dx = gradient("Det", unit * np.array([[1.0, 2], [3, 4]])).gradients["X"]
    assert_allclose(dx, unit * np.array([[4, -3], [-2, 1]]), 1e-13)


def test_det_of_nan_spoils_only_its_own_matrix():
    result = gradient("Det", [np.full((2, 2), np.nan), np.eye(2)])
    assert_array_equal(result.outputs["Y"], [np.nan, 1])
    assert_array_equal(result.gradients["X"][1], np.eye(2))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_det_never_hides_what_is_not_finite(dtype, bad):
    """Every 3 × 3 matrix of zeros and ones, with each element in turn replaced."""
    patterns = (np.arange(512)[:, None] >> np.arange(9) & 1).astype(dtype)
    x = np.where(np.eye(9, dtype=bool)[:, None], dtype(bad), patterns).reshape(-1, 3, 3)
    result = gradient("Det", x)
    y = result.outputs["Y"]
    assert not np.isfinite(y).any()
    assert np.isinf(bad) or np.isnan(y).all()
    with np.errstate(invalid="ignore"):
        cofactors = np.cross(np.roll(x, -1, 1), np.roll(x, -2, 1))
    assert_allclose(result.gradients["X"], np.where(np.isfinite(cofactors), cofactors, np.nan), atol=1e-12)


@pytest.mark.parametrize("k", [-(2**63), -4, -3, -1, 0, 2, 3, 4, 2**63 - 1])
def test_trilu_selects_at_any_diagonal(k):
    x, near = np.full((3, 4), np.nan), max(-9, min(k, 9))
    assert_array_equal(run("Trilu", x, k)[0], np.triu(x, near))
    assert_array_equal(run("Trilu", x, k, upper=False)[0], np.tril(x, near))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [((), 2, 9000, 70), ((), 16, 384, 200), ((), 32, 1537, 129), ((), 900, 147, 64), ((3,), 301, 200, 33)],
)
def test_products_that_are_cut_into_blocks(batch, rows, depth, columns, dtype, order, monkeypatch):
    monkeypatch.setattr(blas, "skips_packing", lambda: True)
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (*batch, rows, depth)), rng.integers(-9, 9, (*batch, depth, columns))
    np.testing.assert_array_equal(run("MatMul", a.astype(dtype), b.astype(dtype, order))[0], a @ b)
