"""What the generic checks share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ops.core.errors import OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op, named_ports
from ops.testing.sampling import function_of, sample_of
from opserve.dtypes import FLOAT64, FLOATS, Array

ROUNDS = 20


class CheckError(Exception):
    """An op does not do what its declaration says."""


@contextmanager
def calling(op: Op, sample: Sample) -> Iterator[None]:
    try:
        yield
    except (OpError, CheckError) as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise CheckError(f"{op.name}{sample}: {error}{cause}") from error


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise CheckError(failure)


def expect_close(actual: Array, expected: Array, tolerance: float, what: str, floor: float = 0) -> None:
    """Within `tolerance` of the largest expected value, or of `floor` if that is larger."""
    actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=floor)
    expect(np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True), what)


def differentiable(op: Op, sample: Sample) -> list[int]:
    """The positions of the inputs that have a gradient in this call."""
    if not any(spec.dtype in FLOATS for spec in function_of(op, sample).plan(sample.inputs).results):
        return []
    ports = named_ports(op.inputs, len(sample.inputs))
    return [
        index
        for index, x in enumerate(sample.inputs)
        if x is not None and x.dtype in FLOATS and op.differentiable(ports[index][1])
    ]


def samples(op: Op, draw: Draw, rounds: int = ROUNDS) -> Iterator[Sample]:
    return (sample_of(op, draw) for _ in range(rounds))
