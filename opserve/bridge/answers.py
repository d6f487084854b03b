"""A question's answer, in as few requests as the service allows."""

import math
from collections.abc import Sequence

import numpy as np

from opserve.bridge.call import Group
from opserve.bridge.questions import Form
from opserve.dtypes import Array, widened


def mapped_shape(form: Form, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The sizes of the mapped axes, which each result has in full."""
    return np.broadcast_shapes((1,) * form.mapped, *(shape[: form.mapped] for shape in shapes))


def answer(form: Form, arrays: Sequence[Array]) -> list[Array]:
    whole = mapped_shape(form, [x.shape for x in arrays])
    if 0 in whole:  # One made-up element tells the results' shapes.
        single = [np.zeros((1,) * form.mapped + x.shape[form.mapped :], x.dtype) for x in arrays]
        return [np.empty(whole + y.shape[form.mapped :], y.dtype) for y in answer(form, single)]
    if form.order == 2 and not form.weighted:
        return _along_both(form, arrays, whole)
    return _mapped(form, arrays, whole) if form.mapped else _requested(form, form.grouped(arrays), stacked=False)


def _requested(form: Form, groups: Sequence[Group], stacked: bool) -> list[Array]:
    if not form.order:
        return form.call.value(groups[0])
    return (form.call.gradients if form.weighted else form.call.tangents)(form.results, groups, stacked)


def _mapped(form: Form, arrays: Sequence[Array], whole: tuple[int, ...]) -> list[Array]:
    """A request can stack a derivative's last group. An axis that maps any other tensor takes a request per element."""
    groups = form.grouped(np.broadcast_to(x, whole + x.shape[form.mapped :]) for x in arrays)
    stackable = groups.pop() if form.order else {}
    looped = mapped_shape(form, [x.shape for x in arrays[: len(arrays) - len(stackable)]])
    stack = tuple(size for size, loop in zip(whole, looped, strict=True) if loop == 1)
    results: list[Array] = []
    for index in np.ndindex(looped):
        part = tuple(slice(None) if loop == 1 else at for at, loop in zip(index, looped, strict=True))
        asked = [{k: x[(*index, ...)] for k, x in group.items()} for group in groups]
        if stackable:
            count = math.prod(stack)
            asked.append({k: x[part].reshape((count, *x.shape[form.mapped :])) for k, x in stackable.items()})
        found = _requested(form, asked, stacked=bool(stackable))
        shapes = [y.shape[1:] if stackable else y.shape for y in found]
        results = results or [np.empty(whole + shape, y.dtype) for y, shape in zip(found, shapes, strict=True)]
        for result, y, shape in zip(results, found, shapes, strict=True):
            if shape != result.shape[form.mapped :]:
                raise ValueError(f"vmap needs results of one shape, but {form.call} gives them different ones.")
            result[part] = y.reshape(stack + shape)
    return results


@np.errstate(all="ignore")
def _along_both(form: Form, arrays: Sequence[Array], whole: tuple[int, ...]) -> list[Array]:
    """No request gives this, so each element of each output takes a Hessian-vector product of its own."""
    inputs, first, second = form.grouped(arrays)
    outputs = form.call.value({k: x[(0,) * form.mapped + (...,)] for k, x in inputs.items()})
    results = []
    for position in form.results:
        output = outputs[position]
        result = np.zeros((*whole, output.size), widened(output.dtype))
        for element in range(output.size):
            weights = np.zeros((1,) * form.mapped + output.shape, output.dtype)
            weights.flat[element] = 1
            products = answer(*form.asking([inputs, {position: weights}, second], True, first))
            for u, product in zip(first.values(), products, strict=True):
                # An exact zero wins over an infinite factor, as it does in the service.
                terms = np.where((u == 0) | (product == 0), 0, u.astype(widened(u.dtype)) * product)
                result[..., element] += terms.sum(tuple(range(form.mapped, terms.ndim)))
        results.append(result.reshape(whole + output.shape).astype(output.dtype))
    return results
