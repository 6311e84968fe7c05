"""Settings that are counted in blocks, and so change their meaning with the block size."""

import re

_SLRU_BUFFERS = re.compile(r"(commit_timestamp|multixact_\w+|notify|serializable|(sub)?transaction)_buffers")
_SLRU_BANK_BLOCKS = 16


def nearest_allowed_bytes(name: str, wanted_bytes: int, block_bytes: int, least: int, most: int) -> int:
    """Round a setting up to a value that the server accepts. `least` and `most` are its range in blocks."""
    step = _SLRU_BANK_BLOCKS if _SLRU_BUFFERS.fullmatch(name) else 1
    blocks = -(-wanted_bytes // (block_bytes * step)) * step
    return min(max(blocks, least), most) * block_bytes
