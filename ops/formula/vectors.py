"""Exact steps as LLVM instructions on vectors. The text is made of our own words and of numbers, and nothing else."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ops.formula.term import Term
from opserve.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, Array, DType

_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_COMPARISONS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq"}
_INTRINSICS = {"absolute": "fabs", "rint": "roundeven", **{name: name for name in ("sqrt", "floor", "ceil", "trunc")}}


def scalar_type(dtype: DType) -> str:
    """Half-precision floats travel as their bits."""
    return {FLOAT32: "float", FLOAT64: "double", BOOL: "i1"}.get(dtype) or f"i{8 * dtype.itemsize}"


class Assembly:
    """The text of one function."""

    def __init__(self) -> None:
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._numbers = itertools.count()

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def variable(self, kind: str, initial: str | None = None) -> str:
        """Memory on the stack, which LLVM turns into registers where it can."""
        name = f"%v{next(self._numbers)}"
        self.variables.append(f"{name} = alloca {kind}, align 64")
        if initial is not None:
            self.do(f"store {kind} {initial}, ptr {name}")
        return name

    def call(self, result: str, intrinsic: str, *args: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{intrinsic}({', '.join(kind for kind, _ in args)})")
        text = f"call {result} @llvm.{intrinsic}({', '.join(map(' '.join, args))})"
        if result == "void":
            self.do(text)
            return ""
        return self.let(text)

    def offset(self, pointer: str, index: str | int, stride: str | int = 1) -> str:
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {self.let(f'mul i64 {index}, {stride}')}")

    @contextlib.contextmanager
    def only_if(self, condition: str, seldom: bool = False) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end{', !prof !0' * seldom}\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def repeating(self, condition: Callable[[], str]) -> Iterator[str]:
        """A while loop. It yields the label that ends it."""
        label = f"b{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        self.do(f"br i1 {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield f"%{label}.end"
        self.do(f"br label %{label}\n{label}.end:")

    def leave_if(self, condition: str, end: str) -> None:
        label = f"b{next(self._numbers)}"
        self.do(f"br i1 {condition}, label {end}, label %{label}, !prof !0\n{label}:")

    @contextlib.contextmanager
    def counting(self, start: str, stop: str, step: int = 1) -> Iterator[str]:
        counter, label = self.variable("i64", start), f"b{next(self._numbers)}"
        with self.only_if(self.let(f"icmp slt i64 {start}, {stop}")):
            self.do(f"br label %{label}\n{label}:")
            yield (index := self.let(f"load i64, ptr {counter}"))
            following = self.let(f"add nsw i64 {index}, {step}")
            self.do(f"store i64 {following}, ptr {counter}")
            more = self.let(f"icmp slt i64 {following}, {stop}")
            self.do(f"br i1 {more}, label %{label}, label %{label}.end\n{label}.end:")


class _Ufunc(ctypes.Structure):
    """The start of NumPy's public struct PyUFuncObject."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


class Lanes(NamedTuple):
    """Emits instructions on vectors of one width. At the end of an axis, `mask` says which lanes exist."""

    code: Assembly
    width: int
    mask: str | None = None

    def of(self, dtype: DType) -> str:
        return f"<{self.width} x {scalar_type(dtype)}>"

    def _mangled(self, scalar: str) -> str:
        return f"v{self.width}{ {'float': 'f32', 'double': 'f64'}.get(scalar, scalar) }"

    def literal(self, value: Array) -> str:
        if value.dtype in (FLOAT32, FLOAT64):
            return f"splat ({scalar_type(value.dtype)} 0x{int(value.astype(FLOAT64).view(np.uint64)):016X})"
        return f"splat ({scalar_type(value.dtype)} {int(value.view(f'i{value.itemsize}'))})"

    def shuffled(self, kind: str, vector: str, indices: Sequence[int]) -> str:
        chosen = ", ".join(f"i32 {index}" for index in indices)
        return self.code.let(
            f"shufflevector {kind} {vector}, {kind} zeroinitializer, <{len(indices)} x i32> <{chosen}>"
        )

    def _flipped(self, dtype: DType, vector: str) -> str:
        return self.shuffled(self.of(dtype), vector, range(self.width)[::-1])

    def widened(self, scalar: str, single: str) -> str:
        """A vector of one lane, in every lane."""
        return self.code.let(
            f"shufflevector <1 x {scalar}> {single}, <1 x {scalar}> poison, <{self.width} x i32> zeroinitializer"
        )

    def splat(self, scalar: str, value: str) -> str:
        return self.widened(scalar, self.code.let(f"insertelement <1 x {scalar}> poison, {scalar} {value}, i32 0"))

    def indices(self, scalar: str) -> str:
        return f"<{', '.join(f'{scalar} {lane}' for lane in range(self.width))}>"

    def first(self, count: str) -> "Lanes":
        """These lanes, of which only `count` exist. It is below 2³¹."""
        counts = self.splat("i32", self.code.let(f"trunc i64 {count} to i32"))
        return self._replace(mask=self.code.let(f"icmp slt <{self.width} x i32> {self.indices('i32')}, {counts}"))

    def _access(self, pointer: str, step: int | None, stride: str) -> tuple[tuple[str, str], ...]:
        """The address, alignment and mask of a masked load, store, gather or scatter."""
        address = ("ptr", pointer)
        if step != 1:
            kind = f"<{self.width} x i64>"
            offsets = self.code.let(f"mul {kind} {self.indices('i64')}, {self.splat('i64', stride)}")
            address = (f"<{self.width} x ptr>", self.code.let(f"getelementptr i8, ptr {pointer}, {kind} {offsets}"))
        return address, ("i32", "1"), (self.of(BOOL), self.mask or "splat (i1 1)")

    def _spaced_out(self) -> list[int]:
        """The shuffle that puts a zero after each lane."""
        return [self.width if lane % 2 else lane // 2 for lane in range(2 * self.width)]

    def _doubled(self) -> "Lanes":
        """Twice the lanes, of which every other one exists."""
        mask = self.shuffled(self.of(BOOL), self.mask or "splat (i1 1)", self._spaced_out())
        return Lanes(self.code, 2 * self.width, mask)

    def load(self, dtype: DType, pointer: str, step: int | None, stride: str = "0") -> str:
        """Any alignment will do, and no byte outside the lanes that exist is touched."""
        if dtype == BOOL:
            stored = np.dtype(np.uint8)
            return self.code.let(
                f"icmp ne {self.of(stored)} {self.load(stored, pointer, step, stride)}, zeroinitializer"
            )
        scalar, kind = scalar_type(dtype), self.of(dtype)
        if step == 0 or self.width == 1:
            return self.widened(scalar, self.code.let(f"load <1 x {scalar}>, ptr {pointer}, align 1"))
        if step == 1 and self.mask is None:
            return self.code.let(f"load {kind}, ptr {pointer}, align 1")
        if step == -1 and self.mask is None:
            return self._flipped(dtype, self.load(dtype, self.code.offset(pointer, 1 - self.width, dtype.itemsize), 1))
        if step == 2 and dtype.itemsize >= 4:
            double = self._doubled()
            return self.shuffled(double.of(dtype), double.load(dtype, pointer, 1), range(0, double.width, 2))
        name = (
            f"masked.load.{self._mangled(scalar)}.p0"
            if step == 1
            else f"masked.gather.{self._mangled(scalar)}.v{self.width}p0"
        )
        return self.code.call(kind, name, *self._access(pointer, step, stride), (kind, "zeroinitializer"))

    def store(self, dtype: DType, value: str, pointer: str, step: int | None, stride: str = "0") -> None:
        if dtype == BOOL:
            dtype = np.dtype(np.uint8)
            value = self.code.let(f"zext {self.of(BOOL)} {value} to {self.of(dtype)}")
        if self.width == 1 or (step == 1 and self.mask is None):
            return self.code.do(f"store {self.of(dtype)} {value}, ptr {pointer}, align 1")
        if step == 2 and dtype.itemsize >= 4:
            double = self._doubled()
            return double.store(dtype, self.shuffled(self.of(dtype), value, self._spaced_out()), pointer, 1)
        if step == -1 and self.mask is None:
            lowest = self.code.offset(pointer, 1 - self.width, dtype.itemsize)
            return self.store(dtype, self._flipped(dtype, value), lowest, 1)
        mangled = self._mangled(scalar_type(dtype))
        name = f"masked.store.{mangled}.p0" if step == 1 else f"masked.scatter.{mangled}.v{self.width}p0"
        self.code.call("void", name, (self.of(dtype), value), *self._access(pointer, step, stride))
        return None

    def select(self, dtype: DType, mask: str, chosen: str, otherwise: str) -> str:
        return self.code.let(f"select {self.of(BOOL)} {mask}, {self.of(dtype)} {chosen}, {self.of(dtype)} {otherwise}")

    def running(self, name: str, dtype: DType, carried: str, vector: str) -> tuple[str, str]:
        """Scan the lanes with the ufunc `name`, from a carried value. Returns every lane's result, and the last one."""
        result, kind = "poison", self.of(dtype)
        for lane in range(self.width):
            carried = Lanes(self.code, 1).exact(name, dtype, carried, self.shuffled(kind, vector, [lane]))
            scalar = self.code.let(f"extractelement <1 x {scalar_type(dtype)}> {carried}, i32 0")
            result = self.code.let(f"insertelement {kind} {result}, {scalar_type(dtype)} {scalar}, i32 {lane}")
        return result, carried

    def any(self, mask: str) -> str:
        if self.mask:
            mask = self.code.let(f"and {self.of(BOOL)} {mask}, {self.mask}")
        return self.code.call("i1", f"vector.reduce.or.v{self.width}i1", (self.of(BOOL), mask))

    def step(self, term: Term, args: Sequence[str]) -> str:
        dtype = term.args[0].dtype
        if term.kind in ("where", "rarely"):
            return self.select(term.dtype, *args)
        if term.kind == "view":
            return self.code.let(f"bitcast {self.of(dtype)} {args[0]} to {self.of(term.dtype)}")
        if term.kind == "cast":
            return self._cast(dtype, term.dtype, args[0])
        if term.kind == "library":
            return self._library(term.data, dtype, args)
        return self.exact(term.kind, dtype, *args)

    def exact(self, name: str, dtype: DType, *args: str) -> str:
        """The ufunc `name` on operands of `dtype`."""
        let, kind, operands = self.code.let, self.of(dtype), ", ".join(args)
        is_float, sign = dtype.kind == "f", "s" if dtype.kind == "i" else "u"
        if name in _ARITHMETIC:
            return let(f"{'f' * is_float}{_ARITHMETIC[name]} {kind} {operands}")
        if name in _BITWISE:
            return let(f"{_BITWISE[name]} {kind} {operands}")
        if name == "not_equal":
            return let(f"{'fcmp une' if is_float else 'icmp ne'} {kind} {operands}")
        if name in _COMPARISONS:
            return let(
                f"{'fcmp o' if is_float else 'icmp ' + sign * (name != 'equal')}{_COMPARISONS[name]} {kind} {operands}"
            )
        if name == "invert":
            return let(f"xor {kind} {operands}, splat ({scalar_type(dtype)} -1)")
        if name == "negative":
            return let(f"fneg {kind} {operands}" if is_float else f"sub {kind} zeroinitializer, {operands}")
        if is_float:
            return self.code.call(kind, f"{_INTRINSICS[name]}.{self._mangled(scalar_type(dtype))}", (kind, args[0]))
        if name == "absolute":
            below = self.exact("less", dtype, args[0], "zeroinitializer")
            return self.select(dtype, below, self.exact("negative", dtype, *args), args[0])
        # As in NumPy, a count past the width shifts every bit out.
        last = self.literal(np.array(8 * dtype.itemsize - 1, dtype))
        fits = let(f"icmp ule {kind} {args[1]}, {last}")
        if name == "right_shift" and dtype.kind == "i":
            return let(f"ashr {kind} {args[0]}, {self.select(dtype, fits, args[1], last)}")
        shifted = let(f"{'shl' if name == 'left_shift' else 'lshr'} {kind} {operands}")
        return self.select(dtype, fits, shifted, "zeroinitializer")

    def _cast(self, source: DType, target: DType, value: str) -> str:
        let, before, after, halves = self.code.let, self.of(source), self.of(target), f"<{self.width} x half>"
        if source == FLOAT16:
            return let(f"fpext {halves} {let(f'bitcast {before} {value} to {halves}')} to {after}")
        if target == FLOAT16:
            return let(f"bitcast {halves} {let(f'fptrunc {before} {value} to {halves}')} to {after}")
        grows = source == BOOL or target.itemsize > source.itemsize
        if source.kind == "f":
            name = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[target.kind]
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if grows else "bitcast" if before == after else "trunc"
        return let(f"{name} {before} {value} to {after}")

    def _library(self, ufunc: np.ufunc, dtype: DType, args: Sequence[str]) -> str:
        """Call the ufunc's inner loop on the lanes, by way of the stack."""
        code, count = self.code, len(args) + 1
        index = ufunc.types.index(f"{dtype.char * len(args)}->{dtype.char}")
        loops = _Ufunc.from_address(id(ufunc))
        # A gap after each operand, since NumPy takes a slower routine for those that seem to overlap.
        buffers = [code.variable(f"[2 x {self.of(dtype)}]") for _ in range(count)]
        pointers, steps = code.variable(f"[{count} x ptr]"), code.variable(f"[{count} x i64]")
        for position, buffer in enumerate(buffers):
            code.do(f"store ptr {buffer}, ptr {code.offset(pointers, position, 8)}")
            code.do(f"store i64 {dtype.itemsize}, ptr {code.offset(steps, position, 8)}")
        for buffer, arg in zip(buffers, args, strict=False):
            code.do(f"store {self.of(dtype)} {arg}, ptr {buffer}, align 1")
        function = code.let(f"inttoptr i64 {loops.functions[index]} to ptr")
        data = code.let(f"inttoptr i64 {loops.data[index] if loops.data else 0} to ptr")
        length = code.variable("i64", str(self.width))
        code.do(f"call void {function}(ptr {pointers}, ptr {length}, ptr {steps}, ptr {data})")
        return code.let(f"load {self.of(dtype)}, ptr {buffers[-1]}, align 1")
