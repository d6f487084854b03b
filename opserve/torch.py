"""An op, a graph or a model on a server, as a differentiable function of PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opserve.bridge.answers import answer
from opserve.bridge.call import AnyTarget
from opserve.bridge.questions import HIGHEST_ORDER, Form, Question, past_the_highest_order, value_question
from opserve.dtypes import BFLOAT16, Array

__all__ = ["wrap"]


def wrap(target: AnyTarget, /, **fixed: Any) -> Callable[..., Any]:
    """The target as a function that gives a tensor, or a tuple of them, with first and second derivatives.

    It is called as the target is. `fixed` holds keywords for every call, such as an op's attributes. Inputs that are
    not tensors are constants. A third derivative raises `OrderError`.
    """
    return _Wrapped(target, fixed)


class _Wrapped:
    """A class and no closure, so that a module that holds one can be pickled."""

    def __init__(self, target: AnyTarget, fixed: dict[str, Any]) -> None:
        self._target = target
        self._fixed = fixed

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        outputs = _answered(value_question(self._target, inputs, self._fixed | keywords, torch.is_tensor))
        return outputs[0] if len(outputs) == 1 else outputs


def _array(tensor: torch.Tensor) -> Array:
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.detach().view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(BFLOAT16) if is_bfloat16 else array


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array)


def _answered(question: Question[torch.Tensor]) -> Any:
    form, tensors = question
    if form.order == HIGHEST_ORDER:
        count = len(form.groups[0])
        tensors = [*(_Last.apply(x) if x.is_floating_point() else x for x in tensors[:count]), *tensors[count:]]
    return _Served.apply(_Opaque(form), *tensors)


class _Opaque:
    """`torch.func` would take a tuple apart."""

    def __init__(self, form: Form) -> None:
        self.form = form


class _Served(torch.autograd.Function):
    @staticmethod
    def forward(held: _Opaque, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        device = tensors[0].device if tensors else None
        return tuple(_tensor(y).to(device) for y in answer(held.form, [_array(x) for x in tensors]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        held, *tensors = inputs
        ctx.form, ctx.floats = held.form, [y.is_floating_point() for y in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y in output if not y.is_floating_point()))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        form, tensors = ctx.form, ctx.saved_tensors
        # `_Last` raises for these, and only if the caller's result depends on them.
        guarded = len(form.groups[0]) if form.order == HIGHEST_ORDER else 0
        needed = [False] * guarded + list(ctx.needs_input_grad[1 + guarded :])
        found: dict[int, torch.Tensor] = {}
        for places, question in Question(form, tensors).backward(gradients, needed):
            found.update(zip(places, _answered(question), strict=True))
        return None, *(found[k].sum_to_size(x.shape) if k in found else None for k, x in enumerate(tensors))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        floats = ctx.form.numbered(ctx.floats)
        moving = [k for k, is_float in floats.items() if is_float]
        terms = map(_answered, Question(ctx.form, ctx.saved_tensors).forward(tangents, moving))
        sums = (_Sum.apply(*parts) if len(parts) > 1 else parts[0] for parts in zip(*terms, strict=True))
        totals = dict(zip(moving, sums, strict=False))
        return tuple(totals.get(k) for k in floats)

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], held: _Opaque, *tensors: torch.Tensor) -> tuple[Any, int]:
        pairs = zip(tensors, axes[1:], strict=True)
        leading = [x.unsqueeze(0) if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        return _Served.apply(_Opaque(held.form._replace(mapped=held.form.mapped + 1)), *leading), 0


class _Sum(torch.autograd.Function):
    """Within `jvp`, PyTorch hides its own ops from an outer forward mode, which would then silently get zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*terms: torch.Tensor) -> torch.Tensor:
        return sum(terms[1:], terms[0].clone())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        ctx.count = len(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return (gradient,) * ctx.count

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> torch.Tensor:
        return _Sum.apply(*tangents)


class _Last(torch.autograd.Function):
    """An input of a derivative of the highest order. Nothing can be differentiated by it again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        raise past_the_highest_order()

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor) -> torch.Tensor:
        raise past_the_highest_order()
