"""An op, a graph or a model on a server, as a differentiable function of JAX's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opserve.bridge.answers import answer, mapped_shape
from opserve.bridge.call import AnyTarget
from opserve.bridge.questions import Form, Question, value_question
from opserve.client.requests import Spec

__all__ = ["wrap"]

_served = Primitive("opserve")
_served.multiple_results = True


def wrap(target: AnyTarget, /, **fixed: Any) -> Callable[..., Any]:
    """The target as a function that gives an array, or a tuple of them, with first and second derivatives.

    It is called as the target is. `fixed` holds keywords for every call, such as an op's attributes. Inputs that are
    not JAX's arrays are constants, and keep their dtypes. A third derivative raises `OrderError`.
    """

    def served(*inputs: Any, **keywords: Any) -> Any:
        outputs = _answered(value_question(target, inputs, fixed | keywords, lambda x: isinstance(x, jax.Array)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return served


def _answered(question: Question[Any]) -> Any:
    return _served.bind(*question.tensors, form=question.form)


def _described(*tensors: Any, form: Form) -> list[Any]:
    inputs = {k: Spec(x.dtype, x.shape[form.mapped :]) for k, x in form.grouped(tensors)[0].items()}
    specs = inputs if form.weighted else dict(enumerate(form.call.planned(inputs)))
    whole = mapped_shape(form, [x.shape for x in tensors])
    return [
        jax.core.ShapedArray((*whole, *specs[k].shape), jax.dtypes.canonicalize_dtype(specs[k].dtype))
        for k in (form.results if form.order else specs)
    ]


def _called_back(*tensors: Any, form: Form) -> Any:
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in _described(*tensors, form=form)]
    return jax.pure_callback(lambda *arrays: answer(form, [np.asarray(x) for x in arrays]), results, *tensors)


def _lowered(context: Any, *operands: Any, form: Form) -> Any:
    """`pure_callback` first copies its arguments on JAX's threads, and waits for ever if it holds the only one."""
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:  # It also knows which device calls.
        return mlir.lower_fun(_called_back, multiple_results=True)(context, *operands, form=form)
    avals = context.avals_in, context.avals_out
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *arrays: answer(form, arrays),
        None,
        operands,
        *avals,
        has_side_effect=False,
        returns_token=False,
    )
    return results


def _given(derivatives: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in derivatives]


def _forward(tensors: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[list[Any], list[Any]]:
    question = Question(form, tensors)
    results = form.numbered(_answered(question))
    moving = [k for k, y in results.items() if jnp.issubdtype(y.dtype, jnp.floating)]
    terms = map(_answered, question.forward(_given(tangents), moving))
    totals = dict(zip(moving, (sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)), strict=False))
    moved = [totals[k] if k in totals else ad.Zero(jax.typeof(y).to_tangent_aval()) for k, y in results.items()]
    return list(results.values()), moved


def _transposed(gradients: Sequence[Any], *tensors: Any, form: Form) -> list[Any]:
    found = {}
    needed = [ad.is_undefined_primal(x) for x in tensors]
    for places, question in Question(form, tensors).backward(_given(gradients), needed):
        for place, gradient in zip(places, _answered(question), strict=True):
            unmapped = tuple(axis for axis in range(form.mapped) if tensors[place].aval.shape[axis] == 1)
            found[place] = gradient.sum(unmapped, keepdims=True) if unmapped else gradient
    return [found.get(place) for place in range(len(tensors))]


def _batched(tensors: Sequence[Any], axes: Sequence[int | None], *, form: Form) -> tuple[Any, list[int]]:
    leading = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    results = _answered(Question(form._replace(mapped=form.mapped + 1), leading))
    return results, [0] * len(results)


def _at_once(*tensors: Any, form: Form) -> list[Any]:
    return [jnp.asarray(y) for y in answer(form, [np.asarray(x) for x in tensors])]


_served.def_impl(_at_once)
_served.def_abstract_eval(_described)
mlir.register_lowering(_served, _lowered, cacheable=False)
ad.primitive_jvps[_served] = _forward
ad.primitive_transposes[_served] = _transposed
batching.primitive_batchers[_served] = _batched
