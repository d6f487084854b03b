"""A sum of products over labelled axes, done as a series of matrix products, and the cost of that very series."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ops import Array, DType, Shape, checkpoint
from ops.library.linalg.multiplying import multiply, product_work
from ops.runtime.summation import accurate_sum

# With more operands than this left, only the partners of the first are weighed, which keeps planning quick.
_FULL_SEARCH = 8
# A copy that permutes axes misses the cache.
_WORK_PER_MOVE = 512


class Pairing(NamedTuple):
    """One batched matrix product of two operands, by position. Its result goes to the front of the operands."""

    first: int
    second: int
    batch: str
    rows: str
    depth: str
    columns: str


def distinct_labels(term: str, shape: Shape) -> str:
    """Each label once, without those of length 1, which only broadcast."""
    return "".join(dict.fromkeys(label for label, size in zip(term, shape, strict=True) if size != 1))


def diagonal_view(x: Array, term: str) -> Array:
    """A view of `x` with one axis for each of its distinct labels."""
    labels = distinct_labels(term, x.shape)
    if len(labels) == x.ndim:
        return x
    strides = [sum(step for own, step in zip(term, x.strides, strict=True) if own == label) for label in labels]
    return np.lib.stride_tricks.as_strided(x, [x.shape[term.index(label)] for label in labels], strides)


def _cheapest_order(terms: Sequence[str], output: str, sizes: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """The positions of the pair whose product shrinks the operands most, again and again. A set of labels is a mask."""
    bits = {label: 1 << position for position, label in enumerate(sizes)}
    kept, *live = (sum(bits[label] for label in term) for term in (output, *terms))

    @functools.cache
    def count(labels: int) -> int:
        return math.prod([size for label, size in sizes.items() if labels & bits[label]])

    while len(live) > 1:
        checkpoint()
        once, twice, thrice = kept, 0, 0
        for labels in live:
            once, twice, thrice = once | labels, twice | once & labels, thrice | twice & labels
        pairs = itertools.combinations(range(len(live)), 2)
        offers = []
        for first, second in pairs if len(live) <= _FULL_SEARCH else itertools.islice(pairs, len(live) - 1):
            a, b = live[first], live[second]
            product = a ^ b | a & b & thrice
            offers.append((count(product) - count(a) - count(b), count(a | b), first, second, product))
        _, _, first, second, product = min(offers)
        yield first, second
        live = [product, *(labels for index, labels in enumerate(live) if index not in (first, second))]


class Contraction:
    """Gives one axis for each label of `output`, of length 1 if no operand has the label at its full length."""

    def __init__(self, terms: Sequence[str], shapes: Sequence[Shape], output: str, sizes: Mapping[str, int]) -> None:
        self._terms, self._output, self._sizes = terms, output, sizes
        self._given = [distinct_labels(term, shape) for term, shape in zip(terms, shapes, strict=True)]
        self._empty = any(0 in shape for shape in shapes)
        uses = Counter(itertools.chain(output, *self._given))
        live = ["".join(label for label in labels if uses[label] > 1) for labels in self._given]
        self._summed = tuple(live)
        self._pairings: list[Pairing] = []
        for first, second in _cheapest_order(live, output, sizes):
            a, b = live[first], live[second]
            others = [labels for index, labels in enumerate(live) if index not in (first, second)]
            needed = output + "".join(others)
            batch = "".join(label for label in a if label in b and label in needed)
            depth = "".join(label for label in a if label in b and label not in needed)
            rows, columns = ("".join(label for label in own if label not in other) for own, other in ((a, b), (b, a)))
            live = [batch + rows + columns, *others]
            self._pairings.append(Pairing(first, second, batch, rows, depth, columns))
        self._final = live[0]
        self._products = [] if self._empty else [tuple(map(self._count, pairing[2:])) for pairing in self._pairings]

    def _count(self, labels: Iterable[str]) -> int:
        return math.prod(self._sizes[label] for label in labels)

    def _moved(self) -> list[int]:
        """The elements that each product reads and writes."""
        return [batch * (depth * (rows + columns) + rows * columns) for batch, rows, depth, columns in self._products]

    @property
    def flops(self) -> int:
        sums = sum(self._count(given) for given, kept in zip(self._given, self._summed, strict=True) if given != kept)
        return sums + sum(2 * math.prod(sizes) for sizes in self._products)

    def work(self, dtype: DType) -> int:
        products = sum(product_work(dtype, *sizes) for sizes in self._products if sizes[2] > 1)
        return products + _WORK_PER_MOVE * (sum(self._moved()) + sum(map(self._count, self._given)))

    def scratch(self, dtype: DType) -> int:
        results = sum(batch * rows * columns for batch, rows, _, columns in self._products)
        return dtype.itemsize * (3 * sum(map(self._count, self._given)) + results + max(self._moved(), default=0))

    def run(self, arrays: Sequence[Array]) -> Array:
        if self._empty:
            return np.zeros((1,) * len(self._output), arrays[0].dtype)
        live = []
        for x, term, given, kept in zip(arrays, self._terms, self._given, self._summed, strict=True):
            view = diagonal_view(x, term)
            lone = tuple(axis for axis, label in enumerate(given) if label not in kept)
            live.append((accurate_sum(view, lone) if lone else view, kept))
        for first, second, batch, rows, depth, columns in self._pairings:
            checkpoint()
            a, b = (
                self._arranged(*live[first], batch, rows, depth),
                self._arranged(*live[second], batch, depth, columns),
            )
            labels = batch + rows + columns
            others = [operand for index, operand in enumerate(live) if index not in (first, second)]
            live = [(multiply(a, b).reshape([self._sizes[label] for label in labels]), labels), *others]
        return self._arranged(*live[0], *[label * (label in self._final) for label in self._output])

    def _arranged(self, x: Array, labels: str, *groups: str) -> Array:
        """`x` with one axis for each group of labels."""
        return x.transpose([labels.index(label) for label in "".join(groups)]).reshape([*map(self._count, groups)])
