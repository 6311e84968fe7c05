"""The system calls that kernels make, where returning to Python for each would cost more than the call.

Only kernels call these. A negative result is a failure; the caller then lets Python repeat the step and word
the error. A `path` is an array that holds a name and a zero byte from position `at` on.
"""

import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pagelab.storage.kernels.raw import I32, I64, Buffer, call_function, instruction, pointer


def _emit_open(builder: Any, path: Any, at: Any, flags: Any, mode: Any) -> Any:
    name = pointer(builder, path, at)
    kind = ir.FunctionType(I32, [name.type, I32], var_arg=True)
    function = cgutils.get_or_insert_function(builder.module, kind, "open")
    operands = [name, builder.trunc(flags, I32), builder.trunc(mode, I32)]
    return builder.sext(builder.call(function, operands), I64)


@instruction(types.int64, _emit_open)
def open_file(path: Buffer, at: int, flags: int, mode: int) -> int:
    return os.open(path[at:].tobytes().partition(b"\0")[0], flags, mode)


def _taking_integers(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        narrowed = [builder.trunc(operand, I32) for operand in operands]
        return builder.sext(call_function(builder, name, I32, narrowed), I64)

    return emit


@instruction(types.int64, _taking_integers("close"))
def close_file(descriptor: int) -> int:
    os.close(descriptor)
    return 0


@instruction(types.int64, _taking_integers("fchown"))
def change_owner(descriptor: int, uid: int, gid: int) -> int:
    os.fchown(descriptor, uid, gid)
    return 0


@instruction(types.int64, _taking_integers("fchmod"))
def change_mode(descriptor: int, mode: int) -> int:
    os.fchmod(descriptor, mode)
    return 0


def _transferring(name: str) -> Callable[..., Any]:
    def emit(builder: Any, descriptor: Any, data: Any, count: Any, position: Any) -> Any:
        return call_function(builder, name, I64, [builder.trunc(descriptor, I32), data, count, position])

    return emit


@instruction(types.int64, _transferring("pread"))
def read_at(descriptor: int, data: Buffer, count: int, position: int) -> int:
    return os.preadv(descriptor, [data.reshape(-1)[:count].data], position)


@instruction(types.int64, _transferring("pwrite"))
def write_at(descriptor: int, data: Buffer, count: int, position: int) -> int:
    return os.pwrite(descriptor, data.reshape(-1)[:count].data, position)


def _emit_advice(builder: Any, descriptor: Any, position: Any, count: Any) -> None:
    operands = [builder.trunc(descriptor, I32), position, count, I32(os.POSIX_FADV_WILLNEED)]
    call_function(builder, "posix_fadvise", I32, operands)


@instruction(types.none, _emit_advice)
def will_need(descriptor: int, position: int, count: int) -> None:
    os.posix_fadvise(descriptor, position, count, os.POSIX_FADV_WILLNEED)
