"""The operators and the ufuncs, with NumPy's own choice of dtypes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.dtypes import BOOL, FLOATS, DType
from opserve.tracing.symbols import RULES, Recording, Rule, Symbol, rule, untraceable

_OPS = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow", np.float_power: "Pow",
    np.maximum: "Max", np.minimum: "Min", np.remainder: "Mod", np.negative: "Neg", np.positive: "Identity",
    np.absolute: "Abs", np.fabs: "Abs", np.sign: "Sign", np.reciprocal: "Reciprocal", np.sqrt: "Sqrt", np.cbrt: "Cbrt",
    np.exp: "Exp", np.expm1: "Expm1", np.log: "Log", np.log1p: "Log1p", np.sin: "Sin", np.cos: "Cos", np.tan: "Tan",
    np.arcsin: "Asin", np.arccos: "Acos", np.arctan: "Atan", np.sinh: "Sinh", np.cosh: "Cosh", np.tanh: "Tanh",
    np.arcsinh: "Asinh", np.arccosh: "Acosh", np.arctanh: "Atanh", np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round",
    np.equal: "Equal", np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual", np.bitwise_and: "BitwiseAnd", np.bitwise_or: "BitwiseOr",
    np.bitwise_xor: "BitwiseXor", np.invert: "BitwiseNot",
}  # fmt: skip
_ON_BOOLEANS = {
    "Add": "Or", "Mul": "And", "Max": "Or", "Min": "And", "Abs": "Identity", "BitwiseAnd": "And", "BitwiseOr": "Or",
    "BitwiseXor": "Xor", "BitwiseNot": "Not",
}  # fmt: skip


def _is_weak(x: Any) -> bool:
    """A Python number takes the dtype of the array beside it."""
    return type(x) in (int, float)


def promoted(recording: Recording, operands: Sequence[Any]) -> list[Symbol]:
    operands = [x if _is_weak(x) else recording.lifted(x) for x in operands]
    dtype = np.result_type(*(x if _is_weak(x) else x.dtype for x in operands))
    return [recording.lifted(x, dtype) for x in operands]


def typed(recording: Recording, ufunc: np.ufunc, operands: Sequence[Any]) -> tuple[list[Symbol], DType]:
    """The operands in the dtypes of the ufunc's loop, and the dtype of its result."""
    operands = [x if _is_weak(x) else recording.lifted(x) for x in operands]
    *dtypes, result = ufunc.resolve_dtypes((*(type(x) if _is_weak(x) else x.dtype for x in operands), None))
    return [recording.lifted(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)], result


def _broadcast(recording: Recording, op: str, inputs: Sequence[Symbol], dtype: DType, **attrs: Any) -> Symbol:
    return recording.emit(op, inputs, dtype, np.broadcast_shapes(*(x.shape for x in inputs)), **attrs)


def _as_op(ufunc: np.ufunc, op: str, **attrs: Any) -> Rule:
    def record(recording: Recording, *operands: Any) -> Symbol:
        inputs, dtype = typed(recording, ufunc, operands)
        if op == "Pow" and _is_weak(operands[1]) and operands[1] == 2:
            return _broadcast(recording, "Mul", inputs[:1] * 2, dtype)
        if op in ("Floor", "Ceil") and dtype not in FLOATS:
            return inputs[0].copy()
        return _broadcast(
            recording, _ON_BOOLEANS.get(op, op) if inputs[0].dtype == BOOL else op, inputs, dtype, **attrs
        )

    return record


def _as_formula(ufunc: np.ufunc, formula: Rule) -> Rule:
    return lambda recording, *operands: formula(*typed(recording, ufunc, operands)[0])


def _log_add_exp(a: Any, b: Any) -> Any:
    larger = np.where(a > b, a, b)
    return larger + np.log1p(np.exp(np.where(np.isinf(larger), -np.inf, np.where(a > b, b, a) - larger)))


def _hypot(a: Any, b: Any) -> Any:
    pair = np.stack(np.broadcast_arrays(a, b))
    return np.linalg.norm(pair, axis=0)


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


def _arctan2(y: Any, x: Any) -> Any:
    """The quotient is the one that stays within ±1, so that the slope is right on both axes."""
    steep = abs(y) > abs(x)
    over, under = np.where(steep, x, y), np.where(steep, y, x)
    ratio = np.where(np.isinf(over), np.sign(over) * np.sign(under), over / np.where(under == 0, 1, under))
    half_turn = np.where(_is_negative(y), -math.pi, math.pi).astype(y.dtype)
    return np.where(steep, half_turn / 2 - np.arctan(ratio), np.arctan(ratio) + half_turn * _is_negative(x))


def _floor_divide(a: Any, b: Any) -> Any:
    if a.dtype in FLOATS:
        return np.rint((a - a % b) / b)
    return _broadcast(a.recording, "Div", [a - a % b, b], a.dtype)


def _testing(op: str) -> Rule:
    return lambda x: x.recording.emit(op, [x], BOOL, x.shape) if x.dtype in FLOATS else np.zeros_like(x, BOOL)


_FORMULAS: dict[np.ufunc, Rule] = {
    np.square: lambda x: x * x,
    np.exp2: lambda x: 2.0**x,
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.copysign: lambda a, b: np.where(_is_negative(b), -abs(a), abs(a)),
    np.fmax: lambda a, b: np.where(np.isnan(b) | (a > b), a, b),
    np.fmin: lambda a, b: np.where(np.isnan(b) | (a < b), a, b),
    np.logaddexp: _log_add_exp,
    np.hypot: _hypot,
    np.arctan2: _arctan2,
    np.floor_divide: _floor_divide,
    np.not_equal: lambda a, b: ~(a == b),
    np.isnan: _testing("IsNaN"),
    np.isinf: _testing("IsInf"),
    np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
    np.logical_not: lambda x: ~x.astype(BOOL),
    np.logical_and: lambda a, b: a.astype(BOOL) & b.astype(BOOL),
    np.logical_or: lambda a, b: a.astype(BOOL) | b.astype(BOOL),
    np.logical_xor: lambda a, b: a.astype(BOOL) ^ b.astype(BOOL),
}
RULES.update({ufunc: _as_op(ufunc, op) for ufunc, op in _OPS.items()})
RULES.update({ufunc: _as_formula(ufunc, formula) for ufunc, formula in _FORMULAS.items()})
RULES[np.fmod] = _as_op(np.fmod, "Mod", fmod=1)


@rule(np.where)
def _where(recording: Recording, condition: Any, *branches: Any) -> Symbol:
    if len(branches) != 2:
        raise untraceable("np.where without both branches", "Its shape would depend on values.")
    x, y = promoted(recording, branches)
    return _broadcast(recording, "Where", [recording.lifted(condition, BOOL), x, y], x.dtype)


@rule(np.clip)
def _clip(
    recording: Recording, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    clipped: Any = recording.lifted(a).copy()
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        clipped = clipped if bound is None else limit(clipped, bound)
    return clipped


@rule(np.round, np.around)
def _round(_: Recording, a: Any, decimals: int = 0) -> Any:
    if a.dtype not in FLOATS and decimals >= 0:
        return a.copy()
    scale = 10.0 ** abs(decimals)
    return (np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale).astype(a.dtype)
