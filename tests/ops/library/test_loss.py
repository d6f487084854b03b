"""What the generic checks miss in the losses: confident scores, ignored samples and bad labels."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError
from ops.inprocess import gradient, run

LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]


@pytest.mark.parametrize("shift", [0, 1000])
def test_a_confident_prediction_has_a_tiny_loss_and_gradient(shift):
    result = gradient("SoftmaxCrossEntropyLoss", np.float32([[30, 0]]) + shift, [0])
    assert_allclose(result.outputs["output"], math.exp(-30), 1e-6)
    assert_allclose(result.gradients["scores"], [[-math.exp(-30), math.exp(-30)]], 1e-6)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_an_ignored_sample_may_hold_anything(name, reduction):
    x, weights = np.array([[-1.0, -2.0], [np.nan, -np.inf]]), [2.0, 3.0]
    both = gradient(name, x, [1, -100], weights, ignore_index=-100, reduction=reduction)
    alone = gradient(name, x[:1], [1], weights, reduction=reduction)
    (dx, d_weights), (dx_alone, d_weights_alone) = both.gradients.values(), alone.gradients.values()
    assert_allclose(*both.outputs.values(), *alone.outputs.values(), 1e-14)
    assert_allclose(dx, [dx_alone[0], [0, 0]], 1e-14)
    assert_allclose(d_weights, d_weights_alone, atol=1e-14)


@pytest.mark.parametrize("name", LOSSES)
def test_an_empty_batch_costs_nothing_however_wide(name):
    assert run(name, np.zeros((0, 2, 2**40)), np.zeros((0, 2**40), int), reduction="sum")[0] == 0


@pytest.mark.parametrize("name", LOSSES)
def test_the_mean_of_no_samples_is_nan_with_no_gradient(name):
    result = gradient(name, [[1.0, 2.0]], [1], ignore_index=1)
    assert np.isnan(*result.outputs.values())
    assert_array_equal(*result.gradients.values(), [[0, 0]])


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("label", [-1, 2, 2**63 - 1])
def test_a_label_that_is_no_class_is_refused(name, label):
    with pytest.raises(OpError) as caught:
        run(name, [[1.0, 2.0]], [label], ignore_index=5)
    assert (caught.value.code, caught.value.loc) == ("index_out_of_range", ("inputs", 1))
