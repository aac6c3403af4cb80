"""The values and the control flow that a CPU kernel is written in.

A kernel is a Python function that runs once, and emits LLVM IR as it runs. Python's own loops and
conditions are therefore unrolled or resolved, and those of `Builder` run in the compiled code.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partialmethod, reduce
from typing import Any

import torch
from llvmlite import ir

FLOAT, INDEX, INT32, POINTER = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.PointerType()
ELEMENT_TYPES = {
    torch.float32: FLOAT,
    torch.int64: INDEX,
    torch.int32: INT32,
    torch.uint16: ir.IntType(16),
    torch.uint8: ir.IntType(8),
}
FLOAT_MANTISSA_BITS, FLOAT_EXPONENT_BIAS = 23, 127
# The Taylor series of exp on ±ln(2)/2 is then accurate to a float32 rounding.
EXP_DEGREE = 6
MIN_EXP_ARGUMENT = -80.0

type Operand = Value | float


def _get_vector_type(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


@dataclass(frozen=True, eq=False)
class Value:
    """An int64, a boolean, or one or more float32 lanes. Scalars broadcast."""

    builder: "Builder"
    handle: Any

    @property
    def lanes(self) -> int:
        return getattr(self.handle.type, "count", 1)

    @property
    def is_float(self) -> bool:
        return getattr(self.handle.type, "element", self.handle.type) == FLOAT

    def _apply(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        emitter, handles = self.builder.emitter, self.builder.broadcast(self, other)
        if self.is_float:
            return Value(self.builder, getattr(emitter, on_floats)(*handles, flags=["contract"]))
        return Value(self.builder, getattr(emitter, on_integers)(*handles))

    def _compare(self, operator: str, other: Operand) -> "Value":
        emitter = self.builder.emitter
        compare = emitter.fcmp_ordered if self.is_float else emitter.icmp_signed
        return Value(self.builder, compare(operator, *self.builder.broadcast(self, other)))

    __add__ = __radd__ = partialmethod(_apply, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_apply, "mul", "fmul")
    __sub__ = partialmethod(_apply, "sub", "fsub")
    __truediv__ = partialmethod(_apply, "", "fdiv")
    # For operands that are not negative.
    __floordiv__ = partialmethod(_apply, "udiv", "")
    __mod__ = partialmethod(_apply, "urem", "")
    __and__ = partialmethod(_apply, "and_", "")
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")

    def __getitem__(self, lane: int) -> "Value":
        return Value(self.builder, self.builder.emitter.extract_element(self.handle, INT32(lane)))

    def is_nan(self) -> "Value":
        handle = self.builder.emitter.fcmp_unordered("uno", self.handle, self.handle)
        return Value(self.builder, handle)

    def select(self, if_true: Any, if_false: Any) -> Any:
        """Return one of two values or pointers, by this condition."""
        emitter = self.builder.emitter
        if isinstance(if_true, Pointer):
            handle = emitter.select(self.handle, if_true.handle, if_false.handle)
            return Pointer(self.builder, handle, if_true.element)
        handles = self.builder.broadcast(if_true, if_false)
        return Value(self.builder, emitter.select(self.handle, *handles))

    def maximum(self, other: Operand) -> "Value":
        """A NaN in `self` is kept, as in `minimum`."""
        return (self < other).select(other, self)

    def minimum(self, other: Operand) -> "Value":
        return (self > other).select(other, self)

    def clamp(self, low: Operand, high: Operand) -> "Value":
        return self.maximum(low).minimum(high)

    def sum_lanes(self) -> "Value":
        if self.lanes == 1:
            return self
        name, arguments = f"llvm.vector.reduce.fadd.v{self.lanes}f32", (FLOAT(-0.0), self.handle)
        return self.builder.call_intrinsic(name, FLOAT, arguments, ["reassoc"])

    def exp(self) -> "Value":
        """For arguments up to 0."""
        emitter, integers = self.builder.emitter, _get_vector_type(INT32, self.lanes)
        argument = self.maximum(MIN_EXP_ARGUMENT)
        biased = argument * (1 / math.log(2)) + (FLOAT_EXPONENT_BIAS + 0.5)
        biased = (biased > 1).select(biased, 1)  # converting NaN to an integer is undefined
        exponent = emitter.fptosi(biased.handle, integers)
        shifted = emitter.shl(exponent, integers(FLOAT_MANTISSA_BITS))
        power = Value(self.builder, emitter.bitcast(shifted, self.handle.type))
        rounded = Value(self.builder, emitter.sitofp(exponent, self.handle.type))
        remainder = argument - (rounded - FLOAT_EXPONENT_BIAS) * math.log(2)
        terms: list[Any] = [1 / math.factorial(order) for order in range(EXP_DEGREE, -1, -1)]
        return power * reduce(lambda total, term: remainder * total + term, terms)


@dataclass(frozen=True, eq=False)
class Pointer:
    """Integers of fewer than 64 bits are unsigned, and are loaded and stored as float32."""

    builder: "Builder"
    handle: Any
    element: Any

    def __add__(self, offset: Operand) -> "Pointer":
        index = self.builder.to_value(offset).handle
        handle = self.builder.emitter.gep(self.handle, [index], source_etype=self.element)
        return Pointer(self.builder, handle, self.element)

    def __getitem__(self, offset: Operand) -> Value:
        return (self + offset).load(1)

    def load(self, lanes: int) -> Value:
        emitter = self.builder.emitter
        handle = emitter.load(self.handle, typ=_get_vector_type(self.element, lanes), align=1)
        if self.element not in (FLOAT, INDEX):
            handle = emitter.uitofp(handle, _get_vector_type(FLOAT, lanes))
        return Value(self.builder, handle)

    def store(self, value: Value) -> None:
        """A conversion to an integer element truncates."""
        emitter, handle = self.builder.emitter, value.handle
        if self.element not in (FLOAT, INDEX):
            handle = emitter.fptoui(handle, _get_vector_type(self.element, value.lanes))
        emitter.store(handle, self.handle, align=1)

    def store_lanes(self, value: Value, count: int, stride: Operand) -> None:
        """Store the first `count` lanes, `stride` elements apart."""
        for lane in range(count):
            (self + stride * lane).store(value if value.lanes == 1 else value[lane])

    def prefetch(self) -> None:
        """Start loading this cache line. The address may be invalid."""
        arguments = self.handle, INT32(0), INT32(2), INT32(1)
        self.builder.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), arguments)


class Variable:
    """A value that a compiled loop or condition changes."""

    def __init__(self, initial: Value) -> None:
        self._builder, emitter = initial.builder, initial.builder.emitter
        with emitter.goto_entry_block():
            self._slot = emitter.alloca(initial.handle.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.emitter.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.emitter.store(value.handle, self._slot)


class Builder:
    def __init__(self, emitter: ir.IRBuilder) -> None:
        self.emitter = emitter

    def to_value(self, operand: Operand, lanes: int = 1) -> Value:
        if isinstance(operand, Value):
            return operand
        element = INDEX if isinstance(operand, int) else FLOAT
        return Value(self, _get_vector_type(element, lanes)(operand))

    def broadcast(self, *operands: Operand) -> list[Any]:
        """Return the operands' handles, with the type of the widest `Value` among them."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        widest = max(values, key=lambda value: value.lanes)
        common_type, handles = widest.handle.type, []
        for operand in operands:
            if not isinstance(operand, Value):
                handles.append(common_type(float(operand) if widest.is_float else operand))
            elif operand.lanes < widest.lanes:
                undefined = common_type(ir.Undefined)
                first = self.emitter.insert_element(undefined, operand.handle, INT32(0))
                zeros = ir.VectorType(INT32, widest.lanes)(0)
                handles.append(self.emitter.shuffle_vector(first, undefined, zeros))
            else:
                handles.append(operand.handle)
        return handles

    def stack(self, scalars: Sequence[Operand]) -> Value:
        """Return a vector of float32 `scalars`."""
        handle = self.to_value(0.0, len(scalars)).handle
        for lane, scalar in enumerate(scalars):
            handle = self.emitter.insert_element(handle, self.to_value(scalar).handle, INT32(lane))
        return Value(self, handle)

    def iterate(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """A compiled loop, written as `for index in builder.iterate(...)`."""
        emitter, counter = self.emitter, Variable(self.to_value(start))
        header, body, end = (emitter.append_basic_block() for _ in range(3))
        emitter.branch(header)
        emitter.position_at_end(header)
        index = counter.get()
        emitter.cbranch((index < stop).handle, body, end)
        emitter.position_at_end(body)
        yield index
        counter.set(index + step)
        emitter.branch(header)
        emitter.position_at_end(end)

    def iterate_vectors(self, length: int, lanes: int) -> Iterator[tuple[Value, int]]:
        """Cover `length` with (offset, lanes): a compiled loop, and then the remainder."""
        whole = length - length % lanes
        if whole:
            yield from ((offset, lanes) for offset in self.iterate(0, whole, lanes))
        if whole < length:
            yield self.to_value(whole), length - whole

    def run_if(self, condition: Value) -> Any:
        """Return the context manager of a compiled condition."""
        return self.emitter.if_then(condition.handle)

    def call_intrinsic(
        self, name: str, result_type: Any, arguments: Sequence[Any], flags: Sequence[str] = ()
    ) -> Value:
        module = self.emitter.module
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.emitter.call(function, arguments, fastmath=flags))


def sum_products(factors: Sequence[Operand], values: Sequence[Value]) -> Value:
    terms = [value * factor for factor, value in zip(factors, values, strict=True)]
    return reduce(Value.__add__, terms)
