"""The generic checks of derivatives. Each fails if the op has a gradient but its samples gave nothing to compare."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from ops.core.errors import OpError
from ops.core.sample import Draw, Sample
from ops.core.schema import Op
from ops.core.spec import spec_of
from ops.testing.expecting import ROUNDS, calling, differentiable, expect, expect_close
from ops.testing.sampling import function_of, sample_of
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, Array, cast

Tensors = Mapping[str, Array]
Comparison = Callable[[Op, Sample, Draw], int]
"""Returns how many finite numbers it compared."""

_MOST_ROUNDS = 10 * ROUNDS


class _Point:
    """A call at which to differentiate, with a random upstream gradient."""

    def __init__(self, op: Op, sample: Sample, draw: Draw) -> None:
        self.function, self._draw = function_of(op, sample), draw
        names = {position: name for name, position in self.function.graph.inputs.items()}
        self.inputs = {name: sample.inputs[position] for position, name in names.items()}
        self.wrt = {
            names[k]: sample.inputs[k] for k in differentiable(op, sample) if sample.inputs[k].dtype not in HALVES
        }
        outputs = {name: y for name, y in self.function.run(self.inputs).items() if y.dtype in (FLOAT32, FLOAT64)}
        # Differences in float32 are coarse, so they serve only where there is nothing wider.
        self.seeds = self.like({name: y for name, y in outputs.items() if y.dtype == FLOAT64} or outputs)
        self.exact = all(x.dtype == FLOAT64 for x in (*self.wrt.values(), *self.seeds.values()))
        self.rounding = 1e-9 if self.exact and all(y.dtype == FLOAT64 for y in outputs.values()) else 1e-4

    def __bool__(self) -> bool:
        return bool(self.wrt and self.seeds)

    def like(self, tensors: Tensors, *stack: int) -> dict[str, Array]:
        return {name: cast(self._draw.floats((*stack, *x.shape), -1, 1), x.dtype) for name, x in tensors.items()}

    def gradients(self, inputs: Tensors) -> Tensors:
        return self.function.gradient(inputs, self.seeds, list(self.wrt)).gradients

    @np.errstate(all="ignore")
    def expect_slope(
        self, of: Callable[[Tensors], Tensors], direction: Tensors, weights: Tensors, terms: Array, what: str
    ) -> int:
        """The sum of `terms` must be the slope of Σ weights · of(inputs) along the direction."""

        def slope(step: float) -> float:
            ahead, behind = (
                of(self.inputs | {k: np.asarray(self.inputs[k] + shift * v) for k, v in direction.items()})
                for shift in (step, -step)
            )
            return float(_products({name: ahead[name] - behind[name] for name in weights}, weights).sum()) / (2 * step)

        # A kink between the two points spoils one step length, but hardly both.
        steps, tolerance = ((1e-5, 1e-7), 1e-6) if self.exact else ((1e-2, 1e-3), 1e-2)
        claimed, size, slopes = float(terms.sum()), float(np.abs(terms).sum()), []
        for step in steps:
            slopes.append(slope(step))
            if abs(slopes[-1] - claimed) <= tolerance * (size + 1):
                return terms.size
        # The mean or maximum of nothing is not finite, so it has no differences.
        undefined = np.isnan(claimed) or any(x.size == 0 for x in self.inputs.values())
        failure = f"{what} gives a slope of {claimed:.9g}, but differences give {slopes[0]:.9g}."
        expect(undefined and np.isnan(slopes).any(), failure)
        return 0

    @np.errstate(all="ignore")
    def expect_equal_sums(self, first: Array, second: Array, failure: str) -> None:
        size = np.abs(first).sum() + np.abs(second).sum()
        expect(not abs(first.sum() - second.sum()) > self.rounding * (size + 1), failure)


@np.errstate(all="ignore")
def _products(tensors: Tensors, weights: Tensors) -> Array:
    return np.concatenate([np.ravel(tensors[name].astype(FLOAT64) * weight) for name, weight in weights.items()])


def _check(compare: Comparison, rounds: int, op: Op, draw: Draw, optional: bool = False) -> None:
    """An `optional` derivative is one that an op with an opaque gradient does not have."""
    if not any(map(op.differentiable, op.inputs)) or not any(port.dtypes & FLOATS for port in op.outputs):
        return
    compared = 0
    for done in range(1, _MOST_ROUNDS):
        with calling(op, sample := sample_of(op, draw)):
            try:
                compared += compare(op, sample, draw)
            except OpError as error:
                if not (optional and error.code == "no_gradient"):
                    raise
                return
        if compared and done >= rounds:
            return
    expect(False, f"{op.name}: no sample gave a finite derivative in float32 or float64, so nothing was compared.")


def compare_gradients(op: Op, sample: Sample, draw: Draw) -> int:
    if not (point := _Point(op, sample, draw)):
        return 0
    compared = 0
    for name, gradient in point.gradients(point.inputs).items():
        expect(spec_of(gradient) == spec_of(point.inputs[name]), f"the gradient of {name} has another type.")
        direction = point.like({name: gradient})
        terms = _products({name: gradient}, direction)
        compared += point.expect_slope(point.function.run, direction, point.seeds, terms, f"the gradient of {name}")
    return compared


def _compare_tangents(op: Op, sample: Sample, draw: Draw) -> int:
    if not (point := _Point(op, sample, draw)):
        return 0
    gradients, compared = point.gradients(point.inputs), 0
    for name, step in point.like(point.wrt).items():
        direction, what = {name: step}, f"the tangent along {name}"
        terms = _products(point.function.jvp(point.inputs, direction).tangents, point.seeds)
        point.expect_equal_sums(terms, _products(gradients, direction), f"{what} disagrees with the gradient.")
        compared += point.expect_slope(point.function.run, direction, point.seeds, terms, what)
    return compared


def _compare_hessians(op: Op, sample: Sample, draw: Draw) -> int:
    if not (point := _Point(op, sample, draw)):
        return 0

    def times(direction: Tensors) -> Tensors:
        return point.function.gradient(point.inputs, point.seeds, list(point.wrt), tangents=direction).gradient_tangents

    weights, compared = point.like(point.wrt), 0
    weighted = times(weights)
    for name, step in point.like(point.wrt).items():
        direction, what = {name: step}, f"the Hessian-vector product along {name}"
        terms = _products(times(direction), weights)
        point.expect_equal_sums(terms, _products(weighted, direction), "the Hessian is not symmetric.")
        compared += point.expect_slope(point.gradients, direction, weights, terms, what)
    return compared


def _compare_stacks(op: Op, sample: Sample, draw: Draw) -> int:
    if not (point := _Point(op, sample, draw)):
        return 0
    gradient = functools.partial(point.function.gradient, point.inputs, wrt=list(point.wrt))
    modes: list[tuple[Tensors, Callable[[Tensors, bool], Tensors]]] = [
        (point.seeds, lambda dy, stacked: gradient(dy, stacked=stacked).gradients),
        (point.wrt, lambda dx, stacked: point.function.jvp(point.inputs, dx, stacked=stacked).tangents),
        (point.wrt, lambda dx, stacked: gradient(point.seeds, tangents=dx, stacked=stacked).gradient_tangents),
    ]
    compared, count = 0, draw.integer(2, 3)
    for tensors, derive in modes:
        stack = point.like(_some(tensors, draw), count)
        try:
            alone = [derive({name: x[k, ...] for name, x in stack.items()}, False) for k in range(count)]
        except OpError as error:
            if error.code != "no_gradient":
                raise
            break
        for name, together in derive(stack, True).items():
            expected = np.stack([results[name] for results in alone])
            expect(spec_of(together) == spec_of(expected), f"the stack for {name} has another type.")
            tolerance = 1e-2 if together.dtype in HALVES else point.rounding
            expect_close(together, expected, tolerance, f"the stack for {name} differs from one at a time.", floor=1)
            compared += int(np.isfinite(expected).sum())
    return compared


def _some(tensors: Tensors, draw: Draw) -> Tensors:
    return {name: x for name, x in tensors.items() if draw.flag()} or tensors


def check_gradient(op: Op, draw: Draw) -> None:
    """The gradient, for random upstream gradients, agrees with central differences."""
    _check(compare_gradients, ROUNDS, op, draw)


def check_tangents(op: Op, draw: Draw) -> None:
    """Tangents agree with central differences and with the gradient."""
    _check(_compare_tangents, 3 if op.elementwise else 6, op, draw, optional=True)


def check_hessian(op: Op, draw: Draw) -> None:
    """Hessian-vector products agree with differences of gradients, and the Hessian is symmetric."""
    _check(_compare_hessians, 3 if op.elementwise else 6, op, draw, optional=True)


def check_stacked(op: Op, draw: Draw) -> None:
    """A stack of upstream gradients or of tangents gives what each gives alone."""
    _check(_compare_stacks, 2 if op.elementwise else 4, op, draw)
