"""Our own bodies for the ops whose bodies in ONNX cancel, overflow or hold constants rounded to float32."""

import math

import onnx.parser
from onnx import FunctionProto


def _double(number: float) -> str:
    return f"Constant <value = double {{{number!r}}}> ()"


def _window(formula: str) -> str:
    """A window whose `formula` makes `window` from `hann`, which is sin²(πn / period) and so does not cancel near 0.

    A symmetric window of one point has no period, and is its own peak.
    """
    return f"""
    <alpha, beta, periodic, output_datatype> (size) => (output) {{
        zero = {_double(0.0)}
        one = {_double(1.0)}
        pi = {_double(math.pi)}
        flag = Constant <value_int: int = @periodic> ()
        periodic = Cast <to = 9> (flag)
        length = Cast <to = 11> (size)
        last = Sub(length, one)
        period = Where(periodic, length, last)
        from_start = Range(zero, length, one)
        from_end = Sub(period, from_start)
        distance = Min(from_start, from_end)
        fraction = Div(distance, period)
        angle = Mul(fraction, pi)
        sine = Sin(angle)
        square = Mul(sine, sine)
        alone = Equal(period, zero)
        hann = Where(alone, one, square)
        {formula}
        output = Cast <to: int = @output_datatype> (window)
    }}"""


_HAMMING = """
    edge = Sub(alpha, beta)
    height = Add(beta, beta)
    rise = Mul(height, hann)
    window = Add(edge, rise)
"""
_HAMMING_ATTRIBUTES = """
    alpha_float = Constant <value_float: float = @alpha> ()
    beta_float = Constant <value_float: float = @beta> ()
    alpha = Cast <to = 11> (alpha_float)
    beta = Cast <to = 11> (beta_float)
"""
# 0.42 - 0.5 cos θ + 0.08 cos 2θ is 0.36 hann + 0.64 hann².
_BLACKMAN = f"""
    linear = {_double(0.36)}
    quadratic = {_double(0.64)}
    rise = Mul(quadratic, hann)
    factor = Add(linear, rise)
    window = Mul(factor, hann)
"""

_BODIES = {
    ("BlackmanWindow", 17): _window(_BLACKMAN),
    ("HammingWindow", 17): _window(f"alpha = {_double(25 / 46)} beta = {_double(21 / 46)} {_HAMMING}"),
    ("HammingWindow", 29): _window(_HAMMING_ATTRIBUTES + _HAMMING),
    ("HannWindow", 17): _window("window = Identity(hann)"),
}


def decomposition(op: str, version: int) -> FunctionProto | None:
    """Our body for the op as the opset `version` introduced it, if we have one."""
    text = _BODIES.get((op, version))
    return None if text is None else onnx.parser.parse_function(f'<domain: "", opset_import: ["": 21]> {op} {text}')
