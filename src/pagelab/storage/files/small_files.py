"""Reads and writes many small files in one call, during which other threads can run."""

import os
from collections.abc import Iterable

import numpy as np

from pagelab.base.ownership import Ownership
from pagelab.storage.files.read_only import READ_FLAGS
from pagelab.storage.kernels import system_calls as system
from pagelab.storage.kernels.jit import inline, kernel
from pagelab.storage.kernels.raw import Bytes, Integers

FIRST_PAGE, PAGE_COUNT = range(2)  # These are the columns of `spans`, which has a row for each file.

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC


def packed_paths(paths: Iterable[str]) -> Bytes:
    return np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)


@kernel
def read_files(paths: Bytes, spans: Integers, pages: Bytes) -> bool:
    """Read the start of each file into its span of `pages`. Tell whether all were read in full."""
    at, is_whole = 0, True
    for file in range(len(spans)):  # The disk fetches all of them together, if it is asked first.
        descriptor = system.open_file(paths, at, READ_FLAGS, 0)
        if descriptor >= 0:
            system.will_need(descriptor, 0, spans[file, PAGE_COUNT] * pages.shape[1])
            system.close_file(descriptor)
        at = _next_path(paths, at)
    at = 0
    for file in range(len(spans)):
        descriptor, size = (
            system.open_file(paths, at, READ_FLAGS, 0),
            spans[file, PAGE_COUNT] * pages.shape[1],
        )
        if descriptor < 0:
            return False
        is_whole &= system.read_at(descriptor, pages[spans[file, FIRST_PAGE] :], size, 0) == size
        system.close_file(descriptor)
        at = _next_path(paths, at)
    return is_whole


@kernel
def write_files(paths: Bytes, spans: Integers, pages: Bytes, ownership: Ownership, file_mode: int) -> int:
    """Write each span of `pages` as a file, until one fails. Return the number that were written."""
    at = 0
    for file in range(len(spans)):
        descriptor, size = (
            system.open_file(paths, at, _WRITE_FLAGS, 0o600),
            spans[file, PAGE_COUNT] * pages.shape[1],
        )
        if descriptor < 0:
            return file
        is_written = (
            system.change_owner(descriptor, ownership.uid, ownership.gid) == 0
            and system.change_mode(descriptor, file_mode) == 0
            and (size == 0 or system.write_at(descriptor, pages[spans[file, FIRST_PAGE] :], size, 0) == size)
        )
        if system.close_file(descriptor) < 0 or not is_written:
            return file
        at = _next_path(paths, at)
    return len(spans)


@inline
def _next_path(paths: Bytes, at: int) -> int:
    while paths[at]:
        at += 1
    return at + 1
