"""Single machine operations for kernels: unaligned little-endian access to bytes, and bit counting.

`data` is a contiguous array and `at` a position in bytes. In a kernel nothing checks the bounds.
All results are int64, because Numba makes a float of int64 mixed with uint64.
Each body says what the operation means, and runs when Python calls it; kernels get the instruction.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]
Buffer = NDArray[Any]
Integer = int | np.integer[Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORD_MASK = (1 << 64) - 1


def instruction(result: Any, emit: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Have kernels run `emit(builder, *arguments)` in place of the decorated function.

    Arrays reach `emit` as byte pointers and integers as 64 bits. Parameters annotated `Buffer` take arrays.
    """

    def register(function: _Function) -> _Function:
        takes_array = [kind is Buffer for name, kind in function.__annotations__.items() if name != "return"]

        def infer(*kinds: Any) -> Any:
            return result if list(map(_is_array, kinds)) == takes_array else None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                builder.bitcast(context.make_array(kind)(context, builder, value).data, I8.as_pointer())
                if _is_array(kind)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in zip(signature.args, values, strict=True)
            ]
            value = emit(builder, *operands)
            return context.get_dummy_value() if result is types.none else value

        infer.__wrapped__ = function  # type: ignore[attr-defined]  # Numba reads the parameters from it.
        type_callable(function)(lambda context: infer)
        lower_builtin(function, types.VarArg(types.Any))(lower)
        return function

    return register


def _is_array(kind: Any) -> bool | None:
    """Tell arrays from integers. Return None for a type that no instruction takes."""
    if isinstance(kind, types.Array):
        return True if kind.is_c_contig else None
    return False if isinstance(kind, types.Integer | types.Boolean) else None


def pointer(builder: Any, data: Any, at: Any, kind: Any = I8) -> Any:
    return builder.bitcast(builder.gep(data, [at]), kind.as_pointer())


def _load(bits: int, *, signed: bool = False) -> Callable[[_Function], _Function]:
    def emit(builder: Any, data: Any, at: Any) -> Any:
        value = builder.load(pointer(builder, data, at, ir.IntType(bits)), align=1)
        return builder.sext(value, I64) if signed else builder.zext(value, I64)

    return instruction(types.int64, emit)


def _store(bits: int) -> Callable[[_Function], _Function]:
    def emit(builder: Any, data: Any, at: Any, value: Any) -> None:
        kind = ir.IntType(bits)
        builder.store(builder.trunc(value, kind), pointer(builder, data, at, kind), align=1)

    return instruction(types.none, emit)


def span(data: Buffer, at: int, count: int) -> Bytes:
    """Return the bytes that an operation touches when Python calls it, with the bounds checked."""
    if not 0 <= at <= at + count <= data.nbytes:
        raise IndexError(f"bytes {at} to {at + count} of {data.nbytes}")
    return data.reshape(-1).view(np.uint8)[at : at + count]


def _read(data: Buffer, at: int, count: int, *, signed: bool = False) -> int:
    return int.from_bytes(span(data, at, count).tobytes(), "little", signed=signed)


def _write(data: Buffer, at: int, count: int, value: Integer) -> None:
    span(data, at, count)[:] = list((int(value) & _WORD_MASK).to_bytes(8, "little")[:count])


@_load(8)
def load_u8(data: Buffer, at: int) -> int:
    return _read(data, at, 1)


@_load(16)
def load_u16(data: Buffer, at: int) -> int:
    return _read(data, at, 2)


@_load(32)
def load_u32(data: Buffer, at: int) -> int:
    return _read(data, at, 4)


@_load(32, signed=True)
def load_i32(data: Buffer, at: int) -> int:
    return _read(data, at, 4, signed=True)


@_load(64, signed=True)
def load_i64(data: Buffer, at: int) -> int:
    return _read(data, at, 8, signed=True)


@_store(8)
def store_u8(data: Buffer, at: int, value: Integer) -> None:
    _write(data, at, 1, value)


@_store(16)
def store_u16(data: Buffer, at: int, value: Integer) -> None:
    _write(data, at, 2, value)


@_store(32)
def store_u32(data: Buffer, at: int, value: Integer) -> None:
    _write(data, at, 4, value)


@_store(64)
def store_u64(data: Buffer, at: int, value: Integer) -> None:
    _write(data, at, 8, value)


def _emit_copy(builder: Any, target: Any, target_at: Any, source: Any, source_at: Any, count: Any) -> None:
    ends = pointer(builder, target, target_at), pointer(builder, source, source_at)
    cgutils.raw_memmove(builder, *ends, count, 1)


@instruction(types.none, _emit_copy)
def copy_bytes(target: Buffer, target_at: int, source: Buffer, source_at: int, count: int) -> None:
    """Copy as memmove does: the two ranges may overlap."""
    span(target, target_at, count)[:] = span(source, source_at, count)


def _emit_fill(builder: Any, data: Any, at: Any, count: Any, value: Any) -> None:
    cgutils.memset(builder, pointer(builder, data, at), count, builder.trunc(value, I8))


@instruction(types.none, _emit_fill)
def fill_bytes(data: Buffer, at: int, count: int, value: int) -> None:
    span(data, at, count)[:] = value & 0xFF


def _emit_compare(builder: Any, left: Any, left_at: Any, right: Any, right_at: Any, count: Any) -> Any:
    operands = [pointer(builder, left, left_at), pointer(builder, right, right_at), count]
    return builder.sext(call_function(builder, "memcmp", I32, operands), I64)


@instruction(types.int64, _emit_compare)
def compare_bytes(left: Buffer, left_at: int, right: Buffer, right_at: int, count: int) -> int:
    """Return a negative number, zero or a positive number, as memcmp does."""
    first, second = span(left, left_at, count).tobytes(), span(right, right_at, count).tobytes()
    return (first > second) - (first < second)


def _emit_prefetch(builder: Any, data: Any, at: Any) -> None:
    for_reading, keep_in_all_caches, is_data = I32(0), I32(3), I32(1)
    operands = [pointer(builder, data, at), for_reading, keep_in_all_caches, is_data]
    call_function(builder, "llvm.prefetch.p0", ir.VoidType(), operands)


@instruction(types.none, _emit_prefetch)
def prefetch(data: Buffer, at: int) -> None:
    """Start to fetch a cache line. Any position is harmless."""


def call_function(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@instruction(types.int64, lambda builder, word: builder.ctpop(word))
def popcount(word: Integer) -> int:
    return (int(word) & _WORD_MASK).bit_count()


@instruction(types.int64, lambda builder, word: builder.cttz(word, cgutils.false_bit))
def trailing_zeros(word: Integer) -> int:
    """Count the zeros below the lowest set bit. For 0 the result is 64."""
    return popcount(~int(word) & (int(word) - 1))


@instruction(types.int64, lambda builder, word: builder.ctlz(word, cgutils.false_bit))
def leading_zeros(word: Integer) -> int:
    """Count the zeros above the highest set bit of a 64-bit word."""
    return 64 - (int(word) & _WORD_MASK).bit_length()


@instruction(types.int64, lambda builder, word: builder.bswap(word))
def swap_bytes(word: Integer) -> int:
    return int.from_bytes((int(word) & _WORD_MASK).to_bytes(8, "little"), "big", signed=True)


def _emit_choose(builder: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    choice = builder.select(builder.icmp_signed("!=", condition, I64(0)), chosen, otherwise)
    choice.set_metadata("unpredictable", builder.module.add_metadata([]))
    return choice


@instruction(types.int64, _emit_choose)
def choose(condition: bool, chosen: int, otherwise: int) -> int:
    """Select a value without a branch. Use it where the CPU could not predict the condition."""
    return chosen if condition else otherwise
