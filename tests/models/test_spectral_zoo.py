"""Spectral and spatial models, from each of PyTorch's exporters that can write them, with its default settings."""

import pytest

from tests.models.test_control_zoo import BOTH, DYNAMO, assert_agrees

pytestmark = pytest.mark.models

EXPORTERS = {
    "spectral_front_end": (DYNAMO,),
    "fourier_operator": (DYNAMO,),
    "spatial_transformer": BOTH,
    "folded_patches": BOTH,
}


@pytest.mark.parametrize(("name", "exporter"), [(name, x) for name, exporters in EXPORTERS.items() for x in exporters])
def test_values_agree_with_onnxruntime_and_derivatives_with_pytorch(name, exporter, tmp_path):
    from tests.models import spectral_zoo

    assert_agrees(getattr(spectral_zoo, name), exporter, tmp_path)
