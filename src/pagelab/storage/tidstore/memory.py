"""Provides a tree's memory: private memory that grows without a copy, or sealed shared memory."""

import fcntl
import mmap
import os
import re
import secrets
from contextlib import suppress

import numpy as np

from pagelab.base.units import MB, format_size
from pagelab.errors import PagelabError, Refused
from pagelab.storage.kernels.raw import Bytes

_HUGE_PAGES_FROM_BYTES = 4 * MB
_LABEL = "pagelab-tidstore-"
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class PrivateMemory:
    """An anonymous mapping. Pages that were never written take no memory, so spare capacity is free."""

    def __init__(self, size_bytes: int) -> None:
        self._mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)

    def __len__(self) -> int:
        return len(self._mapping)

    def view(self) -> Bytes:
        return np.frombuffer(self._mapping, np.uint8)

    def grow(self, size_bytes: int) -> None:
        try:
            try:
                self._mapping.resize(size_bytes)
            except BufferError:  # A view is still alive, if only in a traceback, and pins the address.
                larger = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
                larger.write(self._mapping)
                self._mapping = larger
        except OSError as error:
            raise PagelabError(
                f"cannot get {format_size(size_bytes)} of memory for TIDs",
                detail=f"{error.strerror}.",
                hint="Give the store a limit, and work through the table in parts.",
            ) from None
        if size_bytes >= _HUGE_PAGES_FROM_BYTES:
            with suppress(OSError):  # The kernel may have been built without huge pages.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)


class SharedMemory:
    """A sealed file in memory. Nobody can change it, and it is freed when its last user ends."""

    def __init__(self, descriptor: int, token: str) -> None:
        self._descriptor = descriptor
        self._token = token
        self._mapping = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)

    def __del__(self) -> None:
        os.close(self._descriptor)

    @classmethod
    def holding(cls, content: Bytes) -> "SharedMemory":
        token = secrets.token_hex(8)
        try:
            with open(os.memfd_create(_LABEL + token, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as file:
                file.write(content.data)
                file.flush()
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
                return cls(os.dup(file.fileno()), token)
        except OSError as error:
            raise PagelabError(
                f"cannot share {format_size(len(content))} of TIDs", detail=f"{error.strerror}."
            ) from None

    @classmethod
    def named(cls, name: str) -> "SharedMemory":
        parts = re.fullmatch(r"(\d+)-(\d+)-([0-9a-f]+)", str(name))
        if not parts:
            raise Refused(f'"{name}" is not the name of a TidStore', hint="Pass what share() returned.")
        path, token = f"/proc/{parts[1]}/fd/{parts[2]}", parts[3]
        # Process and descriptor numbers can be reused, even between this check and the open.
        with suppress(OSError):
            if _LABEL + token in os.readlink(path):
                with open(path, "rb") as file:
                    if _LABEL + token in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                        return cls(os.dup(file.fileno()), token)
        raise Refused(
            f'cannot attach to the shared TidStore "{name}"',
            hint="Keep the store alive until others have attached, and run them as the same user.",
        )

    @property
    def name(self) -> str:
        return f"{os.getpid()}-{self._descriptor}-{self._token}"

    def view(self) -> Bytes:
        return np.frombuffer(self._mapping, np.uint8)
