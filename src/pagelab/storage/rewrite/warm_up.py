"""Compiles the kernels that only some data calls for, so that none has to be compiled during an outage."""

from pathlib import Path

import numpy as np

from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.rewrite.btree.entry_limits import longest_key_on
from pagelab.storage.rewrite.gin.entry_limits import longest_gin_key_on
from pagelab.storage.rewrite.hash.warm_up import compile_hash_kernels
from pagelab.storage.rewrite.toast.chunk_records import HEADER_BYTES, KEY
from pagelab.storage.sort import ExternalSort, Records
from pagelab.storage.sort.sorter import MIN_WORK_MEM_BYTES

_RUNS = 64  # This many runs need more than one merge pass.


def compile_remaining_kernels(source: DataDirectory, scratch: Path) -> None:
    """Compile the kernels that a trial conversion does not reach, such as those of a multi-pass merge."""
    pages = np.zeros((1, source.geometry.block_size), np.uint8)
    longest_key_on(pages)
    longest_gin_key_on(pages)
    compile_hash_kernels(source.geometry.block_size)
    data = np.zeros(_RUNS * MIN_WORK_MEM_BYTES // 2, np.uint8)
    with ExternalSort(KEY, MIN_WORK_MEM_BYTES, directory=scratch) as sort:
        sort.add(Records(data, np.arange(0, len(data) + 1, HEADER_BYTES)))
        for _ in sort.batches():
            pass
