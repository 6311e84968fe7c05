"""Start a server that can reach nothing outside its own directories, whatever its roles are allowed to do.

A check of the statements would miss what functions, triggers and foreign tables do, so the kernel refuses
instead. Landlock limits files and programs, and a seccomp filter forbids outgoing connections. Both apply to
one thread and to the processes that it starts, and neither needs a privilege.
"""

import ctypes
import errno
import os
import platform
import re
import socket
import struct
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIRECTORY, _TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_FIRST_VERSION_RIGHTS, _MOST_RIGHTS = 13, 15  # The second and third versions each add one.

_SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _FILTER_MODE = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_NUMBER_AT, _FIRST_ARGUMENT_AT = 0, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_SOCKET_AND_CONNECT = {
    "x86_64": (41, 42),
    "aarch64": (198, 203),
    "riscv64": (198, 203),
    "ppc64le": (326, 328),
}

# A server reads its libraries, locales, time zones and user's name, and the machine's size.
_SYSTEM = ("/usr", "/lib", "/lib64", "/sys/devices/system", "/proc/meminfo", "/dev/urandom")
_SYSTEM_SETTINGS = ("ld.so.cache", "localtime", "locale.alias", "nsswitch.conf", "passwd", "ssl/openssl.cnf")

_libc = ctypes.CDLL(None, use_errno=True)


def can_confine() -> bool:
    return platform.machine() in _SOCKET_AND_CONNECT and _landlock_version() > 0


class Confinement:
    """Starts one process. Close this only after that has ended, since it dies with the starting thread."""

    def __init__(self, readable: Iterable[Path], writable: Iterable[Path]) -> None:
        self._readable = [*_SYSTEM, *(f"/etc/{name}" for name in _SYSTEM_SETTINGS), *map(str, readable)]
        self._writable = [os.devnull, *map(str, writable)]
        self._thread = ThreadPoolExecutor(1)

    def start(self, args: Sequence[Any], **options: Any) -> "subprocess.Popen[Any]":
        """Take the arguments of `subprocess.Popen`. Only the programs that they name can be run."""
        loaders = set(re.findall(r"/\S*/ld[-.6][^/\s]*", Path("/proc/self/maps").read_text()))
        programs = [word for word in map(os.fsdecode, args) if os.path.isabs(word) and os.path.isfile(word)]

        def confined() -> "subprocess.Popen[Any]":
            _checked(_libc.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
            _limit_files(self._readable, self._writable, [*loaders, *programs])
            _forbid_connections()
            return subprocess.Popen(args, **options)

        return self._thread.submit(confined).result()

    def close(self) -> None:
        self._thread.shutdown()


def _landlock_version() -> int:
    return int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION))


def _limit_files(readable: list[str], writable: list[str], programs: list[str]) -> None:
    everything = (1 << min(_FIRST_VERSION_RIGHTS + _landlock_version() - 1, _MOST_RIGHTS)) - 1
    handled = struct.pack("=Q", everything)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    try:
        for paths, rights in (
            (readable, _READ_FILE | _READ_DIRECTORY),
            (writable, everything & ~_EXECUTE),
            (programs, _READ_FILE | _EXECUTE),
        ):
            for path in paths:
                with suppress(FileNotFoundError, PermissionError):
                    _allow(ruleset, path, rights if os.path.isdir(path) else rights & _OF_FILES)
        _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        _checked(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
    finally:
        os.close(descriptor)


def _forbid_connections() -> None:
    """Refuse every connect(), and every socket but the Unix one that the server listens on."""
    socket_call, connect_call = _SOCKET_AND_CONNECT[platform.machine()]
    # Each instruction has its operation, how many to skip if it holds and if it does not, and a value.
    instructions = [
        (_LOAD, 0, 0, _CALL_NUMBER_AT),
        (_JUMP_IF_EQUAL, 3, 0, connect_call),
        (_JUMP_IF_EQUAL, 0, 3, socket_call),
        (_LOAD, 0, 0, _FIRST_ARGUMENT_AT),
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_UNIX),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EACCES),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    _checked(_libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"cannot confine the server: {os.strerror(ctypes.get_errno())}")
    return result
