"""Reading an Einsum equation against the shapes of its operands."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ops import Shape, require

MAX_OPERANDS = 64
# Twice what the most operands of the highest rank take, which leaves room for spaces.
MAX_LENGTH = 8192

_TERM = re.compile(r"([A-Za-z]{0,32})(\.\.\.)?([A-Za-z]{0,32})")


class Equation(NamedTuple):
    """One label for each axis. The axes of an ellipsis have labels too, which are not letters."""

    terms: tuple[str, ...]
    output: str
    sizes: dict[str, int]
    """The length of each label after broadcasting."""

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.output)


def _ellipsis_labels(count: int) -> str:
    """Counted from the right, as broadcasting aligns them."""
    return "".join(chr(0x100 + position) for position in reversed(range(count)))


def _parts(term: str) -> tuple[str, str, str]:
    match = _TERM.fullmatch(term)
    require(match, "equation", "needs each term of the equation to be up to 32 letters with at most one '...'.")
    assert match
    return match[1], match[2] or "", match[3]


def read_equation(equation: str, shapes: Sequence[Shape]) -> Equation:
    count = len(shapes)
    require(count <= MAX_OPERANDS, "Inputs", f"takes at most {MAX_OPERANDS} operands, but got {count}.", "arity")
    require(len(equation) <= MAX_LENGTH, "equation", f"takes an equation of at most {MAX_LENGTH:,} characters.")
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.count(",") + 1
    require(written == count, "equation", f"has an equation for {written} operands, but got {count}.")
    terms: list[str] = []
    sizes: dict[str, int] = {}
    widest = 0
    for index, (term, shape) in enumerate(zip(left.split(","), shapes, strict=True)):
        at = f"Inputs_{index}"
        before, dots, after = _parts(term)
        spare = len(shape) - len(before + after)
        require(spare >= 0 if dots else spare == 0, at, f"cannot fit the term {term!r} to the shape {list(shape)}.")
        widest = max(widest, spare)
        terms.append(before + _ellipsis_labels(spare) + after)
        own = dict(zip(terms[-1], shape, strict=True))
        for label, size in zip(terms[-1], shape, strict=True):
            known = sizes.get(label, 1) if own[label] == size else own[label]
            if own[label] != size or (known != size and 1 not in (known, size)):
                name = repr(label) if label.isascii() else "an axis of '...'"
                require(False, at, f"needs one length for {name}, but it has both {known} and {size}.")
            sizes[label] = known if size == 1 else size
    if arrow:
        before, dots, after = _parts(right)
        output = before + _ellipsis_labels(widest if dots else 0) + after
        sound = len(set(output)) == len(output) and set(output) <= set(sizes)
        require(sound, "equation", "needs each letter after '->' to occur there once, and in an operand too.")
    else:
        uses = Counter("".join(terms))
        output = _ellipsis_labels(widest) + "".join(sorted(k for k in uses if uses[k] == 1 and k.isascii()))
    return Equation(tuple(terms), output, sizes)
