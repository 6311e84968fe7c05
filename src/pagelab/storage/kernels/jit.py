"""Compiles kernels, and caches their machine code on disk.

`@kernel` marks what Python calls; `@inline` marks the small functions that kernels are written in.
Kernels run without the GIL and without Numba's reference counting, so passing an array or a slice
costs nothing. The price: they cannot allocate, return an array, or assign one slice to another
(use `raw.copy_bytes`). Nothing checks an index or a divisor. Numba cannot always type `:=`.
"""

import hashlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import register_jitable

from pagelab.base.files import make_public_directory
from pagelab.base.home import cache_directory
from pagelab.progress import Notice, Progress, Step, current_listener, silent

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Constant = TypeVar("_Constant", int, bool)

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_KERNEL_SOURCES = ("geometry.py", "storage/**/*.py", "forecast/vacuum/*.py")
# The kernels that read WAL have a cache of their own, so that editing them does not outdate the others.
_WAL_PACKAGE = "pagelab.forecast.wal."
_WAL_SOURCES = ("geometry.py", "storage/kernels/*.py", "storage/format/*.py", "forecast/wal/kernels/*.py")
_DIGEST_BYTES = hashlib.sha256().digest_size

_listeners: list[tuple[Progress, threading.Thread]] = []
_announced = threading.Event()
_compilations: list[float] = []  # The seconds of each, without those of the kernels that it calls.


def kernel(function: _Function) -> _Function:
    """Compile the function on its first call with each set of argument types. Kernels may call it too."""
    options = _OPTIONS | {"nopython": True, "nogil": True, "_nrt": False}
    dispatcher = CPUDispatcher(function, targetoptions=options)
    # The hash that names the cache covers only our own files.
    if function.__module__.startswith("pagelab."):
        dispatcher._cache = _MachineCodeCache(f"{function.__module__}.{function.__qualname__}")
    return cast(_Function, dispatcher)


def inline(function: _Function) -> _Function:
    """Compile the function into each kernel that calls it. To Python it stays an ordinary function."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


@inline
def variable(constant: _Constant) -> _Constant:
    """Hide a constant's value from Numba, which compiles a kernel anew for each constant that it is given."""
    return constant


@contextmanager
def announce_compilation(progress: Progress | None = None) -> Iterator[None]:
    """Report compilation during the block: a notice once, and a step for each kernel of this thread."""
    listener = current_listener() if progress is None else progress, threading.current_thread()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def seconds_spent_compiling() -> float:
    """Return the time for which this process has compiled kernels. Only one thread compiles at a time."""
    return sum(_compilations)


def _announce(name: str) -> None:
    listeners = [listener for listener in _listeners if listener[0] is not silent]
    if not listeners:
        return
    progress, owner = listeners[-1]
    if not _announced.is_set():
        _announced.set()
        progress(Notice(_reason_to_compile()))
    if owner is threading.current_thread():  # Otherwise that thread shows its own progress.
        progress(Step(f"Compiling {name.removeprefix('pagelab.storage.')}"))


def _reason_to_compile() -> str:
    if _is_writable(directory := kernel_directory()):
        return "Compiling the storage engine for this machine. Later runs start at once."
    reason = f'"{directory}" is not writable. Set PAGELAB_CACHE to a directory that is.'
    return f"Compiling the storage engine. Every run will do so, because {reason}"


def kernel_directory(kernel_name: str = "") -> Path:
    sources_hash = _WAL_SOURCES_HASH if kernel_name.startswith(_WAL_PACKAGE) else _SOURCES_HASH
    return Path(cache_directory(), "kernels", sources_hash)


def _hash_sources(patterns: tuple[str, ...]) -> str:
    """Hash the sources of a set of kernels.

    They inline code from other files, so any edit must outdate the whole set.
    """
    digest = hashlib.sha256(repr((sys.version, numba.__version__, llvmlite.__version__)).encode())
    digest.update(np.__version__.encode())
    package = Path(__file__).parents[2]
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


# Taken at import, so that it describes the code that runs even if an upgrade replaces the files later.
_SOURCES_HASH = _hash_sources(_KERNEL_SOURCES)
_WAL_SOURCES_HASH = _hash_sources(_WAL_SOURCES)


def _is_writable(directory: Path) -> bool:
    try:
        return os.access(make_public_directory(directory), os.W_OK)
    except OSError:
        return False


class _MachineCodeCache:
    """Replaces Numba's cache, whose location is a process-wide setting and whose failures are fatal.

    There is one file for each kernel, signature and CPU, and no index for two processes to race over. A file
    that is missing, damaged or cannot be written only costs a compilation.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._started = 0.0

    @property
    def cache_path(self) -> str:
        return str(kernel_directory(self._name))

    def load_overload(self, signature: object, context: Any) -> Any:
        rtsys.initialize(context)  # Cached code needs only this. Loading the compiler is far slower.
        with suppress(OSError):
            content = self._path(signature, context.codegen()).read_bytes()
            digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if hashlib.sha256(payload).digest() == digest:
                return CompileResult._rebuild(context, *pickle.loads(payload))
        _announce(self._name)
        self._started = time.monotonic() - seconds_spent_compiling()
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        _compilations.append(time.monotonic() - seconds_spent_compiling() - self._started)
        if compiled.library.has_dynamic_globals:  # Their addresses are valid in this process only.
            return
        path = self._path(signature, compiled.codegen)
        payload = dumps(compiled._reduce())
        with suppress(OSError):
            # A reader that meets the file half written sees a wrong digest, and compiles.
            make_public_directory(path.parent)
            path.write_bytes(hashlib.sha256(payload).digest() + payload)
            path.chmod(0o644)

    def _path(self, signature: object, codegen: Any) -> Path:
        variant = repr((signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK))
        digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
        return kernel_directory(self._name) / f"{self._name}-{digest}"
