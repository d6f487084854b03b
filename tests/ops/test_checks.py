"""The generic checks catch what they are for."""

import numpy as np
import pytest

from ops import GO, Batching, Draw, I, Node, Sample, folding
from ops.core.declare import unlisted
from ops.testing.checks import CHECKS
from ops.testing.expecting import CheckError
from opserve.dtypes import FLOAT32

MATRIX = Sample([[1.0, 2.0], [3.0, 5.0]])


def failed(kernel, **options):
    op, names = unlisted("Faulty(X) -> Y", kernel, example=MATRIX, **options), []
    for name in ("gradient", "tangents", "hessian", "stacked", "batch", "lanes"):
        try:
            CHECKS[name](op, Draw(0))
        except CheckError:
            names.append(name)
    return " ".join(names)


@pytest.mark.parametrize("options", [{}, {"types": {"T": [FLOAT32]}}], ids=["float64", "float32"])
def test_a_wrong_gradient(options):
    assert failed(lambda x: x * x, gradient=GO(0) * I(0) * 2, batch=folding(), **options) == ""
    assert failed(lambda x: x * x, gradient=GO(0) * I(0) * 3, **options) == "gradient tangents"


def test_a_wrong_second_derivative():
    back = unlisted("Back(X, dY) -> dX", lambda x, dy: 2 * x * dy, gradient=[None, GO(0) * I(0) * 2])
    assert failed(lambda x: x * x, gradient=Node(back, I(0), GO(0))) == "hessian"


def test_a_check_that_compared_nothing():
    nowhere = failed(lambda x: x * np.nan, gradient=GO(0) * I(0) * np.nan)
    assert nowhere == "gradient tangents hessian stacked"


def test_a_wrong_batching_rule():
    assert failed(lambda x: x - x.mean(0), batch=folding()) == "batch lanes"
    assert failed(lambda x: x.T.copy(), batch=Batching(keeps_order=True)) == "lanes"
