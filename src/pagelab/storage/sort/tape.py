"""Keeps all runs in one temporary file. It never has a name, so no exit can leave it behind."""

import ctypes
import os
import tempfile
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from pagelab.errors import PagelabError, Refused
from pagelab.storage.kernels.raw import I32, I64, Buffer, Bytes, call_function, instruction, pointer, span

_PUNCH_HOLE_KEEPING_SIZE = 0x03


class Run(NamedTuple):
    start: int
    end: int


class Tape:
    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._directory = tempfile.gettempdir() if directory is None else os.fspath(directory)
        try:
            self._file = tempfile.TemporaryFile(dir=self._directory, prefix="pagelab-sort-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise Refused(
                f'cannot make a temporary file in "{self._directory}"',
                detail=f"{error.strerror}.",
                hint="Choose a directory that exists and is writable.",
            ) from None
        self.size_bytes = 0

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def append(self, data: Bytes) -> None:
        while len(data):
            try:
                written = os.pwrite(self.descriptor, data.data, self.size_bytes)
            except OSError as error:
                raise self.failure("write", error.errno or 0) from None
            self.size_bytes += written
            data = data[written:]

    def discard(self, run: Run) -> None:
        """Give the disk space back. Where the filesystem cannot, it is held until the file is closed."""
        start, length = ctypes.c_int64(run.start), ctypes.c_int64(run.end - run.start)
        ctypes.CDLL(None).fallocate(self.descriptor, _PUNCH_HOLE_KEEPING_SIZE, start, length)

    def failure(self, verb: str, error_number: int) -> PagelabError:
        return PagelabError(
            f'cannot {verb} the sort\'s temporary file in "{self._directory}"',
            detail=f"{os.strerror(error_number)}.",
            hint="The sort needs a working disk with room for all its records. Choose another directory.",
        )

    def close(self) -> None:
        self._file.close()


def _emit_read(builder: Any, descriptor: Any, data: Any, at: Any, count: Any, file_at: Any) -> Any:
    operands = [builder.trunc(descriptor, I32), pointer(builder, data, at), count, file_at]
    result = call_function(builder, "pread", I64, operands)
    error_number = builder.load(call_function(builder, "__errno_location", ir.PointerType(I32), []))
    failed = builder.icmp_signed("<", result, I64(0))
    return builder.select(failed, builder.neg(builder.sext(error_number, I64)), result)


@instruction(types.int64, _emit_read)
def read_file(descriptor: int, data: Buffer, at: int, count: int, file_at: int) -> int:
    """Return the bytes read, or minus errno. A wide merge reads too often to return to Python each time."""
    try:
        return os.preadv(descriptor, [span(data, at, count).data], file_at)
    except OSError as error:
        return -(error.errno or 0)
